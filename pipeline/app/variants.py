"""Which numbered folder each job of a sweep writes to. An updated sweep finds its variants wherever they have moved."""

from collections.abc import Callable, Sequence
from itertools import count

from pipeline.config.sweep import SweepJob

# Changing these arguments makes neither a new sweep nor a new variant.
PER_RUN = ("output.overwrite=", "output.retry_failed=", "output.update=", "output.export=", "estimate=true")
# An update allows these to change, unless they are what tells the variants apart.
OF_THE_DATASET = {"dataset", "dataset.path", "dataset.limit", "dataset.key"}


class Variants:
    """The arguments of the job in each folder, by its number. A variant that leaves the sweep keeps its folder."""

    def __init__(self, by_folder: dict[int, list[str]], is_taken: Callable[[int], bool]) -> None:
        """`is_taken` says whether a folder holds a result, which may be that of a sweep that was overwritten."""
        self.by_folder, self._is_taken = by_folder, is_taken

    def find(self, jobs: Sequence[SweepJob]) -> list[int | None]:
        """Each job's folder, if it has one."""
        exact = {tuple(arguments): number for number, arguments in self.by_folder.items()}
        found = [exact.get(tuple(variant_of(job))) for job in jobs]
        for at, job in enumerate(jobs):
            if found[at] is None:
                free = OF_THE_DATASET.difference(job.swept)
                own = _without(variant_of(job), free)
                alike = [number for number, other in self.by_folder.items() if _without(other, free) == own]
                found[at] = alike[0] if len(alike) == 1 and alike[0] not in found else None
        return found

    def place(self, job: SweepJob, number: int | None) -> int:
        """Record the job's folder. With None it gets a new one."""
        if number is None:
            number = next(new for new in count(max(self.by_folder, default=-1) + 1) if not self._is_taken(new))
        self.by_folder[number] = variant_of(job)
        return number


def variant_of(job: SweepJob) -> list[str]:
    texts = (str(argument).lstrip("+") for argument in job.arguments)
    return sorted(text for text in texts if not text.startswith((*PER_RUN, "output.path=")))


def _without(arguments: list[str], keys: set[str]) -> list[str]:
    return [text for text in arguments if text.partition("=")[0] not in keys]
