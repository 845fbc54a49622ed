"""Gemma 3's pictures. Each is a fixed number of tokens, with bidirectional attention among them."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from torch import Tensor, nn
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.siglip.modeling_siglip import SiglipVisionModel

from pipeline.backends.specs import EncoderLayers
from pipeline.media.item import Item
from pipeline.media.source import Kind
from pipeline.models.families.pictures import Call, PictureFamily, PixelOps
from pipeline.models.families.towers import siglip_layers


class Gemma3(PictureFamily):
    renames: ClassVar = {
        "model.language_model.": "model.",
        "model.vision_tower.vision_model.": "vision.",
        "model.vision_tower.": "vision.",
        "model.multi_modal_projector.": "projector.",
        "language_model.": "",
        "vision_tower.vision_model.": "vision.",
        "vision_tower.": "vision.",
        "multi_modal_projector.": "projector.",
    }
    bidirectional = True

    def __post_init__(self) -> None:
        config = self.config
        if config.image_token_id >= config.text_config.vocab_size:
            raise ValueError("its image token lies outside its vocabulary")
        self.placeholders = {"image": config.image_token_id}
        self._processor = Gemma3ImageProcessorPil.from_pretrained(self.folder, do_pan_and_scan=False)
        self.follow(self._processor)
        ids = [config.boi_token_id, config.image_token_id, config.eoi_token_id]
        self._start, self._patch, self._end = map(str, self.tokenizer.convert_ids_to_tokens(ids))

    def placeholder(self, kind: Kind) -> str:
        return self._start

    def count(self, item: Item) -> int:
        return int(self.config.mm_tokens_per_image)

    def lay_out(self, item: Item) -> str:
        return f"\n\n{self._start}{self._patch * self.count(item)}{self._end}\n\n"

    def preprocess(self, item: Item, pictures: Iterable[Tensor], ops: PixelOps) -> Iterator[Call]:
        (pixels,), size, side = pictures, self._processor.size, self.config.vision_config.image_size
        if self._processor.do_resize:
            pixels = ops.resized(pixels, size.get("height") or side, size.get("width") or side)
        yield {"pixels": ops.normalised(pixels)[None]}

    def modules(self) -> dict[str, nn.Module]:
        self.config.vision_config.vision_use_head = False  # its output is never read
        vision = SiglipVisionModel(self.config.vision_config)
        return {"vision": getattr(vision, "vision_model", vision), "projector": Gemma3MultiModalProjector(self.config)}

    def pre_norm_layers(self, modules: nn.ModuleDict) -> EncoderLayers:
        return siglip_layers(modules.get_submodule("vision.encoder.layers"))
