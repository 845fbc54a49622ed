"""The lines of `data.jsonl`, made from a finished table."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

import pyarrow as pa

from pipeline.inputs.dataset import Dataset
from pipeline.openai.bodies import Bodies, as_json, digest
from pipeline.tables.columns import chunk_cells

# What each row of the table holds: a whole body, or the columns of a sample or of an embedding.
Kind = Literal["response", "chat", "text", "embedding"]
Row = dict[str, Any]

_GENERATED = (
    "generated_text",
    "generated_tokens",
    "finish_reason",
    "logprobs",
    "top_logprobs",
    "reasoning",
    "tool_calls",
)
_COLUMNS = {"response": ("response",), "chat": _GENERATED, "text": _GENERATED, "embedding": ("embedding",)}
ROWS_AT_ONCE = 64  # as Python values, which take many times the room


class Responses:
    def __init__(self, kind: Kind, bodies: Bodies, stored: pa.Schema, prefix: str, step_prefix: str) -> None:
        """`stored` has the table's added columns, before `prefix` is put on them."""
        self._kind, self._bodies = kind, bodies
        of_step = ("num_input_tokens", "queue_seconds", *_COLUMNS[kind])
        self._names = {prefix + name: name for name in ("row_index", "error")}
        self._names |= {prefix + step_prefix + name: name for name in of_step if step_prefix + name in stored.names}
        self.columns = list(self._names)

    def lines(self, batches: Iterable[pa.RecordBatch], dataset: Dataset) -> Iterator[bytes]:
        """`batches` have the `columns`."""
        rows = groupby(self._rows(batches), itemgetter("row_index"))
        for (index, samples), custom_id in zip(rows, _custom_ids(dataset), strict=True):
            yield self._line(index, custom_id, list(samples)).encode()

    def _rows(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
        for stored in batches:
            batch = stored.rename_columns([self._names[name] for name in stored.schema.names])
            for start in range(0, len(batch), ROWS_AT_ONCE):
                yield from batch.slice(start, ROWS_AT_ONCE).to_pylist()

    def _line(self, index: int, custom_id: str | None, samples: list[Row]) -> str:
        """A row whose JSON was cut short has an error and an answer, and the answer counts."""
        failed = next((each for each in samples if each[_COLUMNS[self._kind][0]] is None), None)
        body = None if failed else self._body(custom_id, samples)
        error = failed and _error(failed)
        key = digest(index, custom_id, body, error)
        # Joined as text, since a stored body may be megabytes that need no parsing.
        response = f'{{"status_code":200,"request_id":"req_{key}","body":{body}}}' if body else "null"
        opening = f'"id":"batch_req_{key}","custom_id":{as_json(custom_id)}'
        return _on_one_line(f'{{{opening},"response":{response},"error":{as_json(error)}}}')

    def _body(self, custom_id: str | None, samples: list[Row]) -> str:
        first = samples[0]
        if self._kind == "response":
            return str(first["response"])
        if self._kind == "embedding":
            return self._bodies.embeddings([first["embedding"]], first["num_input_tokens"])
        pair = itemgetter("token", "logprob")
        for sample in samples:
            sample["top_logprobs"] = [list(map(pair, top)) for top in sample.get("top_logprobs") or ()]
        return self._bodies.completion(custom_id, samples, first["num_input_tokens"], self._kind == "chat")


def _error(sample: Row) -> dict[str, str]:
    if not sample["error"]:
        return {"code": "skipped", "message": "the step's condition does not hold for this row"}
    was_asked = sample["queue_seconds"] is not None
    return {"code": "model_error" if was_asked else "invalid_request", "message": sample["error"]}


def _on_one_line(text: str) -> str:
    """JSON allows these in a string, and `str.splitlines` cuts at them."""
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, json.dumps(separator).strip('"'))
    return text


def _custom_ids(dataset: Dataset) -> Iterator[str | None]:
    """From the dataset, since `output.keep` may leave the column out of the table."""
    if "custom_id" not in dataset.schema.names:
        yield from map(str, range(dataset.rows))
        return
    for chunk in dataset.chunks():
        cells = (row["custom_id"] for row in chunk_cells(chunk.rows, None, ["custom_id"]))
        yield from (None if cell is None else str(cell) for cell in cells)
