"""Image preprocessing. A family describes it once, and it then runs on the host or on the device."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from pipeline.backends.resampling import Size, resize_on_host
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader
from pipeline.models.families.media import Inputs, MediaFamily

Call = dict[str, Tensor]  # the arguments of one call to the encoder


class PixelOps(NamedTuple):
    """The preprocessing operations of the host or of a device. They take uint8 of shape [height, width, 3]."""

    resize: Callable[[Tensor, Size, str], Tensor]
    filter_name: str
    levels: Tensor

    def resized(self, pixels: Tensor, height: int, width: int) -> Tensor:
        is_right = pixels.shape[:2] == (height, width)
        return pixels if is_right else self.resize(pixels, (height, width), self.filter_name)

    def padded(self, pixels: Tensor, size: Size, corner: Size = (0, 0), colour: Sequence[int] = (0, 0, 0)) -> Tensor:
        """The picture on a canvas of this size and colour."""
        canvas, (top, left), (height, width, _) = pixels.new_empty(*size, 3), corner, pixels.shape
        for channel, value in enumerate(colour):
            canvas[..., channel].fill_(value)
        canvas[top : top + height, left : left + width] = pixels
        return canvas

    def normalised(self, pixels: Tensor) -> Tensor:
        """Floats of shape [3, height, width]. They are looked up, so they are the same on any device."""
        floats = self.levels.new_empty(3, *pixels.shape[:2])
        for levels, channel, target in zip(self.levels, pixels.unbind(2), floats, strict=True):
            torch.index_select(levels, 0, channel.int().flatten(), out=target.view(-1))
        return floats

    def tiles(self, pixels: Tensor, side: int) -> Iterator[Tensor]:
        """Normalised squares, row by row."""
        return (tile for line in self.normalised(pixels).split(side, 1) for tile in line.split(side, 2))


class PictureFamily(MediaFamily):
    # A family sets these in `__post_init__`, usually through `follow`.
    filter_name: str  # of its resampling
    levels: Tensor  # [3, 256] floats: what each byte of each colour is normalised to

    @abstractmethod
    def preprocess(self, item: Item, pictures: Iterable[Tensor], ops: PixelOps) -> Iterator[Call]:
        """The encoder's calls for a picture, or a clip's frames. Reading a pixel would wait for the device."""

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        pictures = (torch.from_numpy(np.array(picture)) for picture in loader.pictures(item))
        calls = self.preprocess(item, pictures, PixelOps(resize_on_host, self.filter_name, self.levels))
        return [{name: np.ascontiguousarray(tensor.numpy()) for name, tensor in call.items()} for call in calls]

    def follow(self, processor: Any) -> None:
        """Resample and normalise as one of transformers' image processors does."""
        given = processor.resample
        self.filter_name = (Resampling.BILINEAR if given is None else Resampling(given)).name.lower()
        levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if processor.do_rescale:
            levels = processor.rescale(levels, processor.rescale_factor)
        if processor.do_normalize:
            levels = processor.normalize(levels, processor.image_mean, processor.image_std)
        self.levels = torch.from_numpy(np.ascontiguousarray(levels[:, 0], np.float32))
