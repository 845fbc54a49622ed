"""Downloads a model's files from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError

from pipeline.errors import Refusal, first_line

# The hub answers 401 for a repository that does not exist too, so that private names stay secret.
WITHHELD = (401, 403, 404)


def download(name: str, patterns: list[str], revision: str | None, option: str) -> Path:
    """Fetch the files that match, and return the snapshot's folder. `option` named the model, and is for messages."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except RevisionNotFoundError:
        raise Refusal(f"{name} has no revision {revision!r} on the hub. Check model.revision.") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through
        subject = f"{option}={name} is not a preset or a folder, and the hub did not supply it"
        if (status := _status(error)) in WITHHELD:
            raise Refusal(
                f"{subject} (HTTP {status}). Check the spelling. If the model is gated or private, accept its licence "
                f"at https://huggingface.co/{name}, and set HF_TOKEN to a token that may read it."
            ) from None
        raise Refusal(f"{subject}: {first_line(error)}") from None


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. The client reports some only as the cause of a missing local file."""
    while error:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code
        error = error.__cause__
    return None
