"""Loads a model as transformers' own modules, runs it, and swaps our kernels into its linear layers."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import disable_progress_bar

from pipeline.backends.protocols import Backend, Batch
from pipeline.core.step import PendingOutputs
from pipeline.errors import Refusal, first_line
from pipeline.models.loading.weights import Weights

ROUTERS = ("gate", "router")  # never rounded: a small error there sends a token to another expert


class Pass(NamedTuple):
    logits: Tensor
    states: Tensor
    output: Any


class Modules:
    """A model's modules. Until `move_to` is called they run on the CPU in float32, exactly as in transformers."""

    def __init__(self, config: Any, weights: Weights, trusts_code: bool) -> None:
        self.device, self.dtype = torch.device("cpu"), torch.float32
        disable_progress_bar()
        try:
            with torch.device("meta"):
                empty = AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=trusts_code)
            self.model, found = type(empty).from_pretrained(
                None,
                config=empty.config,
                state_dict=weights.in_float32(),
                dtype=self.dtype,
                attn_implementation="eager",
                output_loading_info=True,
            )
        except MemoryError:
            raise
        except Exception as error:  # each model raises its own kinds
            raise Refusal(f"transformers cannot load this {config.model_type} model: {first_line(error)}") from None
        if missing := found["missing_keys"]:
            raise Refusal(f"The checkpoint has no weight {min(missing)}, which its config.json calls for.")
        self.model.eval().requires_grad_(False)

    @torch.inference_mode()
    def run(self, outputs: Sequence[int], states: Sequence[int], **inputs: Any) -> Pass:
        """One forward pass, with logits and final states only at these indexes into the flattened batch."""
        found: list[Tensor] = []

        def narrow(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            hidden = arguments[0].flatten(0, -2)
            found.append(hidden[list(states)])
            return hidden[None, list(outputs) or [0]]

        with self.model.get_output_embeddings().register_forward_pre_hook(narrow):
            output = self.model(**inputs)
        return Pass(output.logits[0, : len(outputs)], found[0], output)

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def linears_called(self, tokens: list[int]) -> set[nn.Module]:
        """The linear layers that a pass calls. The model may read the weight of any other, so those must stay."""
        called: set[nn.Module] = set()
        linears = (module for module in self.model.modules() if type(module) in (nn.Linear, Conv1D))
        hooks = [linear.register_forward_pre_hook(lambda module, _: called.add(module)) for linear in linears]
        self.run([0], [], input_ids=self.integers([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return called

    def move_to(self, backend: Backend, linears: set[nn.Module]) -> None:
        with backend.active():
            for module in list(self.model.modules()):
                for name, child in module.named_children():
                    if child in linears:
                        setattr(module, name, _Linear(child, backend, exact=name in ROUTERS))
                        child.weight = None  # frees it now
            self.device, self.dtype = backend.weights.place(self.model)


def submit(backend: Backend, batch: Batch, logits: Tensor, states: Tensor) -> PendingOutputs:
    """End a step with what transformers' modules gave. Either tensor is empty if the step wants none."""
    x, hidden = (backend.ops.from_torch(rows) if len(rows) else None for rows in (logits, states))
    return backend.sampler.submit(batch, x, None, hidden)


class _Linear(nn.Module):
    def __init__(self, original: Any, backend: Backend, exact: bool) -> None:
        super().__init__()
        weight = original.weight.T.contiguous() if isinstance(original, Conv1D) else original.weight
        narrow = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        weight = next((copy for copy in narrow if torch.equal(copy, weight)), weight)  # 16 bits, if that loses nothing
        self._matrix, self._ops = backend.weights.matrix([weight], exact=exact), backend.ops
        self.bias = original.bias  # some models change it between calls
        self.weight = nn.Parameter(torch.empty(0), requires_grad=False)  # some ask it for its type

    def forward(self, x: Tensor) -> Tensor:
        ops = self._ops
        y = ops.to_torch(ops.linear(ops.from_torch(x.reshape(-1, x.shape[-1])), self._matrix)).to(x.device, x.dtype)
        return torch.unflatten(y if self.bias is None else y + self.bias, 0, x.shape[:-1])
