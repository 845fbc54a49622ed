"""Runs transformers' fused experts with our kernels, so that they need not be widened at each step."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.backends.protocols import Backend, Matrix
from pipeline.models.fallback.stored import StoredWeight


def are_fused_experts(module: nn.Module) -> bool:
    """Whether the module has transformers' common form for experts, which these attributes describe."""
    is_described = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))
    return is_described and isinstance(getattr(module, "down_proj", None), StoredWeight)


class PackedExperts:
    """Takes the place of such a module's `forward`, and of its matrices. They are never rounded."""

    def __init__(self, module: Any, backend: Backend) -> None:
        self._module, self._backend = module, backend
        self._names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        self._matrices = {name: self._pack(name) for name in self._names}

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, (up, down), total = self._module, self._names, torch.zeros_like(hidden_states)
        activate = module._apply_gate if module.has_gate else module.act_fn
        for expert in top_k_index.unique().tolist():
            if expert >= len(self._matrices[down]):  # a router's way to pick none
                continue
            rows, ranks = torch.where(top_k_index == expert)
            y = self._project(down, expert, activate(self._project(up, expert, hidden_states[rows])))
            if getattr(module, "has_post_expert_norm", False):
                y = module._apply_post_expert_norm(y, torch.full_like(rows, expert))
            total.index_add_(0, rows, y * top_k_weights[rows, ranks, None])
        return total

    def _pack(self, name: str) -> list[Matrix]:
        stack = getattr(self._module, name).read()
        setattr(self._module, name, None)  # so that it is freed on return
        matrices = stack.transpose(1, 2) if self._module.is_transposed else stack
        return [self._backend.weights.matrix([matrix.contiguous()], exact=True) for matrix in matrices]

    def _project(self, name: str, expert: int, x: Tensor) -> Tensor:
        ops = self._backend.ops
        y = ops.to_torch(ops.linear(ops.from_torch(x), self._matrices[name][expert]))
        return y.add_(getattr(self._module, f"{name}_bias")[expert]) if self._module.has_bias else y
