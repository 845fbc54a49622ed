"""The node that takes the place of `prefill` after another job has published the prompts."""

import logging
from typing import Any

from pipeline.cache.tiers.store_folder import StoreFolder
from pipeline.engine.cache_setup import unstored_tokens
from pipeline.errors import Refusal
from pipeline.plan.job import Job
from stages.prefill import Prefill


class Restore(Prefill):
    """Checks that `cache.storage` is there. A prompt that it lacks is still computed, with a warning."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        storage = job.options.cache.storage
        if not storage or not StoreFolder(storage).exists():
            raise Refusal(
                f"The node {name!r} needs a cache.storage that dag=prefill has written to. "
                "If that job is complete and its store is gone, run it with output.overwrite=true."
            )

    def summary(self) -> dict[str, Any]:
        counts, models = self.job.metrics.counts, self.job.models.values()
        expected = counts["rows"] * max(unstored_tokens(model.checkpoint.architecture) for model in models)
        if (missed := counts["input_tokens"] - counts["cached_tokens"] - expected) > 0:
            logging.getLogger("prefold").warning(
                f"Warning: cache.storage lacked {missed:,} prompt tokens, which were computed. "
                "dag=prefill must have the same model, prompt, hardware and number types."
            )
        return {}
