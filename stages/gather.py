"""The nodes that gather the pieces of a split text back into one row."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.dag.graph import Graph, Node, is_a
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import BrokenRun, Refusal, suggestion
from pipeline.plan.job import Job
from pipeline.plan.plan import PlannedStage, StagePlan, Upstream, with_ancestors
from pipeline.tables.columns import added_names, scratch_field, with_columns
from pipeline.tables.pieces import NESTED, NUM_PIECES, PIECE_END, PIECE_INDEX, PIECE_START, WHOLE_ROW, nested
from pipeline.tables.reorder import BatchBuffer, sample_places
from stages.split import Split


class Gather(Stage):
    """Adds a list column, named after the node, with each piece's offsets and answers, or with its `columns`.

    If any piece has failed, the row gets the error of the first such piece.
    """

    def __init__(self, job: Job, name: str, columns: list[str] | None = None) -> None:
        super().__init__(job, name)
        if columns is not None and (not columns or not isinstance(columns, list)):
            raise Refusal(f"dag.{name}.columns must be a list of columns.")
        self._columns = columns

    def plan(self, upstream: Upstream) -> StagePlan:
        fields = self._piece_fields(upstream)
        names = list(dict.fromkeys(map(str, self._columns or _default_columns(upstream))))
        if unknown := [name for name in names if name not in fields.names]:
            raise Refusal(
                f"dag.{self.name}.columns has {unknown[0]!r}, which is not a column of the pieces."
                f"{suggestion(unknown[0], fields.names)} There are: {', '.join(fields.names)}."
            )
        shown = pa.field(self.name, pa.large_list(pa.struct(map(fields.field, names))))
        whole = scratch_field(all_columns_of(self.name), pa.large_list(pa.struct(fields)))
        return StagePlan((shown, whole), answer=self.name, gathers=True)

    def run(self, batches: Batches) -> Batches:
        upstream = self.planned.upstream
        names = ["row_index", "sample_index", "error", WHOLE_ROW, *self._piece_fields(upstream).names]
        for pieces in _whole_texts((batch.select(names) for batch in batches), upstream.samples):
            yield self._as_rows(pieces) if len(pieces) else pa.record_batch([])  # lets the executor cancel

    def _piece_fields(self, upstream: Upstream) -> pa.Schema:
        if not upstream.split:
            raise Refusal(f"The node {self.name!r} must come after a split node, whose pieces it gathers.")
        before = set(upstream.split.upstream.schema.names)
        return pa.schema(upstream.schema.field(name) for name in added_names(upstream.schema) if name not in before)

    def _as_rows(self, pieces: pa.Table) -> pa.RecordBatch:
        """Turn pieces into one row for each text. `pieces` must have all the pieces of those texts, in order."""
        starts = np.unique(_texts_of(pieces), return_index=True)[1]
        rows = pa.RecordBatch.from_struct_array(pieces[WHOLE_ROW].take(starts).combine_chunks())
        failed, errors = np.flatnonzero(pieces["error"].is_valid()), list[str | None]([None] * len(rows))
        for row, first in zip(*np.unique(np.searchsorted(starts, failed, "right") - 1, return_index=True), strict=True):
            errors[row] = _error_of(pieces.slice(failed[first], 1))
        adds = self.planned.plan.adds
        lists = {field.name: nested(pieces, field.type.value_type, starts) for field in adds}
        if self.name in lists:  # a row that failed before it had pieces has none
            is_split = pieces[NUM_PIECES.name].take(starts).is_valid().combine_chunks()
            lists[self.name] = pc.if_else(is_split, lists[self.name], None)
        return with_columns(rows, adds, lists | {"error": errors})


class GatherForTable(Gather):
    """Keeps every column of the pieces, for a result with a row for each. The write node adds it where it is needed."""

    def plan(self, upstream: Upstream) -> StagePlan:
        assert upstream.split
        if upstream.split.upstream.samples > 1:
            raise Refusal(
                f"The node {upstream.split.name!r} splits several samples of each row, so the table cannot have a row "
                "for each piece. Put a stages.gather.Gather node before the write node."
            )
        return StagePlan((pa.field(NESTED, pa.large_list(pa.struct(self._piece_fields(upstream)))),), gathers=True)


def all_columns_of(gather: str) -> str:
    """The name of the scratch column in which a gather node keeps every column of the pieces."""
    return f"{gather}.all"


def gets_pieces(node: Node, graph: Graph) -> bool:
    """Whether a split node comes before this one, with no gather node between them."""

    def inputs_of(name: str) -> tuple[str, ...]:
        return () if is_a(graph.nodes[name], Gather) else graph.nodes[name].inputs

    return any(is_a(graph.nodes[name], Split) for name in with_ancestors(node.inputs, inputs_of))


def _default_columns(upstream: Upstream) -> Iterator[str]:
    """The offsets, each model step's answer, and all that other nodes have added."""
    yield from (PIECE_START.name, PIECE_END.name)
    stages: list[PlannedStage] = [stage for stage in upstream.stages() if stage.upstream.split is upstream.split]
    for plan in (stage.plan for stage in reversed(stages) if not stage.plan.config):
        yield from [str(plan.answer)] if plan.task else added_names(pa.schema(plan.adds))


def _texts_of(pieces: pa.Table | pa.RecordBatch) -> NDArray[np.int64]:
    """For each piece, the `row_index` of its text's first piece."""
    return np.asarray(pieces["row_index"].to_numpy() - pieces[PIECE_INDEX.name].fill_null(0).to_numpy())


def _whole_texts(batches: Batches, samples: int) -> Iterator[pa.Table]:
    """For each batch, the pieces of the texts that it completes, in order."""
    held, arrived = BatchBuffer(), Counter[int]()
    for batch in batches:
        held.add(batch)
        arrived.update(texts := _texts_of(batch).tolist())
        counts = dict(zip(texts, batch[NUM_PIECES.name].fill_null(1).to_pylist(), strict=True))
        if not (whole := {text: count for text, count in counts.items() if arrived[text] >= count * samples}):
            yield pa.table({})
            continue
        table, held = held.table(), BatchBuffer()
        is_whole = np.isin(_texts_of(table), list(whole))
        for rest in table.filter(~is_whole).combine_chunks().to_batches():
            held.add(rest)
        table = table.filter(is_whole)
        places = sample_places(table, samples)
        if len(np.unique(places)) < sum(arrived.pop(text) for text in whole):
            raise BrokenRun("A piece came through twice. A stage doubled it.")
        yield table.take(np.argsort(places))
    if held.size:
        raise BrokenRun(f"The pieces of {len(arrived)} rows did not all come through. A stage lost or doubled some.")


def _error_of(piece: pa.Table) -> str:
    """The error of a failed piece, with its place if it is one of several."""
    names = ["error", PIECE_INDEX.name, NUM_PIECES.name, PIECE_START.name, PIECE_END.name]
    error, index, count, start, end = (piece[name][0].as_py() for name in names)
    return f"{error} (in piece {index}, characters {start} to {end})" if count and count > 1 else str(error)
