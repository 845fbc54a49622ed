from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.job import Job

Batches = Iterator[pa.RecordBatch]


class Stage(ABC):
    """Maps a stream of record batches to another.

    A stage may reorder rows but never drops one. It passes by rows whose `error` is set.
    """

    needs: Sequence[str] = ()
    adds: Sequence[pa.Field] = ()

    # Batches that may wait for the next stage. With 0 this stage runs in the next one's thread, on demand.
    buffer = 4
    # A dry run stops before the first such stage.
    runs_model = False
    writes_result = False

    def __init__(self, job: Job, name: str) -> None:
        self.job = job
        self.name = name

    def plan(self, schema: pa.Schema) -> pa.Schema:
        """Check the columns that will arrive, before anything runs, and return those that will leave."""
        for column in self.needs:
            if column not in schema.names:
                raise Refusal(f"The node {self.name!r} needs the column {column!r}, which no node before it makes.")
        for field in self.adds:
            if field.name in schema.names:
                raise Refusal(f"The node {self.name!r} adds the column {field.name!r}, which is already there.")
        return pa.schema([*schema, *self.adds])

    @abstractmethod
    def run(self, batches: Batches) -> Batches: ...
