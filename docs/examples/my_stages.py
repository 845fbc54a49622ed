"""The two stages of dag/counted.yaml: a function and a class."""

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Stage
from pipeline.tables.columns import with_columns


def count_words(generated_text: str) -> int:
    return len(generated_text.split())


class Characters(Stage):
    needs = ("generated_text",)
    adds = (pa.field("characters", pa.int32()),)

    def run(self, batches):
        for batch in batches:
            yield with_columns(batch, self.adds, {"characters": pc.utf8_length(batch["generated_text"])})
