"""Janus-Pro, for understanding. A picture is a fixed span between a start token and an end token."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from torch import Tensor, nn
from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil
from transformers.models.janus.modeling_janus import JanusVisionAlignerMLP, JanusVisionModel
from transformers.models.janus.processing_janus import DEFAULT_SYSTEM_PROMPT

from pipeline.media.item import Item
from pipeline.models.families.pictures import Call, PictureFamily, PixelOps


class Janus(PictureFamily):
    renames: ClassVar = {
        "model.language_model.": "model.",
        "model.vision_model.": "vision.",
        "model.aligner.": "projector.",
    }

    def __post_init__(self) -> None:
        self.placeholders = {"image": self.config.image_token_id}
        self.preamble = DEFAULT_SYSTEM_PROMPT if self.processor_config.get("use_default_system_prompt") else ""
        self._processor = JanusImageProcessorPil.from_pretrained(self.folder)
        self.follow(self._processor)
        self._start, self._end = str(self.tokenizer.boi_token), str(self.tokenizer.eoi_token)

    def count(self, item: Item) -> int:
        return int(self.config.vision_config.image_size // self.config.vision_config.patch_size) ** 2

    def lay_out(self, item: Item) -> str:
        return self._start + super().lay_out(item) + self._end

    def preprocess(self, item: Item, pictures: Iterable[Tensor], ops: PixelOps) -> Iterator[Call]:
        """The picture keeps its proportions, in the middle of a square."""
        (pixels,), processor, size = pictures, self._processor, [item.height, item.width]
        if processor.do_resize:
            scale = processor.size["height"] / max(size)
            size = [max(round(side * scale), processor.min_size) for side in size]
            pixels = ops.resized(pixels, *size)
        if processor.do_pad:
            side = max(size)
            corner = (side - size[0]) // 2, (side - size[1]) // 2
            pixels = ops.padded(pixels, (side, side), corner, processor.background_color)
        yield {"pixels": ops.normalised(pixels)[None]}

    def modules(self) -> dict[str, nn.Module]:
        vision = self.config.vision_config
        return {"vision": JanusVisionModel(vision), "projector": JanusVisionAlignerMLP(vision)}
