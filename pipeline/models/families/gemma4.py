"""Gemma 4's pictures, clips and audio. A picture keeps its proportions, and is scaled to a budget of tokens."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Gemma4AudioFeatureExtractor
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)
from transformers.models.gemma4.modeling_gemma4 import Gemma4AudioModel, Gemma4MultimodalEmbedder, Gemma4VisionModel
from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

from pipeline.backends.resampling import Size
from pipeline.errors import Refusal, RowError
from pipeline.media.item import Item
from pipeline.media.loader import AcceptedMedia, MediaLoader
from pipeline.models.families.media import Inputs
from pipeline.models.families.pictures import Call, PictureFamily, PixelOps

BUDGETS = (70, 140, 280, 560, 1120)  # the numbers of tokens for a picture that the model was trained with
SEGMENT_SECONDS = 30
SPECTRA_PER_TOKEN = 4


class Gemma4(PictureFamily):
    renames: ClassVar = {
        "model.language_model.": "model.",
        "model.vision_tower.": "vision.",
        "model.embed_vision.": "projector.",
        "model.audio_tower.": "audio.",
        "model.embed_audio.": "audio_projector.",
        "vision_tower.": "vision.",  # from here on, mlx-vlm's
        "embed_vision.": "projector.",
        "audio_tower.": "audio.",
        "embed_audio.": "audio_projector.",
    }
    extra_options = ("max_image_tokens",)
    hears = True

    def __post_init__(self) -> None:
        config, spell = self.config, self.tokenizer.convert_ids_to_tokens
        if not config.vision_config:
            raise ValueError("its config.json has no vision_config")
        self.bidirectional = config.text_config.use_bidirectional_attention == "vision"
        self.placeholders = {"image": config.image_token_id, "video": config.video_token_id}
        self.accepted_media = AcceptedMedia(("image", "video"))
        self._start, self._end = spell([config.boi_token_id, config.eoi_token_id])
        self._processor = self._load_processor()
        self.follow(self._processor)
        clips = self.settings_of("video_processor", "video_preprocessor_config.json")
        self._budgets = {"image": self._processor.max_soft_tokens, "video": clips.get("max_soft_tokens", BUDGETS[0])}
        if most := self.options.max_image_tokens:
            if most not in BUDGETS:
                raise Refusal(f"For this model, media.max_image_tokens must be one of {', '.join(map(str, BUDGETS))}.")
            self._budgets = {"image": most, "video": min(most, self._budgets["video"])}

        # Audio is always read one way, and a row's media all have one kind of attention.
        if self.hears and config.audio_config and not self.bidirectional:
            self._extractor = Gemma4AudioFeatureExtractor.from_pretrained(self.folder)
            rate = self._extractor.sampling_rate
            self.accepted_media = AcceptedMedia(("image", "video", "audio"), rate, SEGMENT_SECONDS * rate)
            self.placeholders = {**self.placeholders, "audio": config.audio_token_id}
            self._audio_start, self._audio_end = spell([config.boa_token_id, config.eoa_token_index])

    def count(self, item: Item) -> int:
        if item.kind != "audio":
            return self._picture_tokens(item) * max(len(item.frames), 1)
        (start, end), extractor = item.samples, self._extractor
        # Half a window of silence goes before the samples, and a spectrum reads one sample more than its window.
        beyond_first = end - start + extractor.frame_length // 2 - (extractor.frame_length + 1)
        if beyond_first < 0:
            raise RowError(f"{item.source.name}: it is too short for the model to hear")
        return int(beyond_first // extractor.hop_length // SPECTRA_PER_TOKEN + 1)

    def lay_out(self, item: Item) -> str:
        if item.kind == "audio":
            return f"{self._audio_start}{super().lay_out(item)}{self._audio_end}"
        picture = f"{self._start}{self.placeholder(item.kind) * self._picture_tokens(item)}{self._end}"
        if item.kind == "image":
            return picture
        return " ".join("{:02}:{:02} ".format(*divmod(int(time), 60)) + picture for time in item.times)

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        if item.kind != "audio":
            return super().prepare(item, loader)
        found = self._extractor([loader.audio(item)], max_length=None, truncation=False, return_tensors="np")
        return [{"features": found["input_features"], "mask": found["input_features_mask"]}]

    def preprocess(self, item: Item, pictures: Iterable[Tensor], ops: PixelOps) -> Iterator[Call]:
        """The encoder's calls. Unlike transformers, it does not pad the patches, since items are never batched."""
        (height, width), patch = self._size(item), self._processor.patch_size
        rows, columns = height // patch, width // patch
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)  # as x and y
        for picture in pictures:
            cut = ops.normalised(ops.resized(picture, height, width)).view(3, rows, patch, columns, patch)
            yield {"patches": torch.einsum("chywx->hwyxc", cut).reshape(1, rows * columns, -1), "places": places[None]}

    def modules(self) -> dict[str, nn.Module]:
        vision, audio, text = self.config.vision_config, self.config.audio_config, self.config.text_config
        modules = {"vision": Gemma4VisionModel(vision), "projector": Gemma4MultimodalEmbedder(vision, text)}
        if "audio" in self.placeholders:
            modules |= {"audio": Gemma4AudioModel(audio), "audio_projector": Gemma4MultimodalEmbedder(audio, text)}
        return modules

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        if "patches" in inputs:
            rows: Tensor = modules["projector"](modules["vision"](inputs["patches"], inputs["places"])[0])
        else:
            heard = modules["audio"](inputs["features"], inputs["mask"])
            rows = modules["audio_projector"](heard.last_hidden_state[heard.attention_mask])
        return rows

    def _load_processor(self) -> Any:
        return Gemma4ImageProcessorPil.from_pretrained(self.folder)

    def _picture_tokens(self, item: Item) -> int:
        height, width = self._size(item)
        return int(height * width // (self._processor.patch_size * self._processor.pooling_kernel_size) ** 2)

    def _size(self, item: Item) -> Size:
        """The height and width to which a picture or a frame is resized."""
        patch, pool = self._processor.patch_size, self._processor.pooling_kernel_size
        try:
            most_patches = self._budgets[item.kind] * pool**2
            return get_aspect_ratio_preserving_size(item.height, item.width, patch, most_patches, pool)
        except ValueError as error:
            raise RowError(f"{item.source.name}: {error}") from None


class Gemma4Unified(Gemma4):
    """The model with no encoder. A token's square of pixels is one patch, which is projected to its embedding."""

    renames: ClassVar = {
        "model.language_model.": "model.",
        "model.vision_embedder.": "vision.",
        "model.embed_vision.embedding_projection.": "vision.multimodal_embedder.embedding_projection.",
        "model.embed_vision.": "vision.",
        "vision_embedder.": "vision.",  # this and the next are mlx-vlm's
        "embed_vision.": "vision.multimodal_embedder.",
    }
    hears = False

    def modules(self) -> dict[str, nn.Module]:
        return {"vision": Gemma4UnifiedVisionEmbedder(self.config.vision_config, self.config.text_config)}

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        rows: Tensor = modules["vision"](inputs["patches"], inputs["places"], return_dict=True).pooler_output[0]
        return rows

    def _load_processor(self) -> Any:
        side = self.config.vision_config.model_patch_size
        return Gemma4ImageProcessorPil.from_pretrained(self.folder, patch_size=side, pooling_kernel_size=1)
