import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.job import Job
from pipeline.tables.columns import row_field, scratch

ROW_OVERHEAD_BYTES = 256
BYTES_PER_GENERATED_TOKEN = 8
# A window's files are all read before its first row runs, so it should hold thousands and not millions.
MEDIA_ROW_BYTES = 64 * 2**10


class Load(Stage):
    """Streams the dataset, numbers its rows and divides them into windows."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        pa.array([0])  # pyarrow imports pandas on first use, which should not count as this stage's work
        self.adds = [
            row_field(job.dataset.schema),
            scratch("row_json", pa.large_string()),
            scratch("window", pa.int32()),
            scratch("ends_window", pa.bool_()),
            pa.field("row_index", pa.int64()),
            pa.field("error", pa.string()),
        ]

    def run(self, batches: Batches) -> Batches:
        window_size, growth = self.job.options.prefix_match.window_size, self._growth_of_a_row()
        start = window = filled = 0
        for chunk in self.job.dataset.chunks():
            indices = range(start, start + len(chunk.rows))
            row_bytes = chunk.rows.nbytes // len(indices) + growth
            windows, ends = [], []
            for index in indices:
                filled += row_bytes
                windows.append(window)
                ends.append(filled + row_bytes > window_size or index == self.job.dataset.rows - 1)
                if ends[-1]:
                    window, filled = window + 1, 0
            errors = [error and f"{self.name}: {error}" for error in chunk.errors]
            columns = [chunk.rows, chunk.originals or [None] * len(indices), windows, ends, indices, errors]
            yield pa.record_batch(columns, schema=pa.schema(self.adds))
            start = indices.stop

    def _growth_of_a_row(self) -> int:
        """Short rows under a long template, or with long answers, take far more memory than their cells."""
        options = self.job.options
        template = len(self.job.prompts.source or "") + len(options.prompt.system or "")
        answer = min(options.sampling.max_tokens, self.job.checkpoint.architecture.context_length)
        per_token = BYTES_PER_GENERATED_TOKEN * (1 + (options.sampling.logprobs or 0))
        media = MEDIA_ROW_BYTES if self.job.loader else 0
        return template + media + options.sampling.n * (ROW_OVERHEAD_BYTES + answer * per_token)
