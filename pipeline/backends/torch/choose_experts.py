"""Chooses an MoE layer's kernels: Triton's if they agree with stock PyTorch on it, and otherwise PyTorch's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from pipeline.backends.device.operations import Experts
from pipeline.backends.moe_routing import Router
from pipeline.backends.torch.matrices import DenseWeights, ExpertWeights
from pipeline.backends.torch.operations import FusedOperations
from pipeline.backends.torch.trials import Trials, agree, noise
from pipeline.errors import Refusal, first_line

TRIAL_ROWS = 19
CLOSE_CALL = 1e-3  # a row whose experts change when its logits move by this much may rightly go either way


class ExpertChooser:
    def __init__(self, ops: FusedOperations, trials: Trials) -> None:
        self._stock, self._xp, self._trials, self._dtype = ops.stock, ops.xp, trials, getattr(torch, ops.dtype)

    def router(self, stock: Router) -> Router:
        """The fastest form of a layer's routing."""
        trials, agrees = self._trials, partial(self._routing_agrees, stock)
        passes = trials.tries_triton and trials.passes("Triton's routing", _routing_kind(stock), agrees)
        return self._triton_router(stock) if passes else stock

    def choose(self, experts: Experts) -> Experts:
        """The fastest form of a layer whose products were loaded for stock PyTorch."""
        trials, agrees = self._trials, partial(self._mix_agrees, experts)
        if trials.tries_triton and trials.passes("Triton's product of experts", _kind(experts), agrees):
            return _in_triton(experts)
        return _with_plain_stacks(experts, self._checked)

    def _triton_router(self, router: Router) -> Router:
        from pipeline.backends.torch.kernels.routing import TritonRouter

        return TritonRouter(self._xp, router.routing, router.count)

    def _routing_agrees(self, router: Router) -> bool:
        def shares(router: Router, logits: Tensor) -> Tensor:
            picked, weights = router.route(logits)
            return logits.new_zeros(len(logits), router.count).scatter_(1, picked.long(), weights)

        logits, nudges = noise((2, TRIAL_ROWS, router.count - router.routing.shared), self._xp.device, torch.float32)
        above, below = (shares(router, logits + sign * CLOSE_CALL * nudges) != 0 for sign in (1, -1))
        logits = logits[(above == below).all(1)]
        return not len(logits) or agree(shares(self._triton_router(router), logits), shares(router, logits))

    def _mix_agrees(self, experts: Experts) -> bool:
        from pipeline.backends.torch.kernels.grouped import TritonStack

        fast, plain, routing = _in_triton(experts), _with_plain_stacks(experts, _OneByOne), experts.router.routing
        count, (routed, hidden) = experts.router.count, cast(DenseWeights, experts.router_matrix).tensor.shape
        stacks = (stack.weights for weights in _projections(fast) for stack in weights.stacks)
        heights = {tile.rows for stack in stacks if isinstance(stack, TritonStack) for tile in stack.tiles[:-1]}
        # Few rows, and then just too many for each kind of tile but the last.
        for rows in [3, *(height * count // (routing.per_token + routing.shared) + 1 for height in sorted(heights))]:
            x = noise((rows, hidden), self._xp.device, self._dtype)
            routes = experts.router.route(noise((rows, routed), self._xp.device, torch.float32))
            if experts.is_share:
                routes[0][::2, 0] = count  # of no expert here
            if not agree(self._stock.mix_experts(x, fast, *routes), self._stock.mix_experts(x, plain, *routes)):
                return False
        return True

    def _checked(self, tensor: Tensor) -> DenseWeights:
        stack, xp = DenseWeights(tensor), self._xp
        if any(size % 8 for size in tensor.shape[1:]):
            raise Refusal("Without Triton, experts need sizes that are multiples of 8. Use hardware=cpu.")
        try:
            stack.multiply_members(tensor[0, :8].clone(), xp.arange(8) // 8, xp.arange(len(tensor)))
        except (AttributeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            fix = "Try Triton, a newer torch, or hardware.dtype=bfloat16"
            raise Refusal(
                f"Without Triton, experts need grouped_mm, which fails: {first_line(error)}. {fix}."
            ) from None
        xp.model_is_eager("torch's grouped products of experts may wait for the host")
        return stack


class _OneByOne(DenseWeights):
    """The reference for grouped products in a trial. It waits for the host, but runs where `grouped_mm` does not."""

    def multiply_members(self, x: Tensor, groups: Tensor, members: Tensor) -> Tensor:
        sizes = groups.bincount(minlength=int(members[-1]) + 1).tolist()
        y = x.new_zeros(len(x), self.tensor.shape[1])
        inputs, results = x.split(sizes), y.split(sizes)
        for member, matrix in zip(members.tolist(), self.tensor, strict=True):
            results[member].copy_(inputs[member] @ matrix.T)
        return y


def _in_triton(experts: Experts) -> Experts:
    from pipeline.backends.torch.kernels.experts import mix_experts
    from pipeline.backends.torch.kernels.grouped import TritonStack

    return _with_plain_stacks(experts, TritonStack)._replace(kernel=mix_experts)


def _projections(experts: Experts) -> list[ExpertWeights]:
    return cast(list[ExpertWeights], [experts.gate_up, experts.down])


def _with_plain_stacks(experts: Experts, form: Callable[[Tensor], DenseWeights]) -> Experts:
    gate_up, down = (weights.with_plain_stacks(form) for weights in _projections(experts))
    return experts._replace(gate_up=gate_up, down=down)


def _routing_kind(router: Router) -> tuple[object, ...]:
    """The key of a routing trial. Layers that differ only in their routers' weights share a kernel."""
    routing = router.routing
    vectors = routing.bias, routing.logit_bias, routing.expert_scales
    return router.count, replace(routing, bias=(), logit_bias=(), expert_scales=()), *map(bool, vectors)


def _kind(experts: Experts) -> tuple[object, ...]:
    shapes = tuple(tuple(stack.weights.shape for stack in weights.stacks) for weights in _projections(experts))
    return shapes, experts.activation, bool(experts.biases), *_routing_kind(experts.router)
