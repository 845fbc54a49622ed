"""Turns a media file into its encoder's inputs, on the host's threads and, for images, on the device."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from pipeline.backends.protocols import Pictures
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader
from pipeline.models.families.media import Inputs, MediaFamily
from pipeline.models.families.pictures import Call, PictureFamily, PixelOps

MAX_STAGED_PIXELS = 2**26  # in all of an item's frames, which wait for the device at their full size

Calls = Iterable[Inputs | Call]


class Preprocessor:
    """Preprocesses each item on the device if it can, and otherwise on the host. Both give the same bits."""

    def __init__(self, family: MediaFamily, loader: MediaLoader, device: Pictures | None) -> None:
        self._family, self._loader = family, loader
        is_able = device and isinstance(family, PictureFamily) and device.start(family.filter_name)
        self._device = device if is_able else None

    def prepare(self, item: Item) -> Calls:
        """Do the host's part, in any thread.

        The device's part runs as the result is iterated, which can be done once.
        """
        if self._device and _suits(item, self._device):
            staged = [self._device.stage(picture) for picture in self._loader.pictures(item)]
            return self._on_device(item, staged, self._device)
        return self._family.prepare(item, self._loader)

    def _on_device(self, item: Item, staged: Sequence[Tensor], device: Pictures) -> Iterator[Call]:
        family = self._family
        assert isinstance(family, PictureFamily)
        ops = PixelOps(device.resize, family.filter_name, device.upload(family.levels))
        for call in family.preprocess(item, map(device.upload, staged), ops):
            yield {name: device.upload(tensor.contiguous()) for name, tensor in call.items()}


def _suits(item: Item, device: Pictures) -> bool:
    pixels = item.height * item.width * max(len(item.frames), 1)
    return item.kind != "audio" and pixels <= MAX_STAGED_PIXELS and device.has_room_for((item.height, item.width))
