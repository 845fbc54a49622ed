"""Pictures for any other image-text model, through its own processor and its own encoder.

It serves a model whose pictures do nothing but replace the embeddings of their placeholders. That the processor agrees
is checked when the checkpoint is opened, and that the model does when its encoder is loaded and at every picture.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PROCESSOR_MAPPING, AutoImageProcessor
from transformers.models.auto.processing_auto import processor_class_from_name

from pipeline.core.lru_cache import LruCache
from pipeline.core.step import MediaPlaceholder, MRopePosition
from pipeline.errors import NotBuiltIn, Refusal, RowError, first_line
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader
from pipeline.media.source import Kind
from pipeline.models.architecture import Architecture
from pipeline.models.families.hollow import decoder_inputs, hollow_model, passes_embeddings_on
from pipeline.models.families.media import Inputs, MediaFamily
from pipeline.models.families.mrope import Span, prompt_positions
from pipeline.models.families.tokenizer import load_tokenizer
from pipeline.models.loading.weights import Weights

TRIAL_SIZE, OTHER_SIZE = (224, 224), (300, 120)  # the first is encoded, and a square is cut into the fewest tiles
LAYOUT_BYTES, BYTES_PER_TOKEN = 32 * 2**20, 128


class _Layout(NamedTuple):
    """What the processor makes of any picture of one size."""

    text: str
    placeholders: int  # how many it has
    offsets: list[MRopePosition] | None  # of the tokens from its first placeholder to its last


class AnyImageText(MediaFamily):
    renames: ClassVar = {}

    def __post_init__(self) -> None:
        self._processor = self._load_processor()
        self.chat_template = self._processor.chat_template
        self._token = getattr(self.config, "image_token_id", None)
        spelling = getattr(self._processor, "image_placeholder_token", getattr(self._processor, "image_token", None))
        if self._token is None or spelling is None:
            raise NotBuiltIn("no token of its prompt marks where a picture goes")
        self.placeholders, self._spelling = {"image": self._token}, str(spelling)
        self._edge = self.tokenizer.eos_token or self.tokenizer.bos_token  # a token that no text merges with
        self._layouts: LruCache[_Layout] = LruCache(LAYOUT_BYTES, lambda layout: BYTES_PER_TOKEN * layout.placeholders)
        self._scale = 1.0
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        if (axes := len(rope.get("mrope_section") or ())) > 3:
            raise NotBuiltIn(f"its tokens have positions on {axes} axes, and ours have three")
        with _blaming_model():
            self._hollow = hollow_model(self.config)
        self._try_processor()
        with _blaming_model():
            if not passes_embeddings_on(self._hollow):
                raise NotBuiltIn("it changes its embeddings on their way to the decoder")

    def placeholder(self, kind: Kind) -> str:
        return self._spelling

    def count(self, item: Item) -> int:
        return self._layout_of(item).placeholders

    def lay_out(self, item: Item) -> str:
        return self._layout_of(item).text

    def mrope_positions(self, length: int, media: Sequence[MediaPlaceholder]) -> list[MRopePosition] | None:
        spans = [(runs[0][0], offsets) for item, runs in media if (offsets := self._layout_of(item).offsets)]
        return prompt_positions(length, spans) if spans else None

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        pictures = list(loader.pictures(item))
        with _failing_row(f"{item.source.name}: the model's processor fails on it"):
            return [self._alone(*pictures)]

    def modules(self) -> dict[str, nn.Module]:
        return {"whole": self._hollow}

    def load(self, weights: Weights, architecture: Architecture) -> nn.ModuleDict:
        with self._refusing():
            model = hollow_model(self.config, weights)
        # Our decoder scales only its own table's rows. If the model's table does not, its decoder scales pictures too.
        if architecture.embedding_scale and not model.get_input_embeddings().is_scaled:
            self._scale = architecture.embedding_scale
        return nn.ModuleDict({"whole": model})

    def check(self, encode: Callable[[list[Inputs]], object]) -> None:
        with self._refusing():
            encode([self._alone(Image.linear_gradient("L").convert("RGB").resize(TRIAL_SIZE))])

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        with _failing_row("the model's encoder fails"):
            embeddings, positions = decoder_inputs(modules["whole"], inputs)
        is_placeholder = inputs["input_ids"][0] == self._token
        if embeddings[is_placeholder].isnan().any():
            raise RowError("a picture's embeddings are not numbers, or are made from those of tokens")
        if not embeddings[~is_placeholder].isnan().all():
            raise RowError("a picture changes the embeddings of other tokens than its placeholders")
        plain = [(at, at, at) for at in range(len(embeddings))]
        if (plain if positions is None else _tuples(positions)) != (self._positions(inputs) or plain):
            raise RowError("the model gives a picture's tokens other positions than it says")
        return embeddings[is_placeholder] * self._scale

    def _load_processor(self) -> Any:
        """The checkpoint's processor, with Pillow for pictures if it has that form.

        Its parts for video and audio are never called, and may need torchvision. The image processor stands for them.
        """
        if not (settings := self.settings_of("image_processor", "preprocessor_config.json")):
            raise NotBuiltIn("it has no preprocessor_config.json")
        name = (settings | self.processor_config).get("processor_class")
        whole: Any = (name and processor_class_from_name(name)) or PROCESSOR_MAPPING.get(type(self.config), None)
        if not whole:
            raise NotBuiltIn("transformers has no processor for it")
        pictures = AutoImageProcessor.from_pretrained(self.folder, backend="pil", trust_remote_code=False)
        # A processor may add tokens or turn padding on, so it gets a tokenizer of its own.
        tokenizer = load_tokenizer(self.folder, self.config)
        parts = {name: tokenizer if "tokenizer" in name else pictures for name in whole.get_attributes()}
        overrides = {
            "check_argument_for_proper_class": lambda *_: None,
            "_get_arguments_from_pretrained": lambda *_, **__: list(parts.values()),  # or 5.17 loads each part again
        }
        lenient: Any = type(whole.__name__, (whole,), overrides)
        return lenient.from_pretrained(self.folder, trust_remote_code=False, **parts)

    def _process(self, text: str, pictures: list[Image.Image]) -> Inputs:
        found = self._processor(text=[text], images=pictures, return_tensors="pt")
        return {name: np.asarray(value) for name, value in found.items()}

    def _alone(self, picture: Image.Image) -> Inputs:
        return self._process(self._edge + self._spelling + self._edge, [picture])

    def _layout_of(self, item: Item) -> _Layout:
        with _failing_row(f"{item.source.name}: the model's processor fails on it"):
            return self._layout((item.width, item.height))

    def _layout(self, size: tuple[int, int]) -> _Layout:
        return self._layouts.get(size, partial(self._learn_layout, size))

    def _learn_layout(self, size: tuple[int, int]) -> _Layout:
        inputs, tokenizer = self._alone(Image.new("RGB", size)), self.tokenizer.backend_tokenizer
        if any("cross_attention" in name for name in inputs):
            raise NotBuiltIn("its decoder reads pictures by cross-attention")
        ids, edge = inputs["input_ids"][0], tokenizer.token_to_id(self._edge)
        places, edges = np.flatnonzero(ids == self._token), np.flatnonzero(ids == edge)
        if not len(places) or not edges[0] < places[0] <= places[-1] < edges[-1]:
            raise NotBuiltIn("its processor does not put a picture's tokens where the prompt places it")
        framed = ids[edges[edges < places[0]][-1] : edges[edges > places[-1]][0] + 1].tolist()
        text = tokenizer.decode(framed, skip_special_tokens=False)
        if tokenizer.encode(text, add_special_tokens=False).ids != framed:
            raise NotBuiltIn("the tokens that its processor puts around a picture cannot be written as text")
        offsets = None
        if positions := self._positions(inputs):
            offsets = _tuples(np.array(positions[places[0] : places[-1] + 1]) - places[0])
        return _Layout(text.removeprefix(self._edge).removesuffix(self._edge), len(places), offsets)

    def _positions(self, inputs: dict[str, Any]) -> list[MRopePosition] | None:
        """The multimodal RoPE positions of a processed prompt, by the model's own function, if it has one."""
        if not (function := getattr(self._hollow.base_model, "get_rope_index", None)):
            return None
        named = inspect.signature(function).parameters
        positions, _ = function(**{name: torch.as_tensor(value) for name, value in inputs.items() if name in named})
        return _tuples(positions[:, 0].T)

    def _try_processor(self) -> None:
        """Check that a prompt made from the layouts is the processor's own, for one picture and for two."""
        if not self._agrees([TRIAL_SIZE]):
            self.adds_bos = False
            if not self._agrees([TRIAL_SIZE]):
                raise NotBuiltIn("its processor changes more of a prompt than the picture's own place")
        try:
            self.one_item = not self._agrees([OTHER_SIZE, TRIAL_SIZE])
        except Exception:  # each processor raises its own kinds
            self.one_item = True

    def _agrees(self, sizes: list[tuple[int, int]]) -> bool:
        prompt, layouts = f"{self._edge}Is" + "{}red?" * len(sizes), list(map(self._layout, sizes))
        pictures = [Image.new("RGB", size) for size in sizes]
        theirs = self._process(prompt.format(*[self._spelling] * len(sizes)), pictures)
        text = prompt.format(*(layout.text for layout in layouts))
        ids = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=self.adds_bos).ids
        if ids != theirs["input_ids"][0].tolist():
            return False
        if len(sizes) == 1:
            for name, alone in self._alone(*pictures).items():
                if theirs[name].shape[:2] != (1, len(ids)) and not np.array_equal(theirs[name], alone):
                    raise NotBuiltIn(f"its encoder reads the prompt too, as {name}")
        places, spans = np.flatnonzero(np.array(ids) == self._token).tolist(), list[Span]()
        for layout in layouts:
            spans += [(places[0], layout.offsets)] if layout.offsets else []
            del places[: layout.placeholders]
        return self._positions(theirs) == (prompt_positions(len(ids), spans) if spans else None)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with _failing_row("transformers cannot load its encoder"):
                yield
        except RowError as error:
            fix = "To run it on text alone, give media.enabled=false."
            raise Refusal(f"This {self.config.model_type} model's pictures cannot be run: {error}. {fix}") from None


@contextmanager
def _blaming_model() -> Iterator[None]:
    """For a failure that is not the processor's."""
    try:
        yield
    except NotBuiltIn:
        raise
    except Exception as error:  # each model raises its own kinds
        raise NotBuiltIn(f"it cannot be run apart from its decoder ({first_line(error)})") from None


@contextmanager
def _failing_row(what: str) -> Iterator[None]:
    try:
        yield
    except NotBuiltIn as error:
        raise RowError(str(error)) from None
    except (RowError, Refusal, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each model raises its own kinds
        raise RowError(f"{what} ({first_line(error)})") from None


def _tuples(positions: Any) -> list[MRopePosition]:
    return [(time, y, x) for time, y, x in positions.tolist()]
