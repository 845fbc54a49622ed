"""The media side of a family: how it lays pictures, clips and audio out in a prompt, and encodes them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from pipeline.backends.specs import EncoderLayers
from pipeline.core.options import MediaOptions
from pipeline.core.step import MediaPlaceholder, MRopePosition
from pipeline.media.item import Item
from pipeline.media.loader import AcceptedMedia, MediaLoader
from pipeline.media.source import Kind
from pipeline.models.architecture import Architecture
from pipeline.models.loading.weights import Weights
from pipeline.models.paged import PagedModel

Inputs = dict[str, NDArray[Any]]  # the arguments of one call to the encoder


@dataclass(frozen=True)
class Timestamps:
    """The tokens with which a speech model tells the time. They end its vocabulary."""

    zero: int  # the token for the start of the audio
    step: int  # how many samples later each further token is
    rate: int  # samples in a second
    latest_first: int  # the most steps after which a transcript may begin
    text_end: int  # the tokens below this one are text
    no_speech: int | None  # what the model writes in place of a language, for a sound that is not speech


@dataclass(frozen=True)
class Transcription:
    """How to prompt a model that only transcribes audio, and takes no prompt from the user."""

    prompt: tuple[int, ...]  # the tokens that follow each stretch of audio
    language: str | None  # None when it must be detected
    languages: Mapping[int, str]  # each language's code, by its token
    suppressed: tuple[int, ...]  # tokens that must never be sampled
    suppressed_first: tuple[int, ...]  # and those that must not start a transcript
    timestamps: Timestamps | None = None  # if they are wanted

    @property
    def detection_prompt(self) -> tuple[int, ...]:
        """The prompt after which the model's next token names the language."""
        return self.prompt[:1]

    def prompt_in(self, language_token: int) -> tuple[int, ...]:
        return self.prompt[0], language_token, *self.prompt[2:]


@dataclass(eq=False)
class MediaFamily(ABC):
    """Turns a media item into placeholder tokens, and into the embeddings that replace them."""

    folder: Path
    config: Any
    tokenizer: Any
    processor_config: dict[str, Any]
    generation_config: dict[str, Any]
    options: MediaOptions

    # A family sets these in its class, or in `__post_init__` if they depend on the checkpoint.
    accepted_media = AcceptedMedia(("image",))
    placeholders: Mapping[Kind, int] = field(init=False)  # the token that a chat template writes once for each item
    # Prefixes of weight names on disk, and what they become: `model.`, `lm_head.`, or a key of `modules`.
    renames: ClassVar[Mapping[str, str]]
    extra_options: ClassVar[Sequence[str]] = ()  # the `media` options that it takes and other families may not
    preamble = ""  # text that goes before the chat
    chat_template: str | None = field(init=False, default=None)  # for a checkpoint whose processor has none
    transcription: Transcription | None = field(init=False, default=None)
    bidirectional = False  # the tokens of a run of placeholders all attend to each other
    adds_bos = True  # a chat gets the tokenizer's special tokens, unless its template has written BOS
    one_item = False  # a prompt may hold no more than one
    # If the shared decoder cannot run it. It takes that one's arguments, and then the config.
    own_decoder: ClassVar[Callable[..., PagedModel] | None] = None

    @abstractmethod
    def __post_init__(self) -> None:
        """Load the processor."""

    def settings_of(self, part: str, file: str) -> dict[str, Any]:
        """The settings of one part of the processor. They are in the processor's own, or in a file, or nowhere."""
        path = self.folder / file
        return dict(self.processor_config.get(part) or (json.loads(path.read_bytes()) if path.is_file() else {}))

    def placeholder(self, kind: Kind) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.placeholders[kind]))

    def part(self, kind: Kind) -> dict[str, str]:
        """The content part that stands for an item in a message given to the chat template."""
        return {"type": kind}

    def without_chat(self, kind: Kind) -> str:
        """The text that stands for an item in a prompt with no chat template."""
        return self.placeholder(kind)

    @abstractmethod
    def count(self, item: Item) -> int:
        """How many embeddings the encoder gives for the item."""

    def lay_out(self, item: Item) -> str:
        """The text that replaces the item's one placeholder. It holds `count` placeholders."""
        return self.placeholder(item.kind) * self.count(item)

    def mrope_positions(self, length: int, media: Sequence[MediaPlaceholder]) -> list[MRopePosition] | None:
        """The multimodal RoPE position of each token of a prompt, or None if a token's position is its index."""
        return None

    @abstractmethod
    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        """Decode and preprocess an item, for one or more calls to `encode`. Several threads call this at once."""

    @abstractmethod
    def modules(self) -> dict[str, nn.Module]:
        """The encoder's modules from transformers, without their weights."""

    def load(self, weights: Weights, architecture: Architecture) -> nn.ModuleDict:
        """The encoder's modules with their weights, for a decoder of this `architecture`."""
        with no_init_weights():
            modules = nn.ModuleDict(self.modules())
        shapes = {name: tensor.shape for name, tensor in modules.state_dict().items()}
        modules.load_state_dict({name: weights.get(name, *shape) for name, shape in shapes.items()}, assign=True)
        return modules

    def pre_norm_layers(self, modules: nn.ModuleDict) -> EncoderLayers:
        """The encoder's layers of that form, which a backend may run whole. Nothing else may read their outputs."""
        return {}

    def check(self, encode: Callable[[list[Inputs]], object]) -> None:  # noqa: B027
        """Try the loaded encoder, if anything is in doubt. Raises `Refusal`."""

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        """Embeddings of shape [count, hidden size]. By default, a vision tower followed by a projector."""
        embeddings: Tensor = modules["projector"](modules["vision"](inputs["pixels"]).last_hidden_state)[0]
        return embeddings
