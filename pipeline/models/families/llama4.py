"""Llama 4's pictures. Each is one square tile, or a grid of tiles followed by the whole picture in one."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4MultiModalProjector, Llama4VisionModel

from pipeline.backends.resampling import TORCH_BILINEAR
from pipeline.media.item import Item
from pipeline.media.source import Kind
from pipeline.models.families.pictures import Call, PictureFamily, PixelOps

DEFAULTS: dict[str, Any] = {
    "max_patches": 16,
    "resize_to_max_canvas": False,
    "rescale_factor": 1 / 255,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


class Llama4(PictureFamily):
    """transformers' image processor needs torchvision, so the tiling is ours."""

    renames: ClassVar = {"language_model.": "", "vision_model.": "vision.", "multi_modal_projector.": "projector."}
    extra_options = ("split_images",)

    def __post_init__(self) -> None:
        self.placeholders = {"image": self.config.image_token_id}
        own_file = self.folder / "preprocessor_config.json"
        given = self.processor_config.get("image_processor") or json.loads(own_file.read_bytes())
        self._settings: dict[str, Any] = DEFAULTS | {key: value for key, value in given.items() if value is not None}
        self.filter_name, self.levels = TORCH_BILINEAR, self._levels()
        most = int(self._settings["max_patches"]) if self.options.split_images else 1
        self._grids = [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]
        vision = self.config.vision_config
        self._side: int = vision.image_size
        self._tile_tokens: int = round((vision.image_size // vision.patch_size * vision.pixel_shuffle_ratio) ** 2)

    def placeholder(self, kind: Kind) -> str:
        return "<|image|>"

    def count(self, item: Item) -> int:
        rows, columns = self._grid(item)
        return (rows * columns + 1 if rows * columns > 1 else 1) * self._tile_tokens

    def lay_out(self, item: Item) -> str:
        (rows, columns), tile = self._grid(item), super().placeholder("image") * self._tile_tokens
        line = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
        grid = line * rows if rows * columns > 1 else ""
        return f"<|image_start|>{grid}<|image|>{tile}<|image_end|>"

    def preprocess(self, item: Item, pictures: Iterable[Tensor], ops: PixelOps) -> Iterator[Call]:
        (pixels,), (rows, columns), side = pictures, self._grid(item), self._side
        canvas = rows * side, columns * side
        fitted = ops.padded(ops.resized(pixels, *self._fitted(item, *canvas)), canvas)
        yield from ({"pixels": tile[None]} for tile in ops.tiles(fitted, side))
        if rows * columns > 1:
            yield {"pixels": ops.normalised(ops.resized(pixels, side, side))[None]}

    def modules(self) -> dict[str, nn.Module]:
        vision = Llama4VisionModel(self.config.vision_config)
        return {"vision": vision, "projector": Llama4MultiModalProjector(self.config)}

    def _grid(self, item: Item) -> tuple[int, int]:
        """The smallest grid of tiles that holds the picture as it is, or else the one that shrinks it least."""

        def rank(grid: tuple[int, int]) -> tuple[bool, float, int]:
            scale = min(grid[0] * self._side / item.height, grid[1] * self._side / item.width)
            wants_largest = scale < 1 or self._settings["resize_to_max_canvas"]
            return scale < 1, -scale if wants_largest else scale, grid[0] * grid[1]

        return min(self._grids, key=rank)

    def _fitted(self, item: Item, height: int, width: int) -> tuple[int, int]:
        """The picture's size on a canvas, in its own proportions. It is enlarged only up to one tile."""
        if not self._settings["resize_to_max_canvas"]:
            height, width = min(max(item.height, self._side), height), min(max(item.width, self._side), width)
        if width / item.width < height / item.height:
            return max(min(int(item.height * (width / item.width)), height), 1), width
        return height, max(min(int(item.width * (height / item.height)), width), 1)

    def _levels(self) -> Tensor:
        """The colours are normalised in bfloat16, as the model was trained."""
        mean, std = (torch.tensor(self._settings[key]).bfloat16()[:, None] for key in ("image_mean", "image_std"))
        scaled = torch.arange(256).bfloat16().expand(3, -1) * float(self._settings["rescale_factor"])
        return ((scaled - mean) / std).float()
