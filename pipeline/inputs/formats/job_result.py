"""Reads a finished job's result folder as the next job's dataset. It is told by its job.json, not by a suffix."""

import posixpath
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from pipeline.core.file_systems import open_location
from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.reader import Chunk
from pipeline.results.folder import Lineage, ResultFolder, file_name, is_result


def find_result(options: DatasetOptions) -> tuple[Lineage, list[DataFile]] | None:
    """If the dataset is a result folder, its lineage and its part files. An unfinished or damaged one is refused."""
    filesystem, path = open_location(options.path or "", "dataset")
    if not options.path or not is_result(filesystem, path):
        return None
    folder = ResultFolder(options.path)
    job = folder.read_json("job.json") or {}
    advice = "Run its command again first."
    if job.get("status") != "complete":
        done = f"{job.get('rows_done', 0):,} of {job.get('rows_total', 0):,} rows"
        raise Refusal(f"dataset={options.path} is a job that is not finished ({done}). {advice}")
    lineage = Lineage(**job["lineage"])
    if options.format not in (None, lineage.format):
        raise Refusal(f"dataset={options.path} is a result folder, in {lineage.format}. Leave out dataset.format.")
    data = f"data.{lineage.format}"
    parts = folder.numbered(data)
    is_whole = sum(parts.values()) == job["data_bytes"]
    if not is_whole or not all(folder.read_part(number, lineage.format, names=[]) for number in parts):
        raise Refusal(f"dataset={options.path} is a result with a part that is missing or changed. {advice}")
    paths = (posixpath.join(path, file_name(data, number)) for number in parts)
    return lineage, [DataFile(filesystem, part_path, lineage.format, {}, path) for part_path in paths]


def with_lineage(chunks: Iterator[Chunk], lineage: Lineage) -> Iterator[Chunk]:
    """A result's chunks. A failed row stays failed, and relative media paths start where they first did."""
    first_rows, folders = zip(*lineage.folders, strict=True)
    for chunk in chunks:
        indices, errors = (chunk.rows.field(lineage.prefix + name).to_pylist() for name in ("row_index", "error"))
        errors = [None if error is None else f"failed in step {lineage.step}: {error}" for error in errors]
        end = 0
        for folder, run in groupby(folders[bisect_right(first_rows, index) - 1] for index in indices):
            start, end = end, end + len(list(run))
            yield replace(chunk, rows=chunk.rows[start:end], errors=errors[start:end], folder=folder)
