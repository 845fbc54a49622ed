"""Refuses a model that cannot fit in memory. Past a container's limit the system would kill the job without a word."""

import math
import re

import torch

from pipeline.backends.protocols import Backend
from pipeline.core import machine
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint

ROUNDED_BYTES = {"int16": 2.0, "int8": 1 + 1 / 16, "int4": 1 / 2 + 1 / 16}  # for a weight and its share of a scale
DECODER = ("model.", "lm_head.")
EMBEDDING = "model.embed_tokens.weight"
TABLES = (EMBEDDING, "model.embed_tokens_per_layer.weight")
LAYER = re.compile(r"model\.layers\.(\d+)\.")
MEDIA_PARTS = re.compile("vision|visual|image|video|audio|vq_?model|projector")
DRAFT_HEADS = re.compile(r"\bmtp")  # for multi-token prediction. They are loaded only to speculate


def check_fits(
    checkpoint: Checkpoint,
    backend: Backend,
    precision: str,
    with_encoder: bool,
    head_parameters: int = 0,
    ranks: int = 1,
) -> None:
    """Refuse a model whose weights cannot fit in the host's memory.

    `head_parameters` counts those of a draft head. `ranks` divide the experts, and on a CPU share one memory.
    """
    if backend.has_own_memory and not checkpoint.architecture.is_fallback:
        return  # a full GPU raises an error of its own

    def needed_at(precision: str) -> int:
        model = ranks * loaded_bytes(checkpoint, backend, precision, with_encoder, ranks)
        return model + draft_head_bytes(head_parameters, checkpoint, precision)

    needed, room = needed_at(precision), machine.headroom()
    if needed > room.size:
        fix = "Use a smaller model, or allow the job more memory."
        if not checkpoint.is_quantised and not checkpoint.architecture.is_fallback and precision != "int4":
            lower = "int4" if precision == "int8" else "int8"
            size = machine.format_bytes(needed_at(lower))
            fix += f" With model.precision={lower} it needs about {size}."
        raise Refusal(
            f"{checkpoint.name} needs about {machine.format_bytes(needed)} for its weights, and {room}. {fix}"
        )


def loaded_bytes(checkpoint: Checkpoint, backend: Backend, precision: str, with_encoder: bool, ranks: int = 1) -> int:
    """What the weights take on each of `ranks` that divide the experts. It errs low, to refuse no model that fits."""
    architecture, tensors = checkpoint.architecture, checkpoint.weights.tensors
    if architecture.is_fallback:
        return _general_route_bytes(checkpoint, precision, with_encoder)

    total, stacks = 0.0, architecture.names.fused_experts
    for name, tensor in tensors.items():
        if not (with_encoder or name.startswith(DECODER)) or DRAFT_HEADS.search(name):
            continue
        if (layer := LAYER.match(name)) and 0 < len(architecture.layers) <= int(layer[1]):  # a draft head too
            continue
        holders = ranks if ".experts." in name or name.endswith(stacks) else 1
        if tensor.dtype is None:  # quantised, and held as it is
            total += tensor.nbytes / holders
            continue
        count, width = math.prod(tensor.shape), tensor.dtype.itemsize
        if backend.name != "cpu":
            width = getattr(torch, backend.dtype).itemsize
        matrix_bytes = count * ROUNDED_BYTES.get(precision, width)
        if name not in TABLES:
            total += matrix_bytes / holders
            continue
        total += count * width  # a table is never rounded
        is_head_too = name == EMBEDDING and architecture.tied_head and "lm_head.weight" not in tensors
        if is_head_too and (backend.name == "cpu" or precision != "full"):  # else the two share their memory
            total += matrix_bytes
    return int(total)


def draft_head_bytes(parameters: int, checkpoint: Checkpoint, precision: str) -> int:
    """What the weights of a draft head take. It errs low, as `loaded_bytes` does."""
    return int(parameters * ROUNDED_BYTES.get("int4" if checkpoint.is_quantised else precision, 2))


def _general_route_bytes(checkpoint: Checkpoint, precision: str, with_encoder: bool) -> int:
    """The weights' size on the general route, whose trial holds them as stored even if they are rounded later."""
    architecture, stored = checkpoint.architecture, checkpoint.weights.tensors.values()
    used = [tensor for tensor in stored if not DRAFT_HEADS.search(tensor.name)]
    used = [tensor for tensor in used if with_encoder or not MEDIA_PARTS.search(tensor.name)]
    sizes = [tensor.nbytes for tensor in used]
    table = (architecture.vocabulary_size, architecture.hidden_size)
    tables = [size for size, tensor in zip(sizes, used, strict=True) if tensor.shape == table]
    is_packed_too = len(tables) == 1 and precision == "full"  # a tied head is a packed copy of the one table
    return sum(sizes) + (tables[0] if is_packed_too else 0)
