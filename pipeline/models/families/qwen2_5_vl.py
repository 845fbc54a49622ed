"""Qwen2.5-VL. An item is a grid of patches near its own size, whose rotary positions have three axes."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from pipeline.core.options import MediaOptions
from pipeline.core.step import MediaPlaceholder, MRopePosition
from pipeline.errors import RowError
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader, Senses
from pipeline.media.source import Kind
from pipeline.models.families.media import Files, Inputs, MediaFamily

MOST_ROWS_OF_A_FRAME = 768


class Qwen25VL(MediaFamily):
    renames: ClassVar = {"model.language_model.": "model.", "model.visual.": "visual."}
    options = ("max_image_tokens",)
    senses = Senses(("image", "video"))

    def __init__(self, files: Files, options: MediaOptions) -> None:
        super().__init__(files, options)
        self.placeholders = {"image": self.config.image_token_id, "video": self.config.video_token_id}
        self._processor = Qwen2VLImageProcessorPil.from_pretrained(files.folder)
        self._most_rows = options.max_image_tokens
        self._vision = self.config.vision_config
        self._cell: int = self._vision.patch_size * self._vision.spatial_merge_size  # the pixels along one row's side

    def without_chat(self, kind: Kind) -> str:
        return f"<|vision_start|>{self.placeholder(kind)}<|vision_end|>"

    def count(self, item: Item) -> int:
        return prod(self._grid(item))

    def mrope_positions(self, length: int, media: Sequence[MediaPlaceholder]) -> list[MRopePosition]:
        """Time, height and width. Text goes on from the largest position before it, alike on each axis."""
        axes: list[MRopePosition] = []
        start = 0
        for item, ((first, _),) in media:
            axes += [(at, at, at) for at in range(start, start + first - len(axes))]
            start = max(axes[-1]) + 1 if axes else 0
            steps, height, width = self._grid(item)
            seconds = item.seconds * self._vision.temporal_patch_size / max(len(item.frames), 1)
            times = [int(step * self._vision.tokens_per_second * seconds) for step in range(steps)]
            axes += [(start + t, start + y, start + x) for t, y, x in product(times, range(height), range(width))]
            start = max(axes[-1]) + 1
        return axes + [(at, at, at) for at in range(start, start + length - len(axes))]

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        """A patch spans a few frames, and the processor repeats a picture for them. Steps in time do not interact."""
        _, height, width = self._grid(item)
        depth, merge = self._vision.temporal_patch_size, self._vision.spatial_merge_size
        frames = []
        for picture in loader.pictures(item):
            resized = picture.resize((width * self._cell, height * self._cell), self._processor.resample)
            patches = self._processor(resized, do_resize=False, return_tensors="np")["pixel_values"]
            frames.append(patches.reshape(len(patches), 3, depth, -1)[:, :, 0].copy())
        frames += frames[-1:] * (-len(frames) % depth)
        steps = (np.stack(frames[at : at + depth], axis=2) for at in range(0, len(frames), depth))
        grid = np.array([[1, height * merge, width * merge]])
        return [{"patches": step.reshape(len(step), -1), "grid": grid} for step in steps]

    def modules(self) -> dict[str, nn.Module]:
        return {"visual": Qwen2_5_VisionTransformerPretrainedModel(self._vision)}

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        rows: Tensor = modules["visual"](inputs["patches"], inputs["grid"]).pooler_output
        return rows

    def _grid(self, item: Item) -> tuple[int, int, int]:
        least, most = self._processor.size["shortest_edge"], self._processor.size["longest_edge"]  # both are areas
        if self._most_rows:
            most = self._most_rows * self._cell**2
            least = min(least, most)
        if item.kind == "video":
            most = min(most, MOST_ROWS_OF_A_FRAME * self._cell**2)
        try:
            height, width = smart_resize(item.height, item.width, self._cell, least, most)
        except ValueError as error:
            raise RowError(f"{item.source.name}: {error}") from None
        steps = -(-max(len(item.frames), 1) // self._vision.temporal_patch_size)
        return steps, height // self._cell, width // self._cell
