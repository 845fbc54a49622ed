import logging
from typing import Any

import pyarrow as pa

from pipeline.cache.tiers.store_folder import StoreFolder
from pipeline.errors import Refusal
from stages.prefill import Prefill


class Restore(Prefill):
    """Takes the place of `prefill` after another job has published. A prompt that is not there is still computed."""

    def plan(self, schema: pa.Schema) -> pa.Schema:
        storage = self.job.options.cache.storage
        if not storage or not StoreFolder(storage).exists():
            raise Refusal(
                f"The node {self.name!r} needs a cache.storage that dag=prefill has written to. "
                "If that job is complete and its store is gone, run it with output.overwrite=true."
            )
        return super().plan(schema)

    def summary(self) -> dict[str, Any]:
        metrics = self.job.metrics
        if (missed := metrics.input_tokens - metrics.cached_tokens - metrics.rows) > 0:
            logging.getLogger("prefold").warning(
                f"Warning: cache.storage lacked {missed:,} prompt tokens, which were computed. "
                "dag=prefill must have the same model, prompt, hardware and number types."
            )
        return {}
