"""What transformers makes of a prompt with media."""

from functools import cache
from inspect import signature
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE, SmolVLMProcessor

from tests.support.checkpoints import IMAGE
from tests.support.llama4_tiles import tiles_of
from tests.support.multimodal import QWEN3, TEMPLATE, model_class

ONE_TIMED_PASS = {"return_timestamps": True, "force_unique_generate_call": True}
MAY_MISPLACE_CLIPS = Version(transformers.__version__) < Version("5.27")  # 5.17 has two faults with Qwen's


def without_type_checks(processor_class):
    """A processor that takes a stand-in for its video processor, since transformers' own need torchvision."""
    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None})


class _Clips(SimpleNamespace):
    """Stands for a video processor, and returns the `outputs` that it was made with."""

    def __call__(self, videos, **_):
        return self.outputs


@cache
def reference_for(path):
    return Reference(str(path))


class Reference:
    """Content is a list of text, PIL images, arrays of samples, and clips as (frames, their times, seconds)."""

    def __init__(self, path):
        self.path, self.kind = path, transformers.AutoConfig.from_pretrained(path).model_type
        self.model = model_class(self.kind).from_pretrained(path, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)

    @torch.inference_mode()
    def logprobs(self, content, generated, split=False):
        """The length of the prompt, and the distribution at each generated position."""
        kinds = {str: "text", tuple: "video", np.ndarray: "audio"}
        parts = [
            {"type": kinds.get(type(item), "image")} | ({"text": item} if type(item) is str else {}) for item in content
        ]
        media = {
            kind: [item for item, part in zip(content, parts, strict=True) if part["type"] == kind]
            for kind in ("image", "video", "audio")
        }
        inputs = dict(
            getattr(self, f"_{self.kind}")(
                [{"role": "user", "content": parts}], content, SimpleNamespace(split=split, **media)
            )
        )
        prompt = inputs.pop("input_ids")
        ids = torch.cat([prompt, torch.tensor([generated[:-1]], dtype=torch.long)], 1)
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs.pop("mm_token_type_ids", None)
        if self.kind in ("qwen2_5_vl", "gemma4", "gemma4_unified", *QWEN3):
            config = self.model.config
            inputs["mm_token_type_ids"] = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        if self.kind == "gemma4_unified":  # its forward pass makes other masks than it is given when it generates
            embedded, types = self.model.get_input_embeddings()(ids), inputs["mm_token_type_ids"]
            inputs["attention_mask"] = self.model.create_masks_for_generate(config, embedded, None, None, None, types)
        if self.kind == "gemma3":
            inputs["token_type_ids"] = (ids == self.model.config.image_token_id).long()
        return prompt.shape[1], self.model(ids, **inputs).logits[0, -len(generated) :].log_softmax(-1)

    @torch.inference_mode()
    def transcribe(self, samples, tokens, **settings):
        """The language's token, the tokens chosen, and the distribution at each before any token is suppressed."""
        spectrum = transformers.WhisperFeatureExtractor.from_pretrained(self.path)
        features = spectrum(samples, sampling_rate=16_000, return_tensors="pt")["input_features"]
        settings = {"task": "transcribe", "max_new_tokens": tokens, "return_dict_in_generate": True} | settings
        (ids,) = self.model.generate(features, **settings).sequences
        length = 3 if settings.get("return_timestamps") else 4  # of the prompt
        logits = self.model(features, decoder_input_ids=ids[None, :-1]).logits[0, length - 1 :]
        return self.tokenizer.decode(ids[1]), ids[length:].tolist(), logits.log_softmax(-1)

    def _chat(self, messages, template=None):
        return self.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )

    def _tiles(self, split):
        config = self.model.config
        rows = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        pictures = Idefics3ImageProcessorPil.from_pretrained(self.path, do_image_splitting=split)
        template = transformers.Idefics3Processor.get_processor_dict(self.path)[0].get("chat_template")
        return transformers.Idefics3Processor(pictures, self.tokenizer, rows, template)

    def _idefics3(self, messages, content, media):
        processor = self._tiles(media.split)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return processor(text=[text], images=[media.image] if media.image else None, return_tensors="pt")

    def _smolvlm(self, messages, content, media):
        """Its own processor needs torchvision, so this borrows only that one's wording of a clip."""
        processor, is_real = self._tiles(False), self.model.config.image_token_id != IMAGE
        tiny_template = TEMPLATE.replace("IMAGE", "<image>").replace("VIDEO", "<video>")
        text = self._chat(messages, DEFAULT_CHAT_TEMPLATE if is_real else tiny_template)
        names = SimpleNamespace(**vars(processor), global_image_token="<global-img>")
        text = text.replace("<image>", SmolVLMProcessor.replace_image_token(names, {"rows": [[0]], "cols": [[0]]}, 0))
        pixels = []
        for entry in content:
            if type(entry) is tuple:
                frames, times, seconds = entry
                metadata = SimpleNamespace(fps=1, timestamps=times, duration=seconds)
                pictures = processor.image_processor
                pixels.append(pictures(frames, size=pictures.max_image_size, return_tensors="pt")["pixel_values"])
                clip = {"video_metadata": [metadata], "pixel_values": pixels[-1]}
                text = text.replace("<video>", SmolVLMProcessor.replace_video_token(names, clip, 0), 1)
            elif type(entry) is not str:
                pixels.append(processor.image_processor(entry, return_tensors="pt")["pixel_values"])
        return {
            "input_ids": self.tokenizer(text, return_tensors="pt")["input_ids"],
            "pixel_values": torch.cat(pixels, 1),
        }

    def _janus(self, messages, content, media):
        pictures = JanusImageProcessorPil.from_pretrained(self.path)
        processor = transformers.JanusProcessor(pictures, self.tokenizer, None, True, 16)
        return processor(text=[self._chat(messages)], images=media.image or None, return_tensors="pt")

    def _gemma3(self, messages, content, media):
        pictures = Gemma3ImageProcessorPil.from_pretrained(self.path)
        processor = transformers.Gemma3Processor(pictures, self.tokenizer, image_seq_length=16)
        return processor(
            text=[self._chat(messages)], images=[media.image] if media.image else None, return_tensors="pt"
        )

    def _llama4(self, messages, content, media):
        tiles, (text, *rest) = (
            tiles_of(media.image, 32, 6 if media.split else 1),
            self._chat(messages).split("<|image|>"),
        )
        for grid, after in zip(tiles["aspect_ratios"], rest, strict=True):
            text += transformers.Llama4Processor._prompt_split_image(None, grid, 4) + after
        ids = self.tokenizer(text, return_tensors="pt")["input_ids"]
        return {"input_ids": ids, "pixel_values": tiles["pixel_values"].float()}

    def _qwen2_audio(self, messages, content, media):
        processor = transformers.Qwen2AudioProcessor.from_pretrained(self.path)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return processor(text=[text], audio=media.audio or None, sampling_rate=16_000, return_tensors="pt")

    def _qwen2_5_vl(self, messages, content, media):
        """Its processor needs torchvision too. Frames must be of a size that needs no resizing."""
        pictures, inputs, text = Qwen2VLImageProcessorPil.from_pretrained(self.path), {}, self._chat(messages)
        if media.image:
            inputs |= pictures(media.image, return_tensors="pt")
        if media.video:
            if MAY_MISPLACE_CLIPS:
                pytest.skip("this transformers may round the time between a clip's frames down to whole seconds")
            patches, grids = zip(*(self._patches(frames, pictures) for frames, _, _ in media.video), strict=True)
            steps = [2 * seconds / len(frames) for frames, _, seconds in media.video]
            inputs |= {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}
            inputs["second_per_grid_ts"] = torch.tensor(steps)
        for kind in ("image", "video"):
            first, *rest = text.split(pad := f"<|{kind}_pad|>")
            counts = [int(grid.prod()) // 4 for grid in inputs.get(f"{kind}_grid_thw", [])]
            text = first + "".join(pad * count + after for count, after in zip(counts, rest, strict=True))
        return inputs | {"input_ids": self.tokenizer(text, return_tensors="pt")["input_ids"]}

    def _qwen3_vl(self, messages, content, media):
        """Frames must be of a size that needs no resizing."""
        pictures, clips = (
            Qwen2VLImageProcessorPil.from_pretrained(self.path),
            _Clips(merge_size=2, temporal_patch_size=2),
        )
        if media.video:
            patches, grids = zip(*(self._patches(frames, pictures) for frames, _, _ in media.video), strict=True)
            clips.outputs = {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}
            clips.outputs["video_metadata"] = [
                SimpleNamespace(fps=1, frames_indices=[*clip[1]]) for clip in media.video
            ]
        processor = without_type_checks(transformers.Qwen3VLProcessor)(pictures, self.tokenizer, clips)
        text = self._chat(messages)
        if MAY_MISPLACE_CLIPS:  # it would keep these around the frames, which have their own
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        return self._processed(processor, text, media)

    _qwen3_vl_moe = _qwen3_5 = _qwen3_5_moe = _qwen3_vl

    def _gemma4_unified(self, messages, content, media):
        """Its own processor needs torchvision. It is Gemma 4's, with each square of patches joined."""
        return self._gemma4(messages, content, media, patch_size=8, pooling_kernel_size=1)

    def _gemma4(self, messages, content, media, **settings):
        pictures, clips = Gemma4ImageProcessorPil.from_pretrained(self.path, **settings), _Clips()
        if media.video:
            found = [pictures(frames, max_soft_tokens=70, return_tensors="pt") for frames, _, _ in media.video]
            clips.outputs = {
                "pixel_values_videos": torch.cat([clip["pixel_values"] for clip in found]),
                "video_position_ids": torch.cat([clip["image_position_ids"] for clip in found]),
                "num_frames_per_video": torch.tensor([len(clip["pixel_values"]) for clip in found]),
                "num_soft_tokens_per_video": [int(clip["num_soft_tokens_per_image"][0]) for clip in found],
                "video_metadata": [SimpleNamespace(fps=1, timestamps=times) for _, times, _ in media.video],
            }
        extractor = transformers.Gemma4AudioFeatureExtractor.from_pretrained(self.path)
        processor = without_type_checks(transformers.Gemma4Processor)(extractor, pictures, self.tokenizer, clips)
        inputs = self._processed(processor, self._chat(messages), media)
        if media.video and "num_frames_per_video" not in signature(self.model.forward).parameters:
            lengths = inputs.pop("num_frames_per_video").tolist()  # earlier versions take an axis of equal clips
            for name in ("pixel_values_videos", "video_position_ids"):
                inputs[name] = torch.stack(inputs[name].split(lengths))
        return inputs

    def _processed(self, processor, text, media):
        given = {"images": media.image, "videos": [np.stack(clip[0]) for clip in media.video], "audio": media.audio}
        given = {key: items for key, items in given.items() if items}
        return processor(text=[text], return_tensors="pt", **given)

    def _patches(self, frames, pictures):
        pixels = torch.tensor(np.stack(frames + frames[-1:] * (len(frames) % 2))) / 255
        pixels = (pixels - torch.tensor(pictures.image_mean)) / torch.tensor(pictures.image_std)
        steps, height, width = len(pixels) // 2, pixels.shape[1] // 4, pixels.shape[2] // 4
        cells = pixels.reshape(steps, 2, height // 2, 2, 4, width // 2, 2, 4, 3)
        return torch.einsum("tfhiywjxc->thwijcfyx", cells).reshape(steps * height * width, -1), (steps, height, width)
