"""The failures that users should expect. Each message names the cause and the mend."""

from collections.abc import Iterable
from difflib import get_close_matches

from pipeline.quoting import escaped


class PipelineError(Exception):
    exit_code = 1

    def __str__(self) -> str:
        """Messages name columns and files, and end up on a terminal."""
        return escaped(super().__str__())


class Refusal(PipelineError):
    """The job cannot start as given. No row has run."""

    exit_code = 2


class NotBuiltIn(Refusal):
    """Our own decoder cannot run this model. transformers' modules may."""


class BrokenRun(PipelineError):
    """The job stopped part of the way. Finished rows are kept."""

    has_overwritten = False  # so the command that resumes must not


class WorkersLost(BrokenRun):
    """Ray has given up on a task. New workers may yet do it."""


class Interrupted(BaseException):
    has_overwritten = False

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


class RowError(Exception):
    """One row cannot be answered. The others go on."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or nothing when none is near."""
    by_folded = {name.casefold().strip(): name for name in known}
    nearest = get_close_matches(wrong.casefold().strip(), by_folded, n=1, cutoff=0.75)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
