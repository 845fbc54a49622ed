"""The prompts of a model that only transcribes."""

from pipeline.core.options import PromptOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.errors import Refusal, RowError
from pipeline.media.loader import MediaLoader
from pipeline.models.families.family import Family
from pipeline.prompts.builder import Built, Cells
from pipeline.prompts.chat import ChatSettings
from pipeline.prompts.media_columns import MediaColumns


class SpeechPrompts:
    source = column = None

    def __init__(self, options: PromptOptions, family: Family, columns: MediaColumns, loader: MediaLoader) -> None:
        if options != PromptOptions():
            raise Refusal("This model only transcribes, and takes no prompt options. See media.language.")
        if not columns.needs:
            raise Refusal("This model needs sound: a column named audio or video, dataset.media, or a folder of files.")
        self.columns = columns.needs
        self.settings_columns: list[str] = []
        self.constants: Cells = {}
        self._family, self._columns, self._loader = family, columns, loader

    def settings(self, cells: Cells) -> ChatSettings:
        return ChatSettings()

    def build(self, cells: Cells) -> Built:
        """One prompt for each stretch of the row's sound, joined. The engine asks for them one by one.

        Whisper invents words for silence, so silent stretches are left out. A row of nothing else keeps its first.
        """
        family, sources = self._family, [source for each in self._columns.sources(cells).values() for source in each]
        assert family.speech
        if not sources:
            raise RowError("it has no sound")
        stretches = [item for items in self._loader.measure(sources) for item in items]
        ids: list[int] = []
        media = []
        for item in [item for item in stretches if not item.is_silent] or stretches[:1]:
            media.append(MediaPlaceholder(item, ((len(ids), family.count(item)),)))
            ids += [family.placeholders["audio"]] * family.count(item) + list(family.speech.prompt)
        return Built(ids, tuple(media))
