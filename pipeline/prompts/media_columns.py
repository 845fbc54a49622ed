"""Which of a dataset's columns are media, and what their cells name."""

import mimetypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pipeline.core.options import Options
from pipeline.errors import Refusal, RowError, suggestion
from pipeline.media.source import COLUMN_KINDS, Source, source_of_part, sources_in
from pipeline.models.families import PRESET_FOR
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.messages import read_messages

FOLDER = "\0folder"  # among a row's cells: where its relative paths start, if not at the dataset's folder


class MediaColumns:
    def __init__(
        self, options: Options, columns: Sequence[str], folder: str, of_files: bool, is_listing: bool = False
    ) -> None:
        """In a dataset `of_files`, each row is the file at its `path`, which a template calls image, audio or video."""
        self._folder = folder
        self._of_files = of_files and options.media.enabled
        named = options.dataset.media or ()
        for name in named:
            if name not in columns:
                raise Refusal(f"dataset.media names {name!r}, which is not a column.{suggestion(name, columns)}")
        if named and (of_files or not options.media.enabled):
            raise Refusal("dataset.media has no effect on a folder of files, or with media.enabled=false.")
        named = (*named, *["file_name"] * is_listing)
        is_media = {name: name in named or name.lower() in COLUMN_KINDS for name in columns}
        self.names = [name for name in columns if is_media[name] and options.media.enabled]
        self.aliases = ["image", "audio", "video"] if self._of_files else []
        self.needs = [name for name in ("path", "page") if name in columns] if self._of_files else self.names

    def folder_of(self, cells: Mapping[str, Any]) -> str:
        return str(cells.get(FOLDER, self._folder))

    def check(self, checkpoint: Checkpoint, paths: Iterable[str]) -> None:
        """Refuse media that the model cannot take, and name a model that can."""
        takes = set(checkpoint.family.senses.kinds if checkpoint.family else ())
        takes |= {"video"} if takes == {"audio"} else set()  # for its sound
        if self._of_files:
            found = {(mimetypes.guess_type(path)[0] or "").partition("/")[0] for path in paths}
            kinds = {kind if kind in PRESET_FOR else "image" for kind in found}
            subjects = {} if kinds & takes else {f"The dataset is {max(kinds)} files": max(kinds)}
        else:
            named = {name: COLUMN_KINDS.get(name.lower(), min(takes, default="image")) for name in self.names}
            subjects = {f"The column {name!r} is {kind}": kind for name, kind in named.items() if kind not in takes}
        for subject, kind in subjects.items():
            raise Refusal(
                f"{subject}, which {checkpoint.name} does not take. Use a model that does, such as "
                f"model={PRESET_FOR[kind]}, or read the cells as plain text with media.enabled=false."
            )

    def every_source(self, cells: Mapping[str, Any], conversation: Callable[[], object]) -> list[Source]:
        """Those of the columns and of the row's conversation, as far as the row can be read."""
        found: list[Source] = []

        def note(part: dict[str, Any]) -> str:
            with suppress(RowError):
                found.append(source_of_part(part, self.folder_of(cells)))
            return ""

        with suppress(RowError):
            found += [source for sources in self.sources(cells).values() for source in sources]
            read_messages(conversation(), note, "")
        return found

    def sources(self, cells: Mapping[str, Any]) -> dict[str, list[Source]]:
        if self._of_files:
            return {"image": sources_in({"path": f"./{cells['path']}", "page": cells.get("page")}, None, self._folder)}
        found = {}
        for name in self.names:
            try:
                found[name] = sources_in(cells.get(name), COLUMN_KINDS.get(name.lower()), self.folder_of(cells))
            except RowError as error:
                raise RowError(f"{name!r}: {error}") from None
        return found
