"""Writes `data.jsonl` for `output.format=openai`: a response line for each row of the finished table."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import pyarrow as pa

from pipeline.inputs.dataset import Dataset
from pipeline.openai.bodies import Bodies, as_json, digest
from pipeline.tables.columns import ResultLayout, chunk_cells
from pipeline.tasks.task import Sample, Task

_OPTIONAL = ("logprobs", "top_logprobs", "reasoning", "tool_calls")
_GENERATED = ("generated_text", "generated_tokens", "finish_reason", *_OPTIONAL)
# The columns that each `TaskSpec.openai_body` is made from. The first is null for a row that has no answer.
_COLUMNS = {"response": ("response",), "chat": _GENERATED, "text": _GENERATED, "embedding": ("embedding",)}
ROWS_AT_ONCE = 64  # as Python values, which take many times the room


class ResponseWriter:
    def __init__(self, task: Task, layout: ResultLayout) -> None:
        self._kind, self._bodies = str(task.spec.openai_body), Bodies(task.config.checkpoint)
        self._names = {layout.prefix + name: name for name in ("row_index", "error")}  # by their names in the table
        for name in ("num_input_tokens", "queue_seconds", *_COLUMNS[self._kind]):
            if task.config.column(name) in layout.answer_schema.names:
                self._names[layout.prefix + task.config.column(name)] = name
        self.columns = list(self._names)

    def lines(self, batches: Iterable[pa.RecordBatch], dataset: Dataset) -> Iterator[bytes]:
        """A line for each input row. `batches` are the table's, with only `self.columns`."""
        rows = groupby(self._rows(batches), itemgetter("row_index"))
        for (index, samples), custom_id in zip(rows, _custom_ids(dataset), strict=True):
            yield self._line(index, custom_id, list(samples)).encode()

    def _rows(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Sample]:
        for stored in batches:
            batch = stored.rename_columns([self._names[name] for name in stored.schema.names])
            for start in range(0, len(batch), ROWS_AT_ONCE):
                yield from batch.slice(start, ROWS_AT_ONCE).to_pylist()

    def _line(self, index: int, custom_id: str | None, samples: list[Sample]) -> str:
        """One row's line. A row whose JSON was cut short has both an error and an answer, and the answer wins."""
        failed = next((sample for sample in samples if sample[_COLUMNS[self._kind][0]] is None), None)
        body = None if failed else self._body(custom_id, samples)
        error = failed and _error(failed)
        key = digest(index, custom_id, body, error)
        # Joined as text, since a stored body may be megabytes that need no parsing.
        response = f'{{"status_code":200,"request_id":"req_{key}","body":{body}}}' if body else "null"
        opening = f'"id":"batch_req_{key}","custom_id":{as_json(custom_id)}'
        return _on_one_line(f'{{{opening},"response":{response},"error":{as_json(error)}}}')

    def _body(self, custom_id: str | None, samples: list[Sample]) -> str:
        first = samples[0]
        if self._kind == "response":
            return str(first["response"])
        if self._kind == "embedding":
            return self._bodies.embeddings([first["embedding"]], first["num_input_tokens"])
        pair = itemgetter("token", "logprob")
        for sample in samples:
            sample["top_logprobs"] = [list(map(pair, top)) for top in sample.get("top_logprobs") or ()]
        return self._bodies.completion(custom_id, samples, first["num_input_tokens"], self._kind == "chat")


def _error(sample: Sample) -> dict[str, str]:
    if not sample["error"]:
        return {"code": "skipped", "message": "the step's condition does not hold for this row"}
    was_asked = sample["queue_seconds"] is not None
    return {"code": "model_error" if was_asked else "invalid_request", "message": sample["error"]}


def _on_one_line(text: str) -> str:
    """Escape the line separators that JSON allows in a string, since `str.splitlines` cuts at them."""
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, json.dumps(separator).strip('"'))
    return text


def _custom_ids(dataset: Dataset) -> Iterator[str | None]:
    """Each row's id, read from the dataset since `output.keep` may leave the column out of the table."""
    if "custom_id" not in dataset.schema.names:
        yield from map(str, range(dataset.rows))
        return
    for chunk in dataset.chunks():
        cells = (row["custom_id"] for row in chunk_cells(chunk.rows, None, ["custom_id"]))
        yield from (None if cell is None else str(cell) for cell in cells)
