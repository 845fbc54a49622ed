"""SmolVLM (Idefics3) and SmolVLM2. A picture is one square tile, which a grid of tiles may come before."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from math import ceil
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from pipeline.backends.resampling import Size
from pipeline.backends.specs import EncoderLayers
from pipeline.media.item import Item
from pipeline.media.loader import AcceptedMedia
from pipeline.media.source import Kind
from pipeline.models.families.pictures import Call, PictureFamily, PixelOps
from pipeline.models.families.towers import siglip_layers

EDGE = "<fake_token_around_image>"


class SmolVLM(PictureFamily):
    renames: ClassVar = {
        "model.text_model.": "model.",
        "model.vision_model.": "vision.",
        "model.connector.": "projector.",
        "vision_model.": "vision.",  # this and the next are mlx-vlm's
        "connector.": "projector.",
    }
    extra_options = ("split_images",)

    def __post_init__(self) -> None:
        self.placeholders = dict.fromkeys(self.accepted_media.kinds, self.config.image_token_id)
        vision, splits = self.config.vision_config, self.options.split_images
        self._processor = Idefics3ImageProcessorPil.from_pretrained(self.folder, do_image_splitting=splits)
        self.follow(self._processor)
        self._side: int = self._processor.max_image_size["longest_edge"]
        self._tile_tokens: int = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2

    def count(self, item: Item) -> int:
        rows, columns = self._grid(item)
        return (rows * columns + 1) * self._tile_tokens

    def lay_out(self, item: Item) -> str:
        rows, columns = self._grid(item)
        lines = [[self._tile(f"<row_{y + 1}_col_{x + 1}>") for x in range(columns)] for y in range(rows)]
        grid = "".join("".join(line) + "\n" for line in lines)
        return f"{grid}\n{self._whole()}" if rows else self._whole()

    def preprocess(self, item: Item, pictures: Iterable[Tensor], ops: PixelOps) -> Iterator[Call]:
        (rows, columns), side = self._grid(item), self._side
        for picture in pictures:
            pixels = ops.resized(picture, *self._first_size(item))
            if rows:
                pixels = ops.resized(pixels, rows * side, columns * side)
                yield from ({"pixels": tile[None]} for tile in ops.tiles(pixels, side))
            yield {"pixels": ops.normalised(ops.resized(pixels, side, side))[None]}

    def modules(self) -> dict[str, nn.Module]:
        vision = Idefics3VisionTransformer(self.config.vision_config)
        return {"vision": vision, "projector": Idefics3Connector(self.config)}

    def pre_norm_layers(self, modules: nn.ModuleDict) -> EncoderLayers:
        return siglip_layers(modules.get_submodule("vision.encoder.layers"))

    def _limit(self, item: Item) -> Any:
        """The processor's setting for the first resize."""
        return self._processor.size

    def _first_size(self, item: Item) -> Size:
        """The processor resizes a picture to this, and then again to whole tiles."""
        limit = self._limit(item)
        if not self._processor.do_resize:
            return item.height, item.width
        if not limit.get("longest_edge"):
            return limit["height"], limit["width"]
        blank = np.broadcast_to(np.uint8(0), (3, item.height, item.width))  # only its shape is read
        return get_resize_output_image_size(blank, limit["longest_edge"])

    def _grid(self, item: Item) -> tuple[int, int]:
        """The rows and columns of tiles, or zeros. The longer side is rounded up first, and the other follows."""
        if item.kind == "video" or not self._processor.do_image_splitting:
            return 0, 0
        (height, width), side = self._first_size(item), self._side
        along, ratio = ceil(max(height, width) / side), width / height
        if along == 1:
            return 0, 0
        if width >= height:
            return ceil(int(along * side / ratio) / side), along
        return along, ceil(int(along * side * ratio) / side)

    def _tile(self, label: str) -> str:
        return EDGE + label + self.placeholder("image") * self._tile_tokens

    def _whole(self) -> str:
        return self._tile("<global-img>") + EDGE


class SmolVLM2(SmolVLM):
    """Adds clips, as one tile for each frame, in the words that the model was trained with."""

    accepted_media = AcceptedMedia(("image", "video"))

    def part(self, kind: Kind) -> dict[str, str]:
        # The checkpoint's chat template drops a part of type video.
        return {"type": "text", "text": self.placeholder(kind)} if kind == "video" else super().part(kind)

    def count(self, item: Item) -> int:
        return len(item.frames) * self._tile_tokens if item.kind == "video" else super().count(item)

    def lay_out(self, item: Item) -> str:
        if item.kind != "video":
            return super().lay_out(item)
        from num2words import num2words  # here, so that a job of pictures does without it

        count, length = num2words(len(item.frames)), timedelta(seconds=int(item.seconds))
        opening = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        frames = ("\nFrame from {:02}:{:02}:".format(*divmod(int(time), 60)) + self._whole() for time in item.times)
        return opening + "".join(frames) + "\n\n"

    def _limit(self, item: Item) -> Any:
        if item.kind != "video":
            return super()._limit(item)
        return getattr(self._processor, "video_sampling", {}).get("video_size", self._processor.max_image_size)
