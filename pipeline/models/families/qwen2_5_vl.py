"""Qwen2.5-VL. A picture or clip is a grid of patches near its own size, with multimodal RoPE positions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, product
from math import prod
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from pipeline.backends.specs import Rope
from pipeline.core.step import MediaPlaceholder, MRopePosition
from pipeline.errors import RowError
from pipeline.media.item import Item
from pipeline.media.loader import AcceptedMedia
from pipeline.media.source import Kind
from pipeline.models.families.mrope import Span, prompt_positions
from pipeline.models.families.pictures import Call, PictureFamily, PixelOps
from pipeline.models.families.qwen import Qwen2

MAX_FRAME_TOKENS = 768


class Qwen25VLText(Qwen2):
    @cached_property
    def rope(self) -> Rope:
        sections = self.config.rope_parameters.get("mrope_section", [16, 24, 24])
        return replace(super().rope, axes=tuple(index % 3 for index, size in enumerate(sections) for _ in range(size)))


class Qwen25VL(PictureFamily):
    renames: ClassVar = {"model.language_model.": "model.", "model.visual.": "visual.", "vision_tower.": "visual."}
    extra_options = ("max_image_tokens",)
    accepted_media = AcceptedMedia(("image", "video"))

    def __post_init__(self) -> None:
        self.placeholders = {"image": self.config.image_token_id, "video": self.config.video_token_id}
        self._processor = Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        self.follow(self._processor)
        self._most_tokens = self.options.max_image_tokens
        self._vision = self.config.vision_config
        self._cell: int = self._vision.patch_size * self._vision.spatial_merge_size  # the side of one token, in pixels

    def without_chat(self, kind: Kind) -> str:
        return f"<|vision_start|>{self.placeholder(kind)}<|vision_end|>"

    def count(self, item: Item) -> int:
        return prod(self._grid(item))

    def mrope_positions(self, length: int, media: Sequence[MediaPlaceholder]) -> list[MRopePosition]:
        return prompt_positions(length, (span for placeholder in media for span in self._spans(placeholder)))

    def preprocess(self, item: Item, pictures: Iterable[Tensor], ops: PixelOps) -> Iterator[Call]:
        """A patch spans a few frames, and the last frame or a picture is repeated to fill it. Each group is a call."""
        _, height, width = self._grid(item)
        depth, merge, patch = self._vision.temporal_patch_size, self._vision.spatial_merge_size, self._vision.patch_size
        grid = torch.tensor([[1, height * merge, width * merge]])

        def patches_of(picture: Tensor) -> Tensor:
            """The patches of a frame, ordered so that those which merge into one token are adjacent."""
            floats = ops.normalised(ops.resized(picture, height * self._cell, width * self._cell))
            return torch.einsum("chiywjx->hwijcyx", floats.view(3, height, merge, patch, width, merge, patch))

        frames = map(patches_of, pictures)
        while group := list(islice(frames, depth)):
            group += group[-1:] * (depth - len(group))
            yield {"patches": torch.stack(group, -3).flatten(4).flatten(0, 3), "grid": grid}

    def modules(self) -> dict[str, nn.Module]:
        return {"visual": Qwen2_5_VisionTransformerPretrainedModel(self._vision)}

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        rows: Tensor = modules["visual"](inputs["patches"], inputs["grid"]).pooler_output
        return rows

    def _spans(self, media: MediaPlaceholder) -> Iterator[Span]:
        item, ((first, _),) = media
        groups, height, width = self._grid(item)
        seconds = item.seconds * self._vision.temporal_patch_size / max(len(item.frames), 1)
        times = [int(group * self._vision.tokens_per_second * seconds) for group in range(groups)]
        yield first, list(product(times, range(height), range(width)))

    def _grid(self, item: Item) -> tuple[int, int, int]:
        """The item's size in tokens: groups of frames, height and width."""
        height, width = self._size(item)
        groups = -(-max(len(item.frames), 1) // self._vision.temporal_patch_size)
        return groups, height // self._cell, width // self._cell

    def _size(self, item: Item) -> tuple[int, int]:
        """The height and width to which a picture or a frame is resized."""
        least, most = self._processor.size["shortest_edge"], self._processor.size["longest_edge"]  # both are areas
        if self._most_tokens:
            most = self._most_tokens * self._cell**2
            least = min(least, most)
        if item.kind == "video":
            most = min(most, MAX_FRAME_TOKENS * self._cell**2)
        try:
            height, width = smart_resize(item.height, item.width, self._cell, least, most)
        except ValueError as error:
            raise RowError(f"{item.source.name}: {error}") from None
        return height, width
