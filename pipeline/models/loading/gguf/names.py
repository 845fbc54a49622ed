"""The names of GGUF files: the parts of a split one, and the tags that tell a model's quantisations apart."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pipeline.errors import Refusal

MAGIC, SUFFIX = b"GGUF", ".gguf"
PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
TAG = re.compile(r"(?<![a-z\d])(?:[it]?q\d|b?fp?(?:16|32)|(?:mx|nv)fp4)\w*", re.IGNORECASE)
PROJECTOR = "mmproj"  # in the name of a file that holds only a model's encoders of media
MAX_LISTED = 40


def means_gguf(name: str) -> bool:
    """Whether a model's name is that of a GGUF file, or has a tag."""
    path = os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        return False
    if os.path.isfile(path):  # noqa: PTH113
        with suppress(OSError), Path(path).open("rb") as stream:  # some programs keep models under a hash
            return _is_gguf(path) or stream.read(len(MAGIC)) == MAGIC
    return _is_gguf(path) or (":" in path and "://" not in path)


def parts_of(name: str) -> list[str]:
    """The names of all the parts, given any of them. A file that is not split is its only part."""
    if not (part := PART.fullmatch(name)) or not (count := int(part["count"])):
        return [name]
    return [f"{part['stem']}-{number:05}-of-{count:05}{part['suffix']}" for number in range(1, count + 1)]


def files_in(folder: Path) -> list[str]:
    """The paths within a folder and its subfolders, no deeper than repositories keep their models."""
    return [file.relative_to(folder).as_posix() for pattern in ("*", "*/*") for file in folder.glob(pattern)]


def tagged(repository: str, tag: str, files: Iterable[str], option: str) -> list[str]:
    """The parts of the one model whose path has the tag as a whole word. A model's whole name is a tag too."""
    models = _models(files)
    if not models:
        raise Refusal(f"{repository} has no GGUF file of a model, so it has no {tag}. Give {option}={repository}.")
    if not (found := _matches(tag, models)):
        raise Refusal(f"{repository} has no GGUF file with the tag {tag!r}. {_choices(repository, models, option)}")
    if len(found) > 1:
        raise Refusal(
            f"{len(found)} GGUF files of {repository} have the tag {tag}. "
            f"Give {option}={repository}:NAME, with one of: {_listed(found)}."
        )
    return parts_of(models[found[0]])


def check_not_only_gguf(repository: str, files: list[str], option: str) -> None:
    if not any(file.endswith(".safetensors") for file in files) and (models := _models(files)):
        raise Refusal(f"{repository} has its weights only in GGUF files. {_choices(repository, models, option)}")


def _models(files: Iterable[str]) -> dict[str, str]:
    """A file of each model, by its path without the ending."""
    files = (file for file in sorted(files) if _is_gguf(file) and PROJECTOR not in PurePosixPath(file).name.lower())
    return {_stem(file): file for file in files}


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def _stem(name: str) -> str:
    if part := PART.fullmatch(name):
        return part["stem"]
    return name[: -len(SUFFIX)] if _is_gguf(name) else name


def _matches(tag: str, models: Iterable[str]) -> list[str]:
    # An underscore may come before a tag, but one after it continues the tag: Q4_K is not in Q4_K_M.
    word = re.compile(rf"(?<![a-z\d]){re.escape(_stem(tag))}(?!\w)", re.IGNORECASE)
    found = [model for model in models if tag and word.search(model)]
    return [model for model in found if word.fullmatch(model)] or found


def _choices(repository: str, models: Iterable[str], option: str) -> str:
    """Offers each model by its tag, or by its name if the tag would not pick it out."""
    tags = {model: (TAG.findall(model) or [model])[-1] for model in models}
    choices = [tag if _matches(tag, tags) == [model] else model for model, tag in tags.items()]
    return f"Give {option}={repository}:TAG, with one of: {_listed(choices)}."


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED]) + (f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else "")
