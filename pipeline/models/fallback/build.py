"""Builds transformers' model of a config: with a checkpoint's weights, or with stand-ins that cost almost nothing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationMixin,
)
from transformers.utils import logging as transformers_logging

from pipeline.errors import Refusal, first_line
from pipeline.models.fallback.stored import StoredWeight
from pipeline.models.loading.weights import Weights

# Eager experts take one expert's matrices at a time, so only those are widened.
SETTINGS = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
STAND_IN_CHUNK = 4
STAND_IN_INPUTS = 64  # about this many of its inputs reach a stand-in's product


def with_weights(config: Any, weights: Weights, trusts_code: bool) -> tuple[Any, set[str]]:
    """The model with its weights still unread, and the names of those that the checkpoint lacks."""
    tensors = {
        stored.name: StoredWeight.unread(stored.shape, partial(weights.read, name))
        if stored.is_float
        else weights.read(name)
        for name, stored in weights.tensors.items()
    }
    with _building(config):
        empty = _empty(config, trusts_code)
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=tensors,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # or transformers may fetch code from the hub and run it
            **SETTINGS,
        )
    if mismatched := report["mismatched_keys"]:
        name, found, expected = min(mismatched)
        raise Refusal(f"The weight {name} has shape {tuple(found)}, but config.json implies {tuple(expected)}.")
    text_model = _text_model(model)
    prefix = next(f"{name}." if name else "" for name, module in model.named_modules() if module is text_model)
    return text_model, {name.removeprefix(prefix) for name in report["missing_keys"] if name.startswith(prefix)}


def with_stand_ins(config: Any, trusts_code: bool) -> Any:
    """The model at its full size, with random weights. It shows how tokens interact, and needs no weight file."""
    with _building(config), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _empty(_with_short_chunks(config), trusts_code)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            for name, empty in module.named_parameters(recurse=False):
                if empty.ndim < 2 or not empty.is_floating_point():
                    setattr(module, name, nn.Parameter(torch.zeros_like(empty, device="cpu"), requires_grad=False))
        model.initialize_weights()  # this fills RoPE's tables and the like. The matrices have no memory to fill
        for path, weight in list(model.named_parameters(remove_duplicate=False)):
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, nn.Parameter(_stand_in(path, weight), requires_grad=False))
    return _text_model(model)


class StandIn(StoredWeight):
    """A random matrix, whose product takes time in proportion to its outputs and not to its size."""

    def product(self, x: Tensor) -> Tensor:
        step = max(1, self.shape[1] // STAND_IN_INPUTS) | 1  # odd, so that it meets every place in a head
        return linear(x[..., ::step], self.read()[:, ::step] * math.sqrt(step))


def _with_short_chunks(config: Any) -> Any:
    """Shorten the config's chunks. A state-space layer pads to a whole chunk, which can take gigabytes."""
    config = deepcopy(config)
    text_config = config.get_text_config()
    for key in vars(text_config).keys() & {"chunk_size", "mamba_chunk_size"}:
        setattr(text_config, key, STAND_IN_CHUNK)
    return config


def _stand_in(name: str, weight: Tensor) -> Tensor:
    if not weight.is_floating_point():
        return weight
    if weight.ndim < 2:  # a gate that starts at zero would hide what is behind it
        return weight.where(weight != 0, (torch.rand_like(weight) + 1) / 4)
    # Each row is the one before it, shifted by one. All experts are alike, so a near tie between them changes nothing.
    strides = [0 if weight.ndim == 3 and "expert" in name else 1, *[1] * (weight.ndim - 1)]
    numbers = torch.randn(sum(weight.shape)) / math.sqrt(max(weight.shape[-1], 1))
    return StandIn.of(numbers.as_strided(weight.shape, strides))


def _empty(config: Any, trusts_code: bool) -> Any:
    """An image-text model is built whole, since its own forward pass may scale or cap the decoder's logits."""
    has_own_decoder = trusts_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    takes_pictures = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not has_own_decoder
    auto_class: Any = AutoModelForImageTextToText if takes_pictures else AutoModelForCausalLM
    with torch.device("meta"):
        return auto_class.from_config(deepcopy(config), trust_remote_code=trusts_code, **SETTINGS)


def _text_model(model: Any) -> Any:
    """The causal model inside an image-text one, if it has one. Such a wrapper may refuse to run without a picture."""
    decoder = model.get_decoder()
    causal: list[Any] = [module for module in model.modules() if isinstance(module, GenerationMixin)]
    around = (module for module in reversed(causal) if decoder in module.modules() and module.get_output_embeddings())
    return next(around, model)


@contextmanager
def _building(config: Any) -> Iterator[None]:
    transformers_logging.disable_progress_bar()
    try:
        yield
    except (MemoryError, Refusal):
        raise
    except Exception as error:  # each model raises its own kinds
        raise Refusal(f"transformers cannot load this {config.model_type} model: {first_line(error)}") from None
