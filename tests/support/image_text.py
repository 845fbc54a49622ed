"""A tiny checkpoint of any image-text type with a processor, and a check of its pictures against transformers."""

import inspect
import re
import tempfile
from contextlib import suppress
from functools import partial
from operator import attrgetter

import torch
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer, ProcessorMixin
from transformers.models.auto.image_processing_auto import (
    IMAGE_PROCESSOR_MAPPING_NAMES,
    get_image_processor_class_from_name,
)
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

import pipeline
from tests.support.any_type import DoesNotBuild, save_any, tiny_config
from tests.support.checkpoints import IM_END, byte_tokenizer
from tests.support.media import picture
from tests.support.media_reference import without_type_checks
from tests.support.media_rows import differ, distance, row_of
from tests.support.multimodal import TEMPLATE

WIDE, TALL, OTHER = picture(1, (120, 70)), picture(2, (60, 90)), picture(3, (120, 70))
CONTENTS = [
    [WIDE, "What is it?"],
    [OTHER, "What is it?"],
    [WIDE, "Where?"],
    ["Only text"],
    ["Is ", TALL, " like ", WIDE],
]
SETTINGS = "sampling.max_tokens=3", "sampling.logprobs=5", "scheduler.chunk_tokens=97", "cache.dtype=float32"
# The types whose published checkpoints name another type's processor.
BORROWED = {"glm_ocr": "glm46v", "glm4v_moe": "glm4v", "glmga": "glm46v", "cosmos3_omni": "qwen3_vl"}
# Keys of the config, each with its value or the key that has it.
CONFIG_SETTINGS = {
    "qwen2_vl": {"vision_config.hidden_size": "text_config.hidden_size"},
    "aya_vision": {"vision_config.image_size": 364},
    "deepseek_ocr2": {"vision_config.sam_config.downsample_channels": [32, 256]},
    "vipllava": {"vision_feature_layers": [-2, 1]},
    "aria": {"vision_config.image_size": 980, "vision_config.patch_size": 14},
    "deepseek_vl": {"vision_config.image_size": 384},
    "kimi_k25": {"projection_hidden_size": "vision_config.hidden_size"},
}
# For the processor, where its defaults do not suit the model's.
LLAVA = {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
PROCESSOR_SETTINGS = dict.fromkeys(["llava", "llava_next", "llava_next_video", "vipllava"], LLAVA)
PROCESSOR_SETTINGS |= {
    "llava_onevision": {"num_image_tokens": 729},
    "mistral3": {"spatial_merge_size": 2},
    "aya_vision": {"patch_size": 28},
}


def save_image_text(model_type, folder, text_config=None):
    """Save a model, a tokenizer and a processor that agree. Raises `DoesNotBuild`."""
    try:
        config = tiny_config(model_type)
        if text_config:
            config.text_config = text_config
        _fit_encoder(config)
        processor = _default_processor(model_type, config)
        for part in (config, config.get_text_config()):
            _set_token_ids(part, processor)
        _set_placeholder(config, processor)
    except Exception as error:
        raise DoesNotBuild(f"its processor: {type(error).__name__}: {error}") from error
    save_any(model_type, folder, config)
    kept = ["image_processor", "tokenizer"]
    for name in set(processor.get_attributes()) - set(kept):
        delattr(processor, name)
    type(processor).get_attributes = staticmethod(lambda: kept)
    ProcessorMixin.save_pretrained(processor, folder)
    return folder


def picture_error(folder, *overrides, contents=CONTENTS):
    """The largest error in a logprob, over rows that share a picture, differ in it or have two. May raise `Refusal`."""
    with tempfile.TemporaryDirectory() as output:
        settings = [f"model={folder}", f"output.path={output}/result", *SETTINGS, *(overrides or ["hardware=cpu"])]
        rows = [row_of(content) | {"image": None} for content in contents]  # with that column, a fault is a refusal
        result = pipeline.run(rows, settings)
        rows = result.table.to_pylist()
    assert not (rows[0]["error"] or rows[1]["error"]), rows[0]["error"] or rows[1]["error"]
    assert differ(rows[0], rows[1]), "the picture does not change the logits"
    assert result.metrics["prefill_tokens"] == result.metrics["prefill_tokens_optimal"]
    answered = [
        pair for pair in zip(rows, contents, strict=True) if "only one to a row" not in (pair[0]["error"] or "")
    ]
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return max(map(partial(_error, model, load_processor(folder, model.config.model_type)), answered))


def load_processor(folder, model_type):
    whole = without_type_checks(
        processor_class_from_name(PROCESSOR_MAPPING_NAMES[BORROWED.get(model_type, model_type)])
    )
    parts = dict.fromkeys(whole.get_attributes(), AutoImageProcessor.from_pretrained(folder, backend="pil"))
    parts["tokenizer"] = AutoTokenizer.from_pretrained(folder)
    whole._get_arguments_from_pretrained = lambda *_, **__: list(parts.values())  # or 5.17 loads each part again
    return whole.from_pretrained(folder, **parts)


@torch.inference_mode()
def _error(model, processor, pair):
    row, content = pair
    assert row["error"] is None, row["error"]
    # transformers would take a placeholder in an answer for a picture's, so the comparison ends at any special token.
    length = next((at + 1 for at, token in enumerate(row["generated_tokens"]) if token > IM_END), None)
    row = row | {name: row[name][:length] for name in ("generated_tokens", "logprobs", "top_logprobs")}
    parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    pictures = [part for part in content if not isinstance(part, str)]
    call = partial(processor, images=pictures) if pictures else processor.tokenizer  # some insist on a picture
    inputs = dict(call(text=[text], return_tensors="pt"))
    prompt, generated = inputs.pop("input_ids"), torch.tensor([row["generated_tokens"][:-1]], dtype=torch.long)
    assert row["num_input_tokens"] == prompt.shape[1]
    for name, value in inputs.items():
        if value.shape == prompt.shape:  # a value for each token, which for the answer's is that of the text before
            inputs[name] = torch.cat([value, value[:, -1:].expand_as(generated)], 1)
    if hasattr(model.base_model, "rope_deltas"):
        model.base_model.rope_deltas = None
    logits = model(input_ids=torch.cat([prompt, generated], 1), **inputs, use_cache=False).logits
    return distance(row, logits[0, prompt.shape[1] - 1 :].log_softmax(-1))


def _fit_encoder(config):
    """Fix the sizes that no longer agree after the config was shrunk key by key."""
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    text.max_position_embeddings = 8192
    if hasattr(vision, "out_hidden_size"):
        vision.out_hidden_size = text.hidden_size
    if hasattr(vision, "fullatt_block_indexes"):
        vision.window_size = 112
    for path, value in CONFIG_SETTINGS.get(config.model_type, {}).items():
        owner, _, key = path.rpartition(".")
        setattr(
            attrgetter(owner)(config) if owner else config,
            key,
            attrgetter(value)(config) if type(value) is str else value,
        )


def _set_placeholder(config, processor):
    """The placeholder is the token that the processor repeats most, which need not be the one that marks a picture."""
    with suppress(Exception):  # many a processor fails, and the survey is there to see what we make of that
        ids = processor(text=[_spelling(processor)], images=[WIDE], return_tensors="pt")["input_ids"]
        config.image_token_id = int(ids[0].mode().values)


def _spelling(processor):
    return str(getattr(processor, "image_placeholder_token", getattr(processor, "image_token", "<image>")))


def _default_processor(model_type, config):
    """The tokenizer gains each special token that the processor asks it for, or spells for itself."""
    whole = without_type_checks(
        processor_class_from_name(PROCESSOR_MAPPING_NAMES[BORROWED.get(model_type, model_type)])
    )
    pictures, for_whole = _image_processor(model_type, config), PROCESSOR_SETTINGS.get(model_type, {})
    for_whole = _patch_size(config, inspect.signature(whole.__init__).parameters) | for_whole
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source := inspect.getsource(whole.__mro__[1])))
    asked |= set(re.findall(r'getattr\(tokenizer, "(\w+_token)", None', source))
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    names = {name: f"<{name}>" for name in sorted(asked) if not hasattr(tokenizer, name)}
    tokenizer.add_special_tokens({"extra_special_tokens": list(names.values())})
    tokenizer._set_model_specific_special_tokens(names)
    parts = {name: tokenizer if "tokenizer" in name else pictures for name in whole.get_attributes()}
    spelled = [
        str(value) for name, value in vars(whole(**parts, **for_whole)).items() if name.endswith("_token") and value
    ]
    tokenizer.add_special_tokens({"extra_special_tokens": spelled}, replace_extra_special_tokens=False)
    processor = whole(**parts, **for_whole)
    processor.chat_template = TEMPLATE.replace("IMAGE", _spelling(processor))
    tokenizer.chat_template = processor.chat_template
    return processor


def _image_processor(model_type, config):
    """The default one, at the encoder's size if that is fixed."""
    names = IMAGE_PROCESSOR_MAPPING_NAMES[BORROWED.get(model_type, model_type)]
    processor_class = get_image_processor_class_from_name(names.get("pil") or names["torchvision"])
    side, default = getattr(getattr(config, "vision_config", None), "image_size", None), processor_class().to_dict()
    side, settings = side[0] if isinstance(side, list | tuple) else side, {}
    for key in ("size", "crop_size"):
        if side and set(default.get(key) or ()) in ({"height", "width"}, {"shortest_edge"}):
            settings[key] = dict.fromkeys(default[key], side)
    if model_type == "paligemma":
        settings["image_seq_length"] = 256
    return processor_class(**settings | _patch_size(config, default))


def _patch_size(config, takes):
    size = getattr(getattr(config, "vision_config", None), "patch_size", None)
    return {"patch_size": size} if size and "patch_size" in takes else {}


def _set_token_ids(config, processor):
    """Give the config the processor's ids. One that the processor does not name stays clear of those."""
    tokenizer, spare = (
        processor.tokenizer,
        iter(
            range(config.get_text_config().vocab_size - 1, 0, -1)
            if hasattr(config.get_text_config(), "vocab_size")
            else ()
        ),
    )
    for key, value in config.to_dict().items():
        if match := re.fullmatch(r"(\w+_token)_(id|index)", key):
            token = getattr(processor, match[1], None) or getattr(tokenizer, match[1], None)
            if token or value is not None:
                setattr(config, key, tokenizer.convert_tokens_to_ids(str(token)) if token else next(spare))
