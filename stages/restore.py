import pyarrow as pa

from pipeline.cache.store_folder import StoreFolder
from pipeline.errors import Refusal
from stages.prefill import Prefill


class Restore(Prefill):
    """Takes the place of `prefill` after another job has published. A prompt that is not there is still computed."""

    def plan(self, schema: pa.Schema) -> pa.Schema:
        storage = self.job.options.cache.storage
        if not storage or not StoreFolder(storage).exists():
            raise Refusal(f"The node {self.name!r} needs a cache.storage that dag=prefill has written to.")
        return super().plan(schema)
