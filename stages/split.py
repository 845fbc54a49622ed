"""The node that cuts each row's text into pieces, which go on as rows of their own until they are gathered."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from pipeline.config.node_options import node_options
from pipeline.core.options import SplitOptions
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, RowError, suggestion
from pipeline.openai.requests import LINES_IGNORED, is_request_file
from pipeline.plan.job import Job
from pipeline.plan.pieces import PieceLimits
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.prompts.columns.layouts import cell_text
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.splitting import Splitter
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tables.columns import added_names, cell_names, cells, scratch_field, with_columns
from pipeline.tables.pieces import PIECE_FIELDS, PIECE_TEXT, WHOLE_ROW, piece_cells

# Limits on a batch of pieces. Each batch is a window, which a later node sorts. In a larger one, a text's pieces would
# run far apart, and the text would reach the journal late.
BATCH_CHARACTERS, BATCH_PIECES, BATCH_BYTES = 2**17, 1024, 4 * 2**20
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


class Piece(NamedTuple):
    row: int  # its place in the batch that was split
    number: int
    cells: Cells  # empty if the row has failed, and passes as one piece
    error: str | None = None


class Split(Stage):
    """Emits each piece as a copy of its row, with the piece in place of the text.

    A piece has its own `row_index`, window and sampling noise, so later stages treat it like any row. The original row
    travels in a scratch column of its first piece.
    """

    buffer = 1

    def __init__(self, job: Job, name: str, split: dict[str, Any] | None = None) -> None:
        super().__init__(job, name)
        if not isinstance(split, dict | None):
            raise Refusal(f"dag.{name}.split must be a group of options, as in {{split: {{tokens: 200}}}}.")
        self._given = node_options(name, {"split": asdict(job.options.split)}, {"split": split or {}}).split
        self._overridden = set(split or ())

    def plan(self, upstream: Upstream) -> StagePlan:
        if upstream.split:
            raise Refusal(f"The node {self.name!r} would split the pieces of {upstream.split.name!r}. Gather them.")
        if is_request_file(self.job.dataset.schema, self.job.options.prompt):
            raise Refusal(LINES_IGNORED)
        return StagePlan(
            (*PIECE_FIELDS, scratch_field(WHOLE_ROW, pa.struct(upstream.schema))),
            split=self._options(upstream),
            option_groups=tuple(f"split.{key}" for key in vars(self._given) if key not in self._overridden),
            check=lambda plan: PieceLimits(plan, plan.stages[self.name]).check(),
        )

    def cells_read(self, upstream: Upstream) -> list[str]:
        return [self._options(upstream).column]

    def run(self, batches: Batches) -> Batches:
        window = first = 0
        for batch in batches:
            blank = _with_cells(batch, self._column, [None] * len(batch))
            row_bytes = blank.nbytes // len(batch)
            most = min(max(BATCH_BYTES // row_bytes, 1), BATCH_PIECES)
            for pieces in _in_batches(self._pieces(batch), most):
                yield self._as_rows(batch, blank, pieces, window, first) if pieces else pa.record_batch([])
                window, first = window + 1, first + len(pieces)

    def _options(self, upstream: Upstream) -> SplitOptions:
        names, given = cell_names(upstream.schema), self._given.column
        if (column := find_column(given, names)) is None:
            raise Refusal(
                f"There is no column {given!r} to split.{suggestion(given, names)} "
                f"Name one in split.column: {', '.join(names)}."
            )
        schema = upstream.schema if column in added_names(upstream.schema) else upstream.schema.field("row").type
        kind = schema.field(column).type
        if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in TEXT_TYPES:
            raise Refusal(f"split.column is {column!r}, which holds {kind} and not text.")
        return replace(self._given, column=column)

    @cached_property
    def _limits(self) -> PieceLimits:
        return PieceLimits(self.job.plan, self.planned)

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self._limits.checkpoint.tokenizer.backend_tokenizer, self._limits.options.overlap)

    @property
    def _column(self) -> str:
        return self._limits.options.column

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[Piece | None]:
        """Yield the pieces of each row. During a very long text it also yields None, which lets the executor cancel."""
        for at, error in enumerate(batch["error"].to_pylist()):
            if error:
                yield Piece(at, 0, {}, error)
                continue
            (row,) = cells(batch[at : at + 1], self._limits.columns)
            try:
                if not (text := cell_text(row.get(self._column), self._column)).strip():
                    raise RowError(f"{self._column!r} is empty")
                spans, fits = [], partial(self._limits.fits, row, text)
                for span in self._splitter.spans(text, self._limits.tokens_for(row), fits):
                    spans.append(span)
                    if span[1] // BATCH_CHARACTERS > span[0] // BATCH_CHARACTERS:
                        yield None
            except RowError as failure:
                yield Piece(at, 0, {}, f"{self.name}: {failure}")
                continue
            for number, span in enumerate(spans):
                yield Piece(at, number, piece_cells(self._column, text, *span, number, len(spans)))

    def _as_rows(
        self, batch: pa.RecordBatch, blank: pa.RecordBatch, pieces: list[Piece], window: int, first: int
    ) -> pa.RecordBatch:
        """The pieces as rows. `blank` is `batch` without its texts, and `first` is the first piece's `row_index`."""
        places, count = np.array([piece.row for piece in pieces]), len(pieces)
        texts = [piece.cells.get(PIECE_TEXT.name) for piece in pieces]
        rows = _with_cells(blank.take(places), self._column, texts)
        noise = zip(rows["noise_id"].to_pylist(), rows["sample_index"].to_pylist(), pieces, strict=True)
        values = {field.name: [piece.cells.get(field.name) for piece in pieces] for field in PIECE_FIELDS} | {
            WHOLE_ROW: batch.to_struct_array().take(pa.array(places, mask=np.array([p.number > 0 for p in pieces]))),
            "row_index": np.arange(first, first + count),
            "sample_index": [0] * count,
            "window": [window] * count,
            "window_rows": [*[None] * (count - 1), count],
            "noise_id": [xxhash.xxh3_64_intdigest(f"{row}.{sample}.{p.number}".encode()) for row, sample, p in noise],
            "error": [piece.error for piece in pieces],
        }
        return with_columns(rows, self.planned.plan.adds, values)


def _in_batches(pieces: Iterator[Piece | None], most: int) -> Iterator[list[Piece]]:
    held, characters = list[Piece](), 0
    for piece in pieces:
        if piece is None:
            yield []
            continue
        held.append(piece)
        characters += len(piece.cells.get(PIECE_TEXT.name, ""))
        if len(held) == most or characters >= BATCH_CHARACTERS:
            yield held
            held, characters = [], 0
    if held:
        yield held


def _with_cells(batch: pa.RecordBatch, column: str, texts: list[str | None]) -> pa.RecordBatch:
    """The batch with `texts` in `column`, which may be an input column or one that a stage has added."""
    if column in added_names(batch.schema):
        return with_columns(batch, (), {column: texts})
    row = with_columns(pa.RecordBatch.from_struct_array(batch["row"]), (), {column: texts}).to_struct_array()
    pairs = zip(batch["row_json"].to_pylist(), texts, strict=True)
    originals = [original and json.dumps(json.loads(original) | {column: text}) for original, text in pairs]
    return with_columns(batch, (), {"row": row, "row_json": originals})
