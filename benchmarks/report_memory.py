"""Measures the report's time, memory and page size on two jobs of many rows, made by repeating a real job's table."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import stored_job

PART_ROWS = 50_000


def enlarge(source: ResultFolder, target: ResultFolder, rows: int, seed: int) -> None:
    table, random = source.read_table("parquet"), np.random.default_rng(seed)
    for number, start in enumerate(range(0, rows, PART_ROWS)):
        index = np.arange(start, min(start + PART_ROWS, rows))
        part = table.take(random.integers(len(table), size=len(index)))
        part = part.set_column(part.column_names.index("row_index"), "row_index", pa.array(index))
        target.write_part(number, part, "parquet")
    sizes = {"rows_total": rows, "data_bytes": sum(target.numbered("data.parquet").values())}
    target.write_json("job.json", stored_job(source) | sizes)
    target.write_json("metrics.json", source.read_json("metrics.json") or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a finished job with evaluate.gold, one sample a row and no output.prefix")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [f"{scratch}/{seed}" for seed in range(2)]
        for seed, job in enumerate(jobs):
            enlarge(ResultFolder(arguments.folder), ResultFolder(job), arguments.rows, seed)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pipeline.report", *jobs, "--output", scratch], check=True)
        seconds, page = time.perf_counter() - start, Path(scratch, "report.html").stat().st_size
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"2 jobs of {arguments.rows:,} rows: {seconds:.1f} s, {peak / 1e6:,.0f} MB, a page of {page / 1e3:,.0f} kB")


if __name__ == "__main__":
    main()
