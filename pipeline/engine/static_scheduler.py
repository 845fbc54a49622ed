"""Static batching, for a model that keeps its own cache: a batch starts together, and prompts are not chunked."""

from pipeline.core.step import Step
from pipeline.engine.scheduler import Scheduler


class StaticScheduler(Scheduler):
    def _may_admit(self, has_preempted: bool) -> bool:
        return not self.running

    def _chunk_end(self, start: int, length: int, step: Step) -> int:
        return length
