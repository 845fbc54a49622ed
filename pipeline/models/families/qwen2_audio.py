"""Qwen2-Audio. A segment of audio becomes 25 tokens a second."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn
from transformers import Qwen2AudioProcessor
from transformers.models.qwen2_audio.modeling_qwen2_audio import Qwen2AudioEncoder, Qwen2AudioMultiModalProjector

from pipeline.backends.specs import EncoderLayers
from pipeline.errors import RowError
from pipeline.media.item import Item
from pipeline.media.loader import AcceptedMedia, MediaLoader
from pipeline.media.source import Kind
from pipeline.models.families.media import Inputs, MediaFamily
from pipeline.models.families.towers import whisper_layers


class Qwen2Audio(MediaFamily):
    renames: ClassVar = {
        "language_model.model.model.": "model.",
        "language_model.model.": "model.",
        "language_model.lm_head.": "lm_head.",
        "model.language_model.": "model.",
        "model.audio_tower.": "audio_tower.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    }

    def __post_init__(self) -> None:
        processor: Any = Qwen2AudioProcessor.from_pretrained(self.folder, trust_remote_code=False)
        self._extractor, self.chat_template = processor.feature_extractor, processor.chat_template
        self.accepted_media = AcceptedMedia(("audio",), self._extractor.sampling_rate, self._extractor.n_samples)
        self.placeholders = {"audio": self.config.audio_token_id}

    def part(self, kind: Kind) -> dict[str, str]:
        return {"type": kind, "audio": "", "audio_url": ""}  # templates differ in the key that they look for

    def without_chat(self, kind: Kind) -> str:
        return f"<|audio_bos|>{self.placeholder(kind)}<|audio_eos|>"

    def count(self, item: Item) -> int:
        if self._positions(item) < 2:
            raise RowError(f"{item.source.name}: it is too short for the model to hear")
        return self._positions(item) // 2

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        features = self._extractor(loader.audio(item), sampling_rate=self._extractor.sampling_rate, return_tensors="np")
        mask = np.arange(self.config.audio_config.max_source_positions) < self._positions(item)
        return [{"features": features["input_features"], "mask": mask}]

    def modules(self) -> dict[str, nn.Module]:
        return {
            "audio_tower": Qwen2AudioEncoder(self.config.audio_config),
            "multi_modal_projector": Qwen2AudioMultiModalProjector(self.config),
        }

    def pre_norm_layers(self, modules: nn.ModuleDict) -> EncoderLayers:
        return whisper_layers(modules.get_submodule("audio_tower.layers"))

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        states = modules["audio_tower"](inputs["features"], inputs["mask"][None, None, None]).last_hidden_state
        rows: Tensor = modules["multi_modal_projector"](states[0, : int(inputs["mask"].sum()) // 2])
        return rows

    def _positions(self, item: Item) -> int:
        """The item's length in the encoder, which is half the spectrogram's frames. The output halves it again."""
        start, end = item.samples
        return int(-((start - end) // (2 * self._extractor.hop_length)))
