"""A multimodal model of transformers with its decoder taken out. Running it shows what the decoder would be given.

That is how we learn a picture's embeddings from the model's own code, and check that nothing else reaches the decoder.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from math import nan
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING, MODEL_MAPPING
from transformers.conversion_mapping import extract_weight_conversions_for_model
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import logging as transformers_logging

from pipeline.errors import NotBuiltIn, Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.weights import Weights

UNDERSTOOD = ("inputs_embeds", "attention_mask", "position_ids", "cache_position")
TRIAL_TOKENS = 9


class _Table(nn.Module):
    """Stands for the embedding table. Every token's embedding is NaN, so any number in its place is a picture's."""

    def __init__(self, original: nn.Embedding) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.empty(0, device="cpu"), persistent=False)
        self.size, self.is_scaled = original.embedding_dim, type(original) is not nn.Embedding

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.new_full((*ids.shape, self.size), nan)


class _Reached(Exception):
    """Ends a forward pass at the decoder, with the arguments of that call."""


def hollow_model(config: Any, weights: Weights | None = None) -> Any:
    """The model, with the weights of its encoders if `weights` are given. The decoder's are never read."""
    whole: Any = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]

    def build(model: Any, *arguments: Any, **settings: Any) -> None:
        whole.__init__(model, *arguments, **settings)
        _take_out_decoder(model)

    # transformers finds how to rename a checkpoint's weights by the name and the module of the class.
    hollow: Any = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    if weights is None:
        with torch.device("meta"):
            model = hollow(deepcopy(config)).eval()
        for module in model.modules():  # some models move their inputs to their first weight's device
            for name, _ in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty(0)))
        return model
    tensors = {stored.name: _Unread(weights, name) for name, stored in weights.tensors.items()}
    config = deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)  # transformers is given floats
    with _quietly():  # or it would list every weight of the decoder as unexpected
        model, report = hollow.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True, use_kernels=False
        )
    if missing := report["missing_keys"]:
        raise Refusal(f"The checkpoint has no weight {min(missing)}, which its config.json calls for.")
    model.get_input_embeddings().weight = nn.Parameter(torch.empty(0))  # by which the decoder tells its type and device
    for linear in (module for module in model.modules() if type(module) is nn.Linear):
        if torch.equal(narrow := linear.weight.data.bfloat16(), linear.weight):  # as most checkpoints store it
            linear.weight.data = narrow
    return model


def decoder_inputs(model: Any, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """The embeddings of a prompt, and its multimodal RoPE positions as [tokens, 3] if it has any.

    Raises `NotBuiltIn`, with a clause that says why, if the decoder is given anything else that we do not give it.
    """
    try:
        model(**inputs, use_cache=False)
    except _Reached as reached:
        arguments, named = reached.args
        return _read_call(model.get_decoder(), arguments, named, inputs)
    raise NotBuiltIn("it never calls its decoder")


def passes_embeddings_on(model: Any) -> bool:
    """Whether the decoder gets the embeddings of text just as the table gives them."""
    table = model.get_input_embeddings()
    given = _noise(table.size)
    with table.register_forward_hook(lambda *_: given.clone()), torch.inference_mode():
        return torch.equal(decoder_inputs(model, _text())[0], given[0])


def wraps_decoder_plainly(config: Any, architecture: Architecture) -> bool:
    """Whether, on text alone, the model is just the decoder of its text config, which `architecture` describes."""
    states, cap = _noise(architecture.hidden_size), architecture.logit_soft_cap
    expected = states * architecture.logit_scale
    expected = cap * (expected / cap).tanh() if cap else expected
    try:
        model = hollow_model(config)
        decoder = model.get_decoder()
        own_class: Any = MODEL_MAPPING[type(config.get_text_config())]
        if type(decoder) is not own_class or not _keeps_names(model) or not passes_embeddings_on(model):
            return False
        decoder.forward = lambda *_, **__: MoeModelOutputWithPast(last_hidden_state=states)
        with torch.inference_mode():
            return torch.allclose(model(**_text(), use_cache=False).logits, expected, atol=1e-4)
    except Exception:  # each model raises its own kinds. The general route will run this one whole
        return False


def _keeps_names(model: Any) -> bool:
    """Whether its checkpoints store the weights within the decoder's layers as the text model's do."""
    own = (extract_weight_conversions_for_model(part) or () for part in (model, model.base_model))
    to_disk = [conversion.reverse_transform() for conversions in own for conversion in reversed(conversions)]
    renamings = [conversion for conversion in to_disk if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in to_disk if isinstance(conversion, WeightConverter)]
    for name in model.taken_out:
        stored, converter = rename_source_key(name, renamings, converters, reverse=True)
        if converter or not stored.endswith(name.partition(".layers.")[2]):
            return False
    return True


def _text() -> dict[str, Tensor]:
    ids = torch.arange(TRIAL_TOKENS)[None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _noise(size: int) -> Tensor:
    return torch.randn(1, TRIAL_TOKENS, size, generator=torch.Generator()) * 10


def _take_out_decoder(model: Any) -> None:
    def stop(*arguments: Any, **named: Any) -> None:
        raise _Reached(arguments, named)

    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if decoder in (model, model.base_model):
        raise NotBuiltIn("its decoder is not a module of its own")
    table, inside = _Table(decoder.get_input_embeddings()), set(decoder.parameters())
    model.taken_out = [name for name, weight in model.named_parameters() if weight in inside]
    for name, module in list(model.named_modules()):
        if module is head:
            model.set_submodule(name, nn.Identity())
    for name, _ in [*decoder.named_children(), *decoder.named_parameters(recurse=False)]:
        setattr(decoder, name, None)
    decoder.embed_tokens, decoder.get_input_embeddings, decoder.forward = table, lambda: table, stop
    model.all_tied_weights_keys = {}


def _read_call(
    decoder: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], inputs: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    parameters = list(inspect.signature(type(decoder).forward).parameters)[1:]
    named = named | dict(zip(parameters, arguments, strict=False))
    for name, value in named.items():
        is_passing_through = name in inputs and name not in parameters
        if name not in UNDERSTOOD and not is_passing_through and any(map(torch.is_tensor, tree_leaves(value))):
            raise NotBuiltIn(f"its decoder takes {name} as well as embeddings")
    embeddings, length = named.get("inputs_embeds"), inputs["input_ids"].shape[1]
    if embeddings is None or embeddings.shape[:2] != (1, length):
        raise NotBuiltIn("its decoder does not get one embedding for each token of the prompt")
    if not all(_is_causal(mask) for mask in tree_leaves(named.get("attention_mask")) if mask is not None):
        raise NotBuiltIn("its decoder gets an attention mask that is not causal")

    positions = named.get("position_ids")
    if positions is not None and positions.ndim == 3 and len(positions) in (3, 4):  # a fourth axis, first, is for masks
        return embeddings[0], positions[-3:, 0].T
    if positions is not None and positions.flatten().tolist() != list(range(length)):
        raise NotBuiltIn("it numbers the positions of its tokens in its own way")
    return embeddings[0], None


def _is_causal(mask: Tensor) -> bool:
    """Whether no token sees a later one. A mask of two dimensions marks padding, and there must be none."""
    if mask.ndim == 2:
        return bool(mask.all())
    return not (mask == 0 if mask.is_floating_point() else mask).triu(1).any()


class _Unread:
    """A weight in the form of a slice of safetensors, which transformers reads only if the model has a place for it."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._weights, self._name = weights, name

    def __getitem__(self, index: Any) -> Tensor:
        return self._weights.read(self._name)[index]


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
