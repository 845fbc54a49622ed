"""Random tables, in each format and dialect, come back cell for cell."""

import csv
import gzip
import json

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inputs.saved import arrow, delimited, lines, parquet, read, stored, workbook, zstd

TRAPS = st.sampled_from(["007", "NA", "null", "1.10", "1e3", "TRUE", "=1+1", " a ", '"', "a,b;c", "x\ny", "#", "sep=;"])
CELLS = TRAPS | st.text(max_size=8) | st.text(',;\t|"\r\n a1', max_size=6)
NAMES = st.lists(st.sampled_from(["id", "Text", "review text", "größe", "名前"]), min_size=1, max_size=4, unique=True)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
PACKERS = st.sampled_from([bytes, gzip.compress, zstd])
ENDS = st.sampled_from(["\n", "\r\n", "\r"])


def tables(cells=CELLS):
    def rows(names):
        row = st.fixed_dictionaries(dict.fromkeys(names, cells)).filter(
            lambda row: "".join(row.values()).strip(" \t\r\n\x1a")
        )
        return st.lists(row.map(lambda row: {name: row[name] for name in names}), min_size=1, max_size=6)

    return NAMES.flatmap(rows)


def assert_reads(rows, name, content, **options):
    assert read(stored(name, content), **options) == (rows, [None] * len(rows))


@settings(max_examples=300)
@given(
    tables(), st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), ENDS, ENCODINGS, PACKERS
)
def test_csv(rows, delimiter, quoting, end, encoding, pack):
    text = delimited(rows, delimiter, quoting=quoting, lineterminator=end if quoting == csv.QUOTE_ALL else "\r\n")
    # One column shows no separator, so its cells may seem to hold one.
    told = {"delimiter": delimiter} if len(rows[0]) == 1 else {}
    assert_reads(rows, "any.csv", pack(text.encode(encoding)), quoted=True, **told)


@given(tables(st.text(st.characters(codec="utf-8", exclude_characters="\t\r\n"), max_size=8)), ENDS)
def test_tsv_without_quoting(rows, end):
    text = end.join(map("\t".join, [rows[0], *(row.values() for row in rows)]))
    assert_reads(rows, "any.tsv", text, quoted=False)


@given(tables(), st.sampled_from([None, 2]), ENCODINGS, PACKERS)
def test_json(rows, indent, encoding, pack):
    assert_reads(rows, "any.json", pack(json.dumps(rows, indent=indent, ensure_ascii=False).encode(encoding)))
    assert_reads(rows, "any.jsonl", pack(lines(rows).encode(encoding)))


@given(st.lists(CELLS.filter(lambda text: text.strip() and not {*text} & {*"\r\n\ufeff"}), min_size=1), ENDS, ENCODINGS)
def test_plain_text(texts, end, encoding):
    assert_reads([{"text": text} for text in texts], "any.txt", end.join(texts).encode(encoding), format="text")


@settings(max_examples=40)
@given(tables(TRAPS | st.text(st.characters(categories=["L", "N", "P", "S"]), max_size=8)))
def test_xlsx(rows):
    assert_reads(rows, "any.xlsx", workbook(data=[rows[0], *(row.values() for row in rows)]))


NESTED = st.fixed_dictionaries(
    {"word": st.none() | CELLS, "in": st.none() | st.lists(st.fixed_dictionaries({"n": st.integers(-9, 9)}))}
)


@settings(max_examples=40)
@given(st.lists(NESTED, min_size=1), PACKERS)
def test_parquet_and_arrow(rows, pack):
    kinds = {"word": pa.dictionary(pa.int32(), pa.string()), "in": pa.list_(pa.struct({"n": pa.int8()}))}
    table = pa.Table.from_pylist(rows, pa.schema(kinds))
    assert_reads(rows, "any.parquet", pack(parquet(table)))
    for writer in (pa.ipc.new_file, pa.ipc.new_stream):
        assert_reads(rows, "any.arrow", pack(arrow(table, writer)))
