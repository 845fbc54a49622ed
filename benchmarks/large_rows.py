"""Peak memory as rows of 200 KB grow in number, in each format, with a tiny model and a window of 8 MiB."""

import argparse
import csv
import json
import random
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.random_model import random_llama
from benchmarks.scale import FIXED
from benchmarks.workloads import MODEL, SCRATCH, WORDS, Workload, count

CELL_BYTES = 200_000
FORMATS = ("jsonl", "csv", "parquet", "one-group.parquet", "arrow")
SCHEMA = pa.schema({"text": pa.string(), "page": pa.string()})


def _rows(rows: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(rows):
        yield {"text": " ".join(rng.choices(WORDS, k=8)), "page": rng.randbytes(CELL_BYTES // 2).hex()}


def large_rows(rows: int, format: str) -> Path:
    path = SCRATCH / f"large-{rows}.{format}"
    if path.exists():
        return path
    SCRATCH.mkdir(parents=True, exist_ok=True)
    if format.endswith("parquet"):  # pyarrow's default is one row group, with pages of 1,024 cells
        group_rows = 100 if format == "parquet" else None
        pq.write_table(pa.Table.from_pylist(list(_rows(rows)), SCHEMA), path, row_group_size=group_rows)
    elif format == "arrow":  # in batches of 1,000 rows, as Hugging Face saves it
        with pa.ipc.new_file(path, SCHEMA) as sink:
            sink.write_table(pa.Table.from_pylist(list(_rows(rows)), SCHEMA), max_chunksize=1000)
    else:
        with path.open("w", newline="") as stream:
            if format == "csv":
                csv.writer(stream).writerow(SCHEMA.names)
                csv.writer(stream).writerows(row.values() for row in _rows(rows))
            else:
                stream.writelines(json.dumps(row) + "\n" for row in _rows(rows))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=count, nargs="+", default=[300, 3_000, 9_000])
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=FORMATS)
    parser.add_argument("--model", help="by default a random Llama of one layer and width 64")
    arguments = parser.parse_args()
    model = f"model={arguments.model or random_llama('1x64', MODEL, SCRATCH)}"

    print("| Peak memory, MB | " + " | ".join(f"{rows:,} rows" for rows in arguments.rows) + " |")
    print("|---|" + "--:|" * len(arguments.rows))
    for format in arguments.formats:
        workloads = (Workload(large_rows(rows, format), tokens_to_generate=2) for rows in arguments.rows)
        peaks = (workload.measure(model, *FIXED)["peak_memory_bytes"] for workload in workloads)
        print(f"| {format} | " + " | ".join(f"{peak / 1e6:,.0f}" for peak in peaks) + " |", flush=True)


if __name__ == "__main__":
    main()
