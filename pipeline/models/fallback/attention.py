"""The attention function that transformers calls for us, and what it learns of each layer."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from pipeline.backends.protocol import Attention
from pipeline.models.fallback.modules import Modules, Pass

NAME = "prefold"
# Arguments that leave the result as we compute it. Any other must be None or false.
UNDERSTOOD = {"position_ids", "cache_position", "scaling", "sliding_window", "is_causal", "return_dict"}


class Mask(NamedTuple):
    """In place of a tensor: the rule that would have filled it."""

    sees: Callable[..., Tensor]
    local_size: int | None


class Call(NamedTuple):
    """One layer's. Its tensors are [tokens, heads, size], padded to one even size."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    arguments: dict[str, Any]


Attend = Callable[[Call], Tensor]
_ATTEND: ContextVar[Attend] = ContextVar("attend")  # not every model passes keywords on to its layers


def run_packed(
    modules: Modules, attend: Attend, tokens: list[int], positions: list[int], outputs: list[int], states: list[int]
) -> Pass:
    """The tokens of many rows as one sequence, with `attend` in each layer."""
    modules.model.config._attn_implementation = NAME
    token = _ATTEND.set(attend)
    ids, places = modules.integers([tokens]), modules.integers([positions])
    # With a mask of ones, transformers does not look for the rows' edges itself.
    inputs = {"input_ids": ids, "position_ids": places, "attention_mask": torch.ones_like(ids), "use_cache": False}
    try:
        return modules.run(outputs, states, **inputs)
    finally:
        modules.model.config._attn_implementation = "eager"
        _ATTEND.reset(token)


def read_attention(call: Call, context_length: int) -> Attention:
    """Raises `NotImplementedError` for attention that our kernels do not compute."""
    for name, value in call.arguments.items():
        if name not in UNDERSTOOD and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"its attention takes {name}")
    if not isinstance(call.mask, Mask) or call.arguments.get("is_causal") is False:
        raise NotImplementedError("it makes its own attention mask")
    _, heads, size = call.queries.shape
    whole, local = Attention(heads, call.keys.shape[1], size, scale=call.arguments["scaling"]), call.mask.local_size

    keys, at = torch.arange(context_length), np.array([[0], [1], [context_length // 2], [context_length - 1]])
    first = keys[:1]
    seen = call.mask.sees(first, first, torch.from_numpy(at), keys).numpy()
    for attention in (whole, replace(whole, window=local), replace(whole, chunk=local)):
        if np.array_equal(seen, (attention.first_keys(at) <= keys.numpy()) & (keys.numpy() <= at)):
            return attention
    raise NotImplementedError("its attention mask is not causal, sliding or chunked")


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any) -> Any:
    size = -(-max(key.shape[3], value.shape[3]) // 2) * 2
    arguments["scaling"] = float(arguments.get("scaling") or query.shape[3] ** -0.5)
    padded = (pad(each[0].transpose(0, 1), (0, size - each.shape[3])) for each in (query, key, value))
    queries, keys, values = padded
    result = _ATTEND.get()(Call(queries, keys, values, attention_mask, arguments))
    return result.reshape(1, *queries.shape)[..., : value.shape[3]].to(query.device, query.dtype).contiguous(), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
