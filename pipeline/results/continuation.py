"""Decides whether a job may resume or update the job in its result folder, and words the refusal if not."""

from typing import Any

from pipeline.core.options import OutputOptions
from pipeline.errors import EditedJob, Refusal
from pipeline.results.folder import NUMBERED, ResultFolder
from pipeline.results.identity import UPDATABLE, Identity

ADVICE = "Choose another output.path, or replace it with output.overwrite=true."
UPDATE_ADVICE = "To keep the answers of the rows that have not changed, add output.update=true."


def continued_job(folder: ResultFolder, identity: Identity, options: OutputOptions) -> dict[str, Any] | None:
    """The stored job.json if this job resumes or updates it, or None if it starts afresh."""
    stored = folder.read_json("job.json")
    if stored is None or options.overwrite:
        return None
    if "identity" not in stored:
        raise Refusal(f"{folder.url}/job.json was not written by Prefold. Choose another output.path.")
    before = Identity(stored["identity"])
    changed, more_tokens = identity.differences(before), identity.only_allows_more_tokens(before)
    if not changed or (more_tokens and options.retry_failed):
        return stored
    if not any(map(folder.numbered, NUMBERED)) or stored.get("gave_up") == "with no answers":
        return None
    if options.update and UPDATABLE.issuperset(changed):
        return stored
    raise _another_job(folder, changed, options.update, more_tokens)


def _another_job(folder: ResultFolder, changed: list[str], is_update: bool, more_tokens: bool) -> Refusal:
    advice = [ADVICE]
    if more_tokens:
        advice.append("To allow more tokens for its failed rows only, add output.retry_failed=true.")
    if is_update:
        changed = [key for key in changed if key not in UPDATABLE]
        advice.append("output.update=true allows only the dataset to change.")
    elif UPDATABLE.intersection(changed):
        advice.append(UPDATE_ADVICE)
    if "dataset.key" in changed:
        advice.append("A sampled job keeps the dataset.key of its first run, since its random numbers follow that.")
    cause = f"{folder.url} holds another job. This one differs in: {', '.join(changed)}."
    return (EditedJob if is_update else Refusal)("\n".join([cause, *advice]))
