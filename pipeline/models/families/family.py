from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from torch import Tensor, nn

from pipeline.core.options import MediaOptions
from pipeline.core.step import MediaPlaceholder, MRopePosition
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader, Senses
from pipeline.media.source import Kind

Inputs = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Files:
    """What a checkpoint says of itself."""

    folder: Path
    config: Any
    tokenizer: Any
    processor: dict[str, Any]
    generation: dict[str, Any]


@dataclass(frozen=True)
class Speech:
    """The rules of a model that transcribes, and takes no prompt from the user."""

    prompt: tuple[int, ...]  # after each stretch of sound. Its second token is the language
    language: str | None  # None when it is to be detected
    languages: Mapping[int, str]
    never: tuple[int, ...]  # tokens that it must not choose
    never_first: tuple[int, ...]


class Family(ABC):
    """How a model lays media out in a prompt, and turns it into rows of embeddings."""

    # The starts of weights' names on disk, and what they become: `model.`, `lm_head.`, or one of `modules`.
    renames: ClassVar[Mapping[str, str]]
    options: ClassVar[Sequence[str]] = ()  # those of `media` that only some families have
    preamble = ""  # goes before the chat
    chat_template: str | None = None  # for a checkpoint whose processor has none
    speech: Speech | None = None
    bidirectional = False  # the tokens of a run of placeholders all see each other

    senses: Senses
    placeholders: Mapping[Kind, int]  # a chat template spells one for each item

    def __init__(self, files: Files, options: MediaOptions) -> None:
        self.config = files.config
        self.tokenizer = files.tokenizer

    def placeholder(self, kind: Kind) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.placeholders[kind]))

    def part(self, kind: Kind) -> dict[str, str]:
        """An item as a chat template wants it."""
        return {"type": kind}

    def without_chat(self, kind: Kind) -> str:
        """What that template would have written."""
        return self.placeholder(kind)

    @abstractmethod
    def count(self, item: Item) -> int:
        """Its rows of embeddings."""

    def lay_out(self, item: Item) -> str:
        """The text that takes the place of its one placeholder, with `count` of them."""
        return self.placeholder(item.kind) * self.count(item)

    def mrope_positions(self, length: int, media: Sequence[MediaPlaceholder]) -> list[MRopePosition] | None:
        """The rotary position of each token of a prompt, where that is not its index."""
        return None

    @abstractmethod
    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        """The arguments of each call to `encode`. It runs in several threads."""

    @abstractmethod
    def modules(self) -> dict[str, nn.Module]: ...

    @abstractmethod
    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        """[rows, the decoder's width]"""
