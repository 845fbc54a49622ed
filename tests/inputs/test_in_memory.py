import io
from pathlib import Path

import duckdb
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import ExifTags, Image

import pipeline
from pipeline.core.options import DatasetOptions, MediaOptions, Options
from pipeline.errors import Refusal, RowError
from pipeline.inputs.dataset import Dataset
from pipeline.inputs.in_memory import STAGING, staged_for
from pipeline.media.pictures import decode_picture
from pipeline.media.source import read, source_of_part, sources_in
from tests.support.media import encoded, picture

OPTIONS = MediaOptions()
ROWS = [{"id": number, "text": f"row {number}" if number else None} for number in range(300)]
TABLE = pa.Table.from_pylist(ROWS)


def loaded(data):
    with staged_for(Options(dataset=DatasetOptions(STAGING)), data) as options:
        dataset = Dataset(options.dataset)
        return dataset, [row for chunk in dataset.chunks() for row in chunk.rows.to_pylist()]


def decoded(source):
    return decode_picture(read(source, OPTIONS, "/"), None, OPTIONS)


def pictures_in(data):
    dataset, rows = loaded(data)
    return [[decoded(source) for source in sources_in(row["image"], "image", dataset.folder)] for row in rows]


FORMS = {
    "dicts": lambda: ROWS,
    "lists": TABLE.to_pydict,
    "arrays": lambda: {"id": np.arange(300), "text": TABLE["text"]},
    "arrow": lambda: TABLE,
    "views": lambda: TABLE.cast(pa.schema({"id": pa.int64(), "text": pa.string_view()})),
    "pandas": lambda: pd.DataFrame(ROWS),
    "indexed": lambda: pd.DataFrame(ROWS).astype({"text": "category"}).set_index("id"),
    "polars": lambda: pl.DataFrame(ROWS),
    "stream": lambda: duckdb.from_arrow(TABLE),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form):
    assert loaded(FORMS[form]())[1] == ROWS


def test_a_key_first_seen_late_is_a_column():
    assert loaded([{"a": 1}, {"b": "x"}])[1] == [{"a": 1, "b": None}, {"a": None, "b": "x"}]


def test_the_fingerprint_follows_the_data_and_not_its_chunks():
    def fingerprint(data):
        with staged_for(Options(dataset=DatasetOptions(STAGING)), data) as options:
            return Dataset(options.dataset).fingerprint

    assert fingerprint(ROWS) == fingerprint(pa.concat_tables([TABLE[:7], TABLE[7:]])) != fingerprint(ROWS[::-1])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"])
def test_an_image_keeps_its_mode_and_pixels(mode):
    image = picture().convert("L").convert(mode) if mode == "I;16" else picture().convert(mode)
    (row,) = loaded([{"image": image}])[1]
    stored = Image.open(io.BytesIO(row["image"]["bytes"]))
    assert (stored.mode, stored.tobytes(), stored.getpalette()) == (mode, image.tobytes(), image.getpalette())


@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "TIFF"), ("P", "PNG")])
def test_an_opened_image_decodes_as_its_file_does(mode, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encoded(picture().convert(mode), format, exif=exif, transparency=0)
    [[from_file], [from_image]] = pictures_in({"image": [data, Image.open(io.BytesIO(data))]})
    assert from_image == from_file and from_image.size == (32, 48)


@pytest.mark.parametrize(
    "form", [dict, pd.DataFrame, lambda data: pl.DataFrame([pl.Series("image", data["image"], pl.Object)])]
)
def test_a_column_may_mix_images_paths_bytes_and_lists(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = picture(0), picture(1)
    b.save("b.png")
    cells = [a, "b.png", Path("b.png"), encoded(a), None, [b, "b.png", a], {"path": "b.png"}, a.convert("RGBX")]
    assert pictures_in(form({"image": cells})) == [[a], [b], [b], [a], [], [b, b, a], [b], [a]]


def test_images_inside_messages():
    parts = [{"type": "image", "image": picture()}, {"type": "image", "image": "/a.png"}]
    (row,) = loaded([{"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]}])[1]
    system, user = (message["content"] for message in row["messages"])
    assert system == [{"type": "text", "text": "Be brief.", "image": None}]
    assert decoded(source_of_part(user[0], "/")) == picture()
    assert source_of_part(user[1], "/").location == "/a.png"


def test_a_damaged_image_fails_only_its_row(tmp_path):
    (tmp_path / "cut.png").write_bytes(encoded(picture())[:-60])
    with Image.open(tmp_path / "cut.png") as cut:
        _, (row,) = loaded([{"image": cut}])
    with pytest.raises(RowError, match="truncated"):
        decoded(*sources_in(row["image"], "image", "/"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (7, "this int is none"),
        (["a", {"text": "b"}], "a list of dicts"),
        ([1, 2], "a list of strings"),
        ([], "empty"),
        ({"a": "text"}, "'a' must be a list"),
        ({"a": [1], "b": [1, 2]}, "not a table"),
        ({"a": [1, "x"]}, "'a' cannot be stored"),
        ({"a": [picture(), 1]}, "'a' cannot be stored"),
    ],
)
def test_what_is_no_table_is_refused(data, message):
    with pytest.raises(Refusal, match=message):
        loaded(data)


def test_a_job_on_the_same_rows_finds_its_folder_again_and_leaves_nothing_staged(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = [f"model={tiny}", "hardware=cpu", "sampling.max_tokens=2"]
    first, second = (pipeline.run([{"text": "a"}, {"text": "b"}], overrides) for _ in range(2))
    assert first.path == second.path
    assert first.table.select(["text", "error"]).to_pydict() == {"text": ["a", "b"], "error": [None, None]}
    assert fsspec.filesystem("memory").find(STAGING) == []


def test_a_nested_field_that_is_always_null_survives(run, tmp_path):
    files = [[{"name": "a", "path": None}] * 2, [{"name": "b", "path": None}]]
    viewed = pa.list_(pa.struct({"name": pa.string_view(), "path": pa.null()}))
    for column in (pa.array(files), pa.array(files, viewed)):
        assert run(pa.table({"text": ["a", "b"], "files": column})).table["files"].to_pylist() == files


@pytest.mark.parametrize(
    ("data", "columns"),
    [
        (["007", None], {"text": ["007", None]}),
        (("a", float("nan")), {"text": ["a", None]}),
        (np.array(["a", "b"]), {"text": ["a", "b"]}),
        (pd.Series(["a", None], name=0), {"text": ["a", None]}),
        (pd.Series(["a", "b", "a"]).unique(), {"text": ["a", "b"]}),
        (pd.Series(["a"], name="review", dtype="category"), {"review": ["a"]}),
        (pl.Series(["a", None]), {"text": ["a", None]}),
        (pl.Series("review", ["a"]), {"review": ["a"]}),
        (pl.Series("rows", [{"text": "a", "n": 1}]), {"text": ["a"], "n": [1]}),
        (pa.chunked_array([["a"], ["b"]]), {"text": ["a", "b"]}),
    ],
)
def test_one_column_is_a_dataset(data, columns):
    assert pa.Table.from_pylist(loaded(data)[1]).to_pydict() == columns


def test_periods_are_text_and_not_their_ordinals():
    _, rows = loaded(pd.DataFrame({"month": pd.PeriodIndex(["2024-01", None], freq="M"), "text": ["a", "b"]}))
    assert [row["month"] for row in rows] == ["2024-01", None]
