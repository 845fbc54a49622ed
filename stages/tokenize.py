import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import RowError
from pipeline.tables.columns import cells, scratch, with_columns


class Tokenize(Stage):
    """Renders each row's prompt and turns it into token ids."""

    needs = ("row", "row_json", "error")
    adds = (scratch("input_ids", pa.large_list(pa.int32())), pa.field("num_input_tokens", pa.int32()))

    def run(self, batches: Batches) -> Batches:
        prompts = self.job.prompts
        for batch in batches:
            errors = batch["error"].to_pylist()
            rows = cells(batch, prompts.columns)
            sound = [index for index, error in enumerate(errors) if error is None]
            ids: list[list[int]] = [[] for _ in rows]
            for index, built in zip(sound, prompts.build([rows[index] for index in sound]), strict=True):
                if isinstance(built, RowError):
                    errors[index] = f"{self.name}: {built}"
                else:
                    ids[index] = built
            lengths = [len(prompt) for prompt in ids]
            yield with_columns(batch, self.adds, {"input_ids": ids, "num_input_tokens": lengths, "error": errors})
