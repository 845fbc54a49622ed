from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from pipeline import machine
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import RowError
from pipeline.job import Job
from pipeline.media.item import PLACED_TYPE, to_cell
from pipeline.prompts.built import Built, Cells
from pipeline.prompts.media_columns import FOLDER
from pipeline.tables.columns import cells, scratch, with_columns

FIELDS = (scratch("input_ids", pa.large_list(pa.int32())), pa.field("num_input_tokens", pa.int32()))
MEDIA = scratch("media", PLACED_TYPE)
NUM_FRAMES = pa.field("num_frames", pa.int32())
TRUNCATED = pa.field("prompt_truncated", pa.bool_())
MEDIA_ROWS_AT_ONCE = 16  # a clip takes long to measure, and an interruption is noticed between batches


class Tokenize(Stage):
    """Renders each row's prompt, pads it with its media's placeholders, and turns it into token ids."""

    needs = ("row", "row_json", "folder", "error")

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        family = job.checkpoint.family if job.loader else None
        self.adds = [*FIELDS, *[MEDIA] * bool(family), *[NUM_FRAMES] * bool(family and "video" in family.senses.kinds)]
        self.adds += [TRUNCATED] * (job.options.prompt.overflow == "truncate")

    def run(self, batches: Batches) -> Batches:
        if not self.job.loader:
            yield from (self._extended(batch, list(map(self._build, *self._rows(batch)))) for batch in batches)
            return
        with ThreadPoolExecutor(machine.usable_cores(), self.name) as threads:
            for whole in batches:
                for start in range(0, len(whole), MEDIA_ROWS_AT_ONCE):
                    batch = whole.slice(start, MEDIA_ROWS_AT_ONCE)
                    yield self._extended(batch, list(threads.map(self._build, *self._rows(batch))))

    def _rows(self, batch: pa.RecordBatch) -> tuple[list[Cells], list[str | None]]:
        rows = cells(batch, self.job.prompts.columns)
        if self.job.loader:
            rows = [row | {FOLDER: folder} for row, folder in zip(rows, batch["folder"].to_pylist(), strict=True)]
        return list(rows), batch["error"].to_pylist()

    def _build(self, row: Cells, error: str | None) -> tuple[Built, str | None]:
        try:
            return Built([]) if error else self.job.prompts.build(row), error
        except RowError as fault:
            return Built([]), f"{self.name}: {fault}"

    def _extended(self, batch: pa.RecordBatch, rows: list[tuple[Built, str | None]]) -> pa.RecordBatch:
        prompts = [prompt for prompt, _ in rows]
        self.job.metrics.media_items += sum(len(prompt.media) for prompt in prompts)
        values = {
            "input_ids": [prompt.ids for prompt in prompts],
            "num_input_tokens": [len(prompt.ids) for prompt in prompts],
            "media": [to_cell(prompt.media) for prompt in prompts],
            "num_frames": [sum(len(item.frames) for item, _ in prompt.media) or None for prompt in prompts],
            "prompt_truncated": [prompt.truncated for prompt in prompts],
            "error": [error for _, error in rows],
        }
        return with_columns(batch, self.adds, values)
