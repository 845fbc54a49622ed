"""Janus-Pro, for understanding. A picture is a fixed span between a start token and an end token."""

from typing import ClassVar

from torch import nn
from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil
from transformers.models.janus.modeling_janus import JanusVisionAlignerMLP, JanusVisionModel
from transformers.models.janus.processing_janus import DEFAULT_SYSTEM_PROMPT

from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader
from pipeline.models.families.media import Inputs, MediaFamily


class Janus(MediaFamily):
    renames: ClassVar = {
        "model.language_model.": "model.",
        "model.vision_model.": "vision.",
        "model.aligner.": "projector.",
    }

    def __post_init__(self) -> None:
        self.placeholders = {"image": self.config.image_token_id}
        self.preamble = DEFAULT_SYSTEM_PROMPT if self.processor_config.get("use_default_system_prompt") else ""
        self._processor = JanusImageProcessorPil.from_pretrained(self.folder)
        self._start, self._end = str(self.tokenizer.boi_token), str(self.tokenizer.eoi_token)

    def count(self, item: Item) -> int:
        return int(self.config.vision_config.image_size // self.config.vision_config.patch_size) ** 2

    def lay_out(self, item: Item) -> str:
        return self._start + super().lay_out(item) + self._end

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        return [{"pixels": self._processor(list(loader.pictures(item)), return_tensors="np")["pixel_values"]}]

    def modules(self) -> dict[str, nn.Module]:
        vision = self.config.vision_config
        return {"vision": JanusVisionModel(vision), "projector": JanusVisionAlignerMLP(vision)}
