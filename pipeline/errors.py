"""The errors that users should expect, with their exit codes. Each message names the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches

from pipeline.quoting import escaped


class PipelineError(Exception):
    """The base class of the errors that end a job."""

    exit_code = 1

    def __str__(self) -> str:
        """The message with control characters escaped, since it may quote the name of a column or a file."""
        return escaped(super().__str__())


class Refusal(PipelineError):
    """The job cannot start as given. No row has run."""

    exit_code = 2


class EditedJob(Refusal):
    """An update finds the rows of a job with another prompt, model or setting. A sweep then gives it a new folder."""

    exit_code_in_sweep = 4


class NotBuiltIn(Refusal):
    """The built-in decoder cannot run this model, though transformers' own modules may."""


class BrokenRun(PipelineError):
    """The job stopped part of the way. Finished rows are kept."""

    has_overwritten = False  # if so, the command printed for resuming must not overwrite again


class WorkersLost(BrokenRun):
    """Ray has given up on a piece of work. New workers may still do it."""


class Interrupted(BaseException):
    """A signal asked the job to stop."""

    has_overwritten = False
    writes_nothing = False  # it stopped a dry run or an estimate, so there is nothing to resume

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


def first_line_and_cause(error: BaseException) -> str:
    """transformers rejects a config with a heading that ends in a colon. The reason is in the error's cause."""
    line = first_line(error)
    return f"{line} {first_line(error.__cause__)}" if line.endswith(":") and error.__cause__ else line
