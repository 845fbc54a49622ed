"""Jobs without a model, which answer each row with its own number."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from pipeline.core.options import DatasetOptions, Options, OutputOptions
from pipeline.inputs.dataset import Dataset
from pipeline.results.identity import Identity
from pipeline.results.job_record import JobRecord
from pipeline.results.row_hashes import RowHashes
from pipeline.tables.columns import ResultLayout, scratch_field

ANSWERS = pa.schema({"row_index": pa.int64(), "sample_index": pa.int32(), "error": pa.string()})


class BareJob:
    def __init__(self, source, limit=None, samples=1, **output):
        self.dataset = Dataset(DatasetOptions(path=str(source), limit=limit))
        output = OutputOptions(**{"prefix": self.dataset.prefix} | output | {"path": str(output["path"])})
        row = scratch_field("row", pa.struct(self.dataset.schema))
        self.layout = ResultLayout(pa.schema([row, *ANSWERS]), output, samples)
        identity = Identity({"dataset content": self.dataset.fingerprint})
        hasher = SimpleNamespace(of_dataset=RowHashes(np.arange(self.dataset.rows, dtype=np.uint64)))
        self.record = JobRecord(Options(output=output), {}, identity, self.dataset, self.layout, None, hasher)

    @contextmanager
    def claimed(self):
        """Gives the metrics of a job that is complete already."""
        with closing(self.record):
            yield self.record.claim()

    def write_parts(self, failing=()):
        """A part for each chunk."""
        end = 0
        for number, chunk in enumerate(self.dataset.chunks()):
            places = [(at, sample) for at in range(len(chunk.rows)) for sample in range(self.layout.samples)]
            errors = ["decode: no luck" if end + at in failing else error for at, error in enumerate(chunk.errors)]
            answers = [{"row_index": end + at, "sample_index": sample, "error": errors[at]} for at, sample in places]
            rows = pa.chunked_array([chunk.rows.take([at for at, _ in places])])
            end += len(chunk.rows)
            self.record.add_part(number, self.layout.arrange(rows, pa.Table.from_pylist(answers, ANSWERS)), end)

    def run(self, failing=(), lines=None):
        """Whether there was anything to do."""
        with self.claimed() as metrics:
            if not metrics:
                self.write_parts(failing)
                self.record.finish({"rows_failed": len(failing)}, lines)
        return not metrics
