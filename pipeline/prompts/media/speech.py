"""Builds the prompts of a speech-to-text model, which takes audio and no text."""

from pipeline.core.options import PromptOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.errors import Refusal, RowError
from pipeline.media.loader import MediaLoader
from pipeline.models.families.media import MediaFamily
from pipeline.prompts.builder import Prompts
from pipeline.prompts.media.columns import MediaColumns
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt


class SpeechPrompts(Prompts):
    def __init__(self, options: PromptOptions, family: MediaFamily, columns: MediaColumns, loader: MediaLoader) -> None:
        if options != PromptOptions():
            raise Refusal("This model only transcribes, and takes no prompt options. See media.language.")
        if not columns.needs:
            raise Refusal("This model needs audio: a column named audio or video, dataset.media, or a folder of files.")
        self.columns = columns.needs
        self._family, self._columns, self._loader = family, columns, loader

    def build(self, cells: Cells) -> TokenizedPrompt:
        """One prompt for each chunk of the row's audio, concatenated. Each becomes a request of its own.

        Speech models invent words for silence, so silent chunks are left out. A wholly silent row keeps its first.
        """
        family, sources = self._family, [source for cell in self._columns.sources(cells).values() for source in cell]
        assert family.transcription
        if not sources:
            raise RowError("it has no sound")
        if family.transcription.timestamps and len(sources) > 1:
            raise RowError(f"it has {len(sources)} recordings, and media.timestamps times one; give each its own row")
        chunks = [item for items in self._loader.measure(sources) for item in items]
        ids: list[int] = []
        media = []
        for item in [item for item in chunks if not item.is_silent] or chunks[:1]:
            media.append(MediaPlaceholder(item, ((len(ids), family.count(item)),)))
            ids += [family.placeholders["audio"]] * family.count(item) + list(family.transcription.prompt)
        return TokenizedPrompt(ids, tuple(media))
