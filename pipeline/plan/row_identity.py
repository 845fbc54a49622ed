"""What makes two rows the same row of a job: the cells and files that shape an answer. An update keeps such rows."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from pipeline.errors import Refusal
from pipeline.inputs.keys import check_unique, key_hashes
from pipeline.inputs.reader import CHUNK_ROWS, Chunk
from pipeline.plan.plan import Plan
from pipeline.results.folder import MEDIA_HASHES, ResultFolder
from pipeline.results.identity import UPDATABLE
from pipeline.results.resume_state import ResumeState
from pipeline.results.row_hashes import Hashes, RowHashes
from pipeline.tables.columns import ResultLayout, chunk_cells


class RowIdentity:
    """Hashes rows by their cells as the stages see them, so a file's format and its other columns do not count."""

    def __init__(self, plan: Plan, layout: ResultLayout, media_hashes: Hashes | None) -> None:
        self._plan, self._layout, self._media_hashes = plan, layout, media_hashes
        schema, read = plan.dataset.schema, columns_read(plan)
        self._is_whole_row = read is None
        self._columns = schema.names if read is None else sorted(read.intersection(schema.names))
        # Which columns are read and added may depend on the dataset, and decides what every row's answer is.
        reading = [f"{field.name} {field.type}" for field in schema] if read is None else self._columns
        made_anew = [field.name for field in plan.repeated.plan.adds] if plan.repeated else []
        self.answer_names = sorted(set(layout.answer_schema.names).difference(made_anew))  # kept by an update
        kept_stages = (stage for stage in plan.stages.values() if stage is not plan.repeated)
        facts = [value for stage in kept_stages for key, value in stage.plan.identity.items() if key in UPDATABLE]
        self._seed = _hash([reading, self.answer_names, *facts])

    @cached_property
    def of_dataset(self) -> RowHashes:
        """The hashes of the dataset's rows. It reads them all, and refuses a key that is missing or repeated."""
        dataset, key, end = self._plan.dataset, self._plan.dataset.key, 0
        content, keys = np.empty(dataset.rows, np.uint64), np.empty(dataset.rows if key else 0, np.uint64)
        for chunk in dataset.chunks():
            start, end = end, end + len(chunk.rows)
            if key:
                keys[start:end] = key_hashes(chunk, key, start)
            content[start:end] = self._hashes(chunk, start, keys[start:end], self._media_hashes)
        if key:
            check_unique(keys, key, dataset.chunks())
        return RowHashes(content, keys if key else None)

    def of_table(self, folder: ResultFolder, job: dict[str, Any], table: ResumeState) -> RowHashes:
        """The row hashes of a table that was stored without them, computed from the table's own copy of the input."""
        layout, key = self._layout, self._plan.dataset.key if self._plan.noise_follows_rows else None
        spans = [span for span in table.spans if span.on_disk]
        if np.count_nonzero(table.is_resumed(np.arange(table.end))) > table.rows_in_parts:
            raise _cannot_tell(folder, "its job is not finished")
        if self._is_whole_row:
            raise _cannot_tell(folder, "the job reads whole rows")
        media = None if self._media_hashes is None else np.frombuffer(folder.read(MEDIA_HASHES) or b"", "<u8")
        if media is not None and len(media) < table.end:
            raise _cannot_tell(folder, f"its {MEDIA_HASHES} is missing")
        if media is None and folder.exists(MEDIA_HASHES):
            raise _cannot_tell(folder, "its answers were made with media, which the dataset no longer has")
        content, inputs = np.zeros(table.end, np.uint64), list(dict.fromkeys([*self._columns, *filter(None, [key])]))
        error, sample_index = layout.prefix + "error", layout.prefix + "sample_index"
        for span in spans:
            if not (part := folder.read_part(span.number, layout.format, [*inputs, error, sample_index])):
                raise folder.damaged_part(span.number, layout.format)
            self._check_copy(folder, job, part[0], inputs)
            rows = part[1].filter(part[1][sample_index].to_numpy() == 0)
            for at in range(0, len(rows), CHUNK_ROWS):
                cells, start = rows.slice(at, CHUNK_ROWS).to_struct_array().combine_chunks(), span.first + at
                # A failed row matches no dataset row, since its error may have come from reading it.
                chunk = Chunk(cells, [cause and "failed" for cause in cells.field(error).to_pylist()])
                keys = key_hashes(chunk, key, start) if key else np.empty(0, np.uint64)
                content[start : start + len(cells)] = self._hashes(chunk, start, keys, media)
        return RowHashes(content)

    def _check_copy(self, folder: ResultFolder, job: dict[str, Any], stored: pa.Schema, inputs: list[str]) -> None:
        if absent := [name for name in (*inputs, *self._layout.answer_names) if name not in stored.names]:
            raise _cannot_tell(folder, f"its table has no column {absent[0]!r}")
        source = job["config"]["dataset"]
        is_typed = source["format"] or source["path"].lower().rpartition(".")[2]
        if is_typed not in ("csv", "tsv", "xlsx", "parquet", "arrow"):
            # A prompt takes JSON as it was typed. A column turns 1 into 1.0, and gives each object the others' keys.
            for field in map(stored.field, inputs):
                if pa.types.is_nested(field.type) or pa.types.is_floating(field.type):
                    raise _cannot_tell(folder, f"its table may not hold the cells of {field.name!r} as they were typed")

    def _hashes(self, chunk: Chunk, start: int, keys: Hashes, media: Hashes | None) -> Hashes:
        rows, end = chunk_cells(chunk.rows, chunk.originals, self._columns), start + len(chunk.rows)
        parts = [_hash_each(row.get(name) for row in rows) for name in self._columns]
        parts.append(_hash_each(error or "" for error in chunk.errors))
        if self._is_whole_row:  # in JSON, a row has its own keys in its own order
            parts.append(_hash_each("\0".join(row) for row in rows))
        if self._plan.noise_follows_rows and len(keys):
            parts.append(keys)
        if any(stage.reads_position for stage in self._plan.stages.values()):
            parts.append(np.arange(start, end, dtype=np.uint64))
        if media is not None:
            parts.append(media[start:end])
        rows_of_parts = np.stack(parts, axis=1).astype("<u8", copy=False)
        return np.fromiter((xxhash.xxh3_64_intdigest(row, self._seed) for row in rows_of_parts), np.uint64, len(rows))


def columns_read(plan: Plan) -> set[str] | None:
    """The columns that shape an answer, or None if the row as a whole does. Some may be columns that stages add."""
    read: list[Sequence[str] | None] = [stage.reads for stage in plan.stages.values() if stage is not plan.repeated]
    for planned in plan.tasks.values():
        prompts, config = planned.prompts, planned.config
        read += [prompts.columns, config.condition.columns, config.adapters.columns if config.adapters else ()]
        if prompts.reads_whole_row or config.condition.reads_whole_row:
            return None
    for task in filter(None, (stage.plan.task for stage in plan.stages.values())):
        read.append(task.cells(plan.tasks[task.config.name].prompts))
    return None if None in read else {name for names in read for name in names or ()}


def _cannot_tell(folder: ResultFolder, reason: str) -> Refusal:
    return Refusal(
        f"{folder.url} cannot be updated: it has no record of what its rows were made from, and {reason}.\n"
        "Run it once with output.update=true on the dataset as it was, or start over with output.overwrite=true."
    )


def _as_json(value: object) -> object:
    return {"": xxhash.xxh3_128_hexdigest(value) if isinstance(value, bytes) else ascii(value)}


_encode = json.JSONEncoder(default=_as_json, check_circular=False).encode


def _hash(value: object) -> int:
    """A hash that distinguishes whatever a template does: 1, 1.0, true and "1", and the order of keys."""
    if isinstance(value, str):
        return xxhash.xxh3_64_intdigest(value.encode(errors="surrogatepass"))
    try:
        return xxhash.xxh3_64_intdigest(_encode(value).encode(), 1)
    except TypeError:  # a map whose keys are bytes or dates
        return xxhash.xxh3_64_intdigest(ascii(value).encode(), 2)


def _hash_each(values: Iterable[object]) -> Hashes:
    return np.fromiter(map(_hash, values), np.uint64)
