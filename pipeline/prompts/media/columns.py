"""Finds a dataset's media columns, and the images, audio and video that their cells refer to."""

import mimetypes
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pipeline.core.options import Options
from pipeline.errors import Refusal, RowError, suggestion
from pipeline.media.source import COLUMN_KINDS, Source, source_of_part, sources_in
from pipeline.models.families import PRESET_FOR
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.messages import parse_messages, with_text
from pipeline.prompts.tokenized_prompt import Cells

FOLDER = "\0folder"  # the key, among a row's cells, of where its relative paths start if not at the dataset's folder


class MediaColumns:
    """The media columns of a dataset. `needs` lists the columns that must be read to find a row's media.

    In a dataset `of_files`, each row is the file at its `path`, which a template calls image, audio or video.
    If the dataset `is_listing`, as Hugging Face's metadata files are, its column `file_name` is media.
    """

    def __init__(
        self, options: Options, columns: Sequence[str], folder: str, of_files: bool, is_listing: bool = False
    ) -> None:
        self._folder = folder
        self._of_files = of_files and options.media.enabled
        named = options.dataset.media or ()
        for name in named:
            if name not in columns:
                raise Refusal(f"dataset.media names {name!r}, which is not a column.{suggestion(name, columns)}")
        if named and (of_files or not options.media.enabled):
            raise Refusal("dataset.media has no effect on a folder of files, or with media.enabled=false.")
        if is_listing:
            named = (*named, "file_name")
        found = [name for name in columns if name in named or name.lower() in COLUMN_KINDS]
        self.names = found if options.media.enabled else []
        self.aliases = ["image", "audio", "video"] if self._of_files else []
        self.needs = [name for name in ("path", "page") if name in columns] if self._of_files else self.names

    def folder_of(self, cells: Cells) -> str:
        return str(cells.get(FOLDER, self._folder))

    def check(self, checkpoint: Checkpoint, paths: Iterable[str]) -> None:
        """Refuse media that the model cannot take, and name a model that can."""
        takes = set(checkpoint.media.accepted_media.kinds if checkpoint.media else ())
        if takes == {"audio"}:
            takes.add("video")  # for its audio track
        if self._of_files:
            found = {(mimetypes.guess_type(path)[0] or "").partition("/")[0] for path in paths}
            kinds = {kind if kind in PRESET_FOR else "image" for kind in found}
            subjects = {} if kinds & takes else {f"The dataset is {max(kinds)} files": max(kinds)}
        else:
            named = {name: COLUMN_KINDS.get(name.lower(), min(takes, default="image")) for name in self.names}
            subjects = {f"The column {name!r} is {kind}": kind for name, kind in named.items() if kind not in takes}
        if subjects:
            subject, kind = next(iter(subjects.items()))
            cause = f"{subject}, which {checkpoint.name} does not take. Use a model that does"
            if checkpoint.media_fault:
                cause = f"{subject}, and the media of {checkpoint.name} cannot be run: {checkpoint.media_fault}. "
                cause += "Use another model"
            elif checkpoint.is_multimodal and not checkpoint.has_released_media:
                cause = f"{subject}, and Prefold gives {checkpoint.name} only {' and '.join(sorted(takes))}. "
                cause += "Use another model"
            raise Refusal(
                f"{cause}, such as model={PRESET_FOR[kind]}, or read the cells as plain text with media.enabled=false."
            )

    def all_sources(self, cells: Cells, conversation: Callable[[], object]) -> list[Source]:
        """The sources in the row's media columns and in its conversation, as far as the row can be read."""
        found: list[Source] = []

        def collect(part: dict[str, Any]) -> str:
            with suppress(RowError):
                found.append(source_of_part(part, self.folder_of(cells)))
            return ""

        with suppress(RowError):
            found += [source for sources in self.sources(cells).values() for source in sources]
            with_text(parse_messages(conversation()), collect, "")
        return found

    def sources(self, cells: Cells) -> dict[str, list[Source]]:
        if self._of_files:
            return {"image": sources_in({"path": f"./{cells['path']}", "page": cells.get("page")}, None, self._folder)}
        found = {}
        for name in self.names:
            try:
                found[name] = sources_in(cells.get(name), COLUMN_KINDS.get(name.lower()), self.folder_of(cells))
            except RowError as error:
                raise RowError(f"{name!r}: {error}") from None
        return found
