"""The paged route, for a model whose tokens interact only in attention. It gets our attention and our prefix cache.

We register an attention function with transformers, and tell from its arguments what attention each layer asks for.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from pipeline.backends.positions import positions_by_axis
from pipeline.backends.protocols import Backend
from pipeline.backends.specs import Attention, CacheSpec, KvCacheSpec
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.architecture import Architecture
from pipeline.models.fallback.modules import Modules, Pass, submit
from pipeline.models.layers.rope import no_rope
from pipeline.models.paged import PagedModel

NAME = "prefold"
# Arguments that our attention follows, or that change nothing. Any other must be None or false.
UNDERSTOOD = {
    "scaling",
    "softcap",
    "s_aux",
    "sliding_window",
    "is_causal",
    "position_ids",
    "cache_position",
    "return_dict",
}


class Mask(Tensor):
    """What a layer gets in place of a mask: the rule that would have filled it.

    It has four empty dimensions, so that transformers passes it on as a finished mask.
    """

    sees: Callable[..., Tensor]
    local_size: int | None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__getitem__" and isinstance(args[1], tuple) and all(map(_takes_all, args[1])):
            return args[0]
        if function.__name__ not in ("__get__", "dim"):
            raise NotImplementedError("it applies its attention mask by itself")
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]


class Call(NamedTuple):
    """One layer's call to attention. Its tensors are [tokens, heads, size], padded to one even size."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    arguments: dict[str, Any]


class Layer(NamedTuple):
    """What one call to attention asks for."""

    attention: Attention
    sinks: Tensor | None

    @property
    def cache(self) -> CacheSpec:
        return self.attention.cache


Attend = Callable[[Call], Tensor]
_ATTEND: ContextVar[Attend] = ContextVar("attend")  # not every model passes keywords on to its layers


class PagedDecoder(PagedModel):
    takes_placeholders = False  # transformers' modules need real token ids

    def __init__(self, architecture: Architecture, modules: Modules, layers: list[Layer], backend: Backend) -> None:
        super().__init__(architecture, backend)
        self.layers, self._modules = layers, modules
        with backend.active():
            self._sinks = [None if sinks is None else backend.weights.sinks(sinks) for _, sinks in layers]

    def _execute(self, step: Step) -> PendingOutputs:
        ops, attention = self.backend.ops, self.backend.attention
        batch = attention.prepare(step)
        # The model applies its own RoPE before we see its queries and keys, so our tables rotate nothing.
        kinds = {layer.attention for layer in self.layers}
        ropes = {kind: attention.rope_table(batch, no_rope(kind.cache.head_size)) for kind in kinds}
        plans = {kind: attention.plan(batch, kind) for kind in ropes}
        layers = zip(self._loaded_layers(batch), self._sinks, strict=True)

        def attend(call: Call) -> Tensor:
            ((kind, _), cache), sinks = next(layers)
            qkv = ops.from_torch(torch.cat([call.queries, call.keys, call.values], 1).flatten(1))
            queries = attention.write_kv(cache, qkv, batch, ropes[kind])
            return ops.to_torch(attention.attend(cache, queries, plans[kind], sinks))

        def add_media(table: Any, ids: Any, embedded: Tensor) -> None:
            for at, rows, first, end in step.embeddings:
                embedded[0, at : at + end - first] = ops.to_torch(rows[first:end])

        positions = positions_by_axis(step).T[:, None] if step.mrope_positions else [step.positions]
        with self._modules.model.get_input_embeddings().register_forward_hook(add_media):
            result = run_packed(self._modules, attend, step.tokens, positions, step.logits_indexes, step.state_indexes)
        return submit(self.backend, batch, result.logits, result.states)


def run_packed(
    modules: Modules,
    attend: Attend,
    tokens: Sequence[int],
    positions: Any,
    outputs: Sequence[int],
    states: Sequence[int],
) -> Pass:
    """Run the tokens of many rows as one sequence, with `attend` as each layer's attention.

    `positions` is [1, tokens], or [3, 1, tokens] for multimodal RoPE.
    """
    modules.model.config._attn_implementation = NAME
    token = _ATTEND.set(attend)
    ids, places = modules.integers([tokens]), modules.integers(positions)
    # With a mask of ones, transformers does not look for the rows' edges itself.
    inputs = {"input_ids": ids, "position_ids": places, "attention_mask": torch.ones_like(ids), "use_cache": False}
    try:
        return modules.run(outputs, states, **inputs)
    finally:
        modules.model.config._attn_implementation = "eager"
        _ATTEND.reset(token)


def read_layer(call: Call, context_length: int) -> Layer:
    """The attention that a call asks for. Raises `NotImplementedError` if our kernels do not compute it."""
    for name, value in call.arguments.items():
        if name not in UNDERSTOOD and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"its attention takes {name}")
    if not isinstance(call.mask, Mask) or call.arguments.get("is_causal") is False:
        raise NotImplementedError("it makes its own attention mask")
    _, heads, size = call.queries.shape
    scale, soft_cap = call.arguments["scaling"], call.arguments.get("softcap")
    full = Attention(heads, KvCacheSpec(call.keys.shape[1], size), scale=scale, soft_cap=soft_cap)

    keys, at = torch.arange(context_length), np.array([[0], [1], [context_length // 2], [context_length - 1]])
    first = keys[:1]
    try:
        seen = call.mask.sees(first, first, torch.from_numpy(at), keys).numpy()
    except IndexError:  # the rule looks up a table with an entry for each token of the trial
        raise NotImplementedError("its attention mask depends on the tokens") from None
    for attention in (full, replace(full, window=call.mask.local_size), replace(full, chunk=call.mask.local_size)):
        if np.array_equal(seen, (attention.first_keys(at) <= keys.numpy()) & (keys.numpy() <= at)):
            return Layer(attention, None if (sinks := call.arguments.get("s_aux")) is None else sinks.flatten() + 0)
    raise NotImplementedError("its attention mask is not causal, sliding or chunked")


def _takes_all(index: Any) -> bool:
    return isinstance(index, slice) and not index.start and index.stop is None and index.step is None


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **arguments: Any) -> Any:
    size = -(-max(key.shape[3], value.shape[3]) // 2) * 2
    arguments["scaling"] = float(arguments.get("scaling") or query.shape[3] ** -0.5)
    queries, keys, values = (pad(x[0].transpose(0, 1), (0, size - x.shape[3])) for x in (query, key, value))
    result = _ATTEND.get()(Call(queries, keys, values, attention_mask, arguments))
    return result.reshape(1, *queries.shape)[..., : value.shape[3]].to(query.device, query.dtype).contiguous(), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    mask = torch.empty(0, 0, 0, 0).as_subclass(Mask)
    mask.sees, mask.local_size = mask_function, local_size
    return mask


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
