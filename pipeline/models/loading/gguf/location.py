"""Finds the GGUF file that a model's name means: `FILE.gguf`, `FOLDER:TAG` or `OWNER/REPO:TAG`."""

import glob
import os
import re
from pathlib import Path
from typing import Protocol

from huggingface_hub import try_to_load_from_cache

from pipeline.errors import Refusal
from pipeline.models.loading import hub
from pipeline.models.loading.file_versions import FileVersions
from pipeline.models.loading.gguf import names
from pipeline.models.loading.gguf.files import GgufFiles

# As a browser shows a file, or as other programs name a tag.
HUB_ADDRESS = re.compile(r"(?:https?://)?(?:hf|huggingface)\.co/([^/]+/[^/:]+)(?::|/(?:blob|resolve)/[^/]+/)(.+)")


class Location(Protocol):
    def read_headers(self) -> GgufFiles: ...

    def fetch(self) -> list[Path]:
        """The parts on this machine, which still have the headers that were read."""


class OnDisk:
    def __init__(self, files: list[Path]) -> None:
        if missing := [file for file in files if not file.is_file()]:
            raise Refusal(f"{missing[0]} is missing. The parts of a split GGUF file must all be in one folder.")
        self._files, self._versions = files, FileVersions(files)

    def read_headers(self) -> GgufFiles:
        return GgufFiles(self._files)

    def fetch(self) -> list[Path]:
        self._versions.check(self._files)
        return self._files


class OnHub:
    """Its headers are read on their own, so that a dry run or a refusal downloads no weights."""

    def __init__(self, parts: list[hub.RemoteFile]) -> None:
        self._parts = parts

    def read_headers(self) -> GgufFiles:
        try:
            return GgufFiles(self._parts)
        except hub.NoRanges:
            return GgufFiles(self.fetch())

    def fetch(self) -> list[Path]:
        first, patterns = self._parts[0], [glob.escape(part.path) for part in self._parts]
        folder = hub.download(first.repository, patterns, first.commit, first.option)
        return [folder / part.path for part in self._parts]


def locate(name: str, revision: str | None, option: str) -> Location:
    path = os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    place, colon, tag = path.rpartition(":")
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name that is too long)
        files = [Path(part) for part in names.parts_of(path)]
    elif os.path.isdir(place):  # noqa: PTH112
        files = [Path(place, part) for part in names.tagged(place, tag, names.files_in(Path(place)), option)]
    elif address := HUB_ADDRESS.fullmatch(name):
        raise Refusal(f"{option}={name} is an address. Give {option}={address[1]}:{address[2]}.")
    elif colon and "://" not in name:
        return _on_hub(place, tag, revision, option)
    else:
        raise Refusal(f"{option}={name}: there is no such file. For one on the hub, give {option}=OWNER/REPO:TAG.")
    if revision:
        raise Refusal(f"model.revision applies to hub models, and {name} is a file.")
    return OnDisk([file.absolute() for file in files])


def _on_hub(repository: str, tag: str, revision: str | None, option: str) -> Location:
    commit, sizes, is_whole = hub.list_files(repository, revision, option)
    try:
        parts = names.tagged(repository, tag, sizes, option)
        if missing := [part for part in parts if part not in sizes]:
            raise Refusal(f"{repository} lacks {missing[0]}.")
    except Refusal as refusal:
        caveat = "" if is_whole else "The hub did not answer, so only the files that have been downloaded are known. "
        raise Refusal(f"{caveat}{refusal}") from None
    cached = [try_to_load_from_cache(repository, part, revision=commit) for part in parts]
    if len(files := [Path(file) for file in cached if isinstance(file, str)]) == len(parts):
        return OnDisk(files)
    return OnHub([hub.RemoteFile(repository, commit, part, sizes[part], option) for part in parts])
