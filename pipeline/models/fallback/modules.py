"""Runs a model as transformers' own modules, and swaps our kernels into its linear layers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.backends.protocols import Backend, Batch
from pipeline.core.step import PendingOutputs
from pipeline.errors import Refusal
from pipeline.models.fallback.experts import PackedExperts, are_fused_experts
from pipeline.models.fallback.stored import StoredWeight

ROUTERS = ("gate", "router")  # never rounded: a small error there sends a token to another expert


class Pass(NamedTuple):
    logits: Tensor
    states: Tensor
    output: Any


class Modules:
    """A model's modules. Until `move_to` is called they run on the CPU in float32, exactly as in transformers."""

    def __init__(self, model: Any, missing: set[str]) -> None:
        """`missing` names the weights that the checkpoint lacks. Those of an encoder do no harm."""
        self.model = model.eval().requires_grad_(False)
        self.device, self.dtype = torch.device("cpu"), torch.float32
        if (head := model.get_output_embeddings()) is None:
            raise Refusal(f"This {model.config.model_type} model has no language-model head, and so no next token.")
        self._hold({*model.get_decoder().modules(), head}, missing)
        self._called = self._modules_called()
        self._hold(self._called, missing)

    @torch.inference_mode()
    def run(self, outputs: Sequence[int], states: Sequence[int], **inputs: Any) -> Pass:
        """One forward pass, with logits and final states only at these indexes into the flattened batch."""
        found: list[Tensor] = []

        def narrow(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            hidden = arguments[0].flatten(0, -2)
            if len(hidden) != inputs["input_ids"].numel():
                raise NotImplementedError("its head does not give one prediction for each token")
            found.append(hidden[list(states)])
            return hidden[None, list(outputs) or [0]]

        with self.model.get_output_embeddings().register_forward_pre_hook(narrow):
            output = self.model(**inputs)
        return Pass(output.logits[0, : len(outputs)], found[0], output)

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def move_to(self, backend: Backend) -> None:
        """Pack the linear layers that a pass calls. The model may read the weight of any other, so those must stay."""
        with backend.active():
            for module in list(self.model.modules()):
                if backend.name == "cpu" and module in self._called and are_fused_experts(module):
                    module.forward = PackedExperts(module, backend)
                for name, child in module.named_children():
                    if child in self._called and type(child) in (nn.Linear, Conv1D):
                        setattr(module, name, _Linear(child, backend, exact=name in ROUTERS))
                        child.weight = None  # frees it now
            self.device, self.dtype = backend.weights.place(nn.Module())
            stays_stored = (self.device.type, self.dtype) == ("cpu", torch.float32)
            plain: dict[Tensor, nn.Parameter] = {}  # tied weights stay one
            for module, name, weight in self._stored_weights():
                delattr(module, name)
                if stays_stored or not weight.is_held:
                    vars(module)[name] = weight  # no longer a parameter, so `place` will not widen it
                else:
                    setattr(module, name, plain.setdefault(weight, nn.Parameter(weight.read(), requires_grad=False)))
            plain.clear()
            backend.weights.place(self.model)
            if not stays_stored:
                self.model.set_experts_implementation(None)  # transformers' own choice

    def _modules_called(self) -> set[nn.Module]:
        called: set[nn.Module] = set()
        hooks = [
            module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in self.model.modules()
        ]
        self.run([0], [], input_ids=self.integers([[1, 2, 3]]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return called

    def _hold(self, modules: set[nn.Module], missing: set[str]) -> None:
        """Read these modules' weights. The largest come first, since each is in memory twice for a moment."""
        lacking = (name for name in missing if self.model.get_submodule(name.rpartition(".")[0]) in modules)
        if first := min(lacking, default=None):
            raise Refusal(f"The checkpoint has no weight {first}, which its config.json calls for.")
        for module, name, weight in sorted(self._stored_weights(), key=lambda entry: -entry[2].numel()):
            if module not in modules:
                continue
            if not isinstance(weight, nn.Parameter):
                setattr(module, name, weight.widened())
            elif weight.ndim < 2:
                setattr(module, name, nn.Parameter(weight.widened(), requires_grad=False))
            else:
                weight.hold()

    def _stored_weights(self) -> Iterator[tuple[nn.Module, str, StoredWeight]]:
        for module in self.model.modules():
            tensors = [
                *module.named_parameters(recurse=False, remove_duplicate=False),
                *module.named_buffers(recurse=False),
            ]
            yield from ((module, name, tensor) for name, tensor in tensors if isinstance(tensor, StoredWeight))


def submit(backend: Backend, batch: Batch, logits: Tensor, states: Tensor) -> PendingOutputs:
    """End a step with what transformers' modules gave. Either tensor is empty if the step wants none."""
    x, hidden = (backend.ops.from_torch(rows) if len(rows) else None for rows in (logits, states))
    return backend.sampler.submit(batch, x, None, hidden)


class _Linear(nn.Module):
    def __init__(self, original: Any, backend: Backend, exact: bool) -> None:
        super().__init__()
        weight = original.weight.read() if isinstance(original.weight, StoredWeight) else original.weight
        weight = (weight.T if isinstance(original, Conv1D) else weight).contiguous()
        if weight.dtype == torch.float32:
            narrow = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
            weight = next((copy for copy in narrow if torch.equal(copy, weight)), weight)  # if that loses nothing
        self._matrix, self._ops = backend.weights.matrix([weight], exact=exact), backend.ops
        self.bias = original.bias  # some models change it between calls
        self.weight = nn.Parameter(torch.empty(0), requires_grad=False)  # some ask it for its type

    def forward(self, x: Tensor) -> Tensor:
        ops = self._ops
        y = ops.to_torch(ops.linear(ops.from_torch(x.reshape(-1, x.shape[-1])), self._matrix)).to(x.device, x.dtype)
        return torch.unflatten(y if self.bias is None else y + self.bias, 0, x.shape[:-1])
