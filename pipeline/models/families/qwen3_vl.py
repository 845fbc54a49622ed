"""Pictures and clips for Qwen3-VL and Qwen3.5. Their patches are as Qwen2.5-VL's, but time is told in text."""

from collections.abc import Iterator
from itertools import product
from math import ceil, floor, prod, sqrt
from statistics import mean

import torch
from torch import Tensor, nn
from transformers import AutoModel

from pipeline.core.step import MediaPlaceholder
from pipeline.media.item import Item
from pipeline.media.source import Kind
from pipeline.models.families.mrope import Span
from pipeline.models.families.qwen2_5_vl import MAX_FRAME_TOKENS, Qwen25VL

START, END = "<|vision_start|>", "<|vision_end|>"
CLIP_PIXELS = {"shortest_edge": 4096, "longest_edge": 25_165_824}  # over all frames, as in the published checkpoints


class Qwen3VL(Qwen25VL):
    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.settings_of("video_processor", "video_preprocessor_config.json")
        size = CLIP_PIXELS | (given.get("size") or {})
        self._least_in_clip: int = given.get("min_pixels") or size["shortest_edge"]
        self._most_in_clip: int = given.get("max_pixels") or size["longest_edge"]

    def placeholder(self, kind: Kind) -> str:
        """Each group of a clip's frames brings its own start and end, which replace the chat template's."""
        return START + super().placeholder(kind) + END if kind == "video" else super().placeholder(kind)

    def without_chat(self, kind: Kind) -> str:
        return self.placeholder(kind) if kind == "video" else super().without_chat(kind)

    def lay_out(self, item: Item) -> str:
        if item.kind != "video":
            return super().lay_out(item)
        (_, height, width), depth = self._grid(item), self._vision.temporal_patch_size
        groups = (item.times[at : at + depth] for at in range(0, len(item.times), depth))
        patches = super().placeholder("video") * (height * width)
        return "".join(f"<{mean((times[0], times[-1])):.1f} seconds>{START}{patches}{END}" for times in groups)

    def modules(self) -> dict[str, nn.Module]:
        return {"visual": AutoModel.from_config(self._vision, dtype=torch.float32)}

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        """Beside the embeddings are DeepStack's features, if the model has any, for the decoder's first layers."""
        output = modules["visual"](inputs["patches"], inputs["grid"])
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1)

    def _spans(self, media: MediaPlaceholder) -> Iterator[Span]:
        _, height, width = self._grid(media.item)
        offsets = list(product([0], range(height), range(width)))
        return ((first, offsets) for first, _ in media.runs)

    def _size(self, item: Item) -> tuple[int, int]:
        """The size to which an image or a frame is resized. A video's frames share one budget of pixels."""
        if item.kind != "video":
            return super()._size(item)
        cell, depth = self._cell, self._vision.temporal_patch_size
        frames, tokens = max(len(item.frames), depth), min(self._most_tokens or MAX_FRAME_TOKENS, MAX_FRAME_TOKENS)
        most = min(self._most_in_clip // frames, tokens * cell**2) * frames
        least, enlarged = min(self._least_in_clip, most), max(cell / min(item.height, item.width), 1)
        sides, padded = (int(item.height * enlarged), int(item.width * enlarged)), ceil(frames / depth) * depth
        pixels, cells = padded * prod(sides), [round(side / cell) for side in sides]
        if padded * prod(cells) * cell**2 > most:
            cells = [max(floor(side / sqrt(pixels / most) / cell), 1) for side in sides]
        elif padded * prod(cells) * cell**2 < least:
            cells = [ceil(side * sqrt(least / pixels) / cell) for side in sides]
        return cells[0] * cell, cells[1] * cell
