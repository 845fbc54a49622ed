from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from pipeline.backends.bridge import to_mlx, to_torch
from pipeline.backends.device.backend import Batch, DeviceBackend, Matrix, Norm, move_modules
from pipeline.backends.device.blocks import Plan, plan_blocks
from pipeline.backends.mlx.arrays import MlxArrays
from pipeline.backends.mlx.pool import MlxPool
from pipeline.backends.mlx.weights import Weights, grouped, stacked
from pipeline.backends.protocol import Attention, Rope, Weight
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.core.step import KvRows, Step

# Steps differ in shape, so MLX would otherwise keep freed buffers of every size until memory ran out.
SPARE_BUFFERS_SHARE = 0.1
ALLOCATION_FAILURES = ("malloc", "Insufficient Memory")


class MlxBackend(DeviceBackend):
    name = "mlx"
    reads_quantised = True

    def __init__(self, options: Options) -> None:
        wanted = "gpu" if options.hardware.backend == "metal" else options.hardware.device
        self._device = mx.Device(getattr(mx, wanted)) if wanted else mx.default_device()
        on_gpu = self._device.type == mx.gpu
        super().__init__(options, MlxArrays(), options.hardware.dtype or ("bfloat16" if on_gpu else "float32"))
        self._type = getattr(mx, self.dtype)
        self._precision = options.model.precision
        self._pools: list[MlxPool] = []
        self._running: list[mx.array] = []
        self._limits = ExitStack()
        info = mx.device_info(self._device)
        self._working_set = int(info.get("max_recommended_working_set_size", 0))  # only Metal has one
        kind = ("metal" if self._working_set else "gpu") if on_gpu else "cpu"
        self.device = f"{kind} ({info.get('device_name', 'unknown')}, MLX, {self.dtype})"

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            # Recent GPUs would otherwise round the inputs of a float32 product to 10 bits.
            with mx.stream(self._device), mx.config.scoped_update(MLX_ENABLE_TF32=0):
                yield
        except RuntimeError as error:
            if any(words in str(error) for words in ALLOCATION_FAILURES):
                raise MemoryError(str(error)) from None
            raise

    def close(self) -> None:
        with self._limits, suppress(RuntimeError):  # the step's own outcome reports a failure
            mx.eval(self._running)
            self._pools, self._running = [], []

    def table(self, weight: Weight, tied_to: Matrix | None = None) -> Weights:
        if tied_to and self._precision == "full":
            return tied_to.weights[0]  # type: ignore[no-any-return]
        table = Weights.load(weight, self._type)
        mx.eval(table.arrays)
        return table

    def matrix(
        self, parts: Sequence[Weight], biases: Sequence[Tensor] = (), gated: bool = False, exact: bool = False
    ) -> Matrix:
        weights = stacked([Weights.load(part, self._type, "full" if exact else self._precision) for part in parts])
        bias = mx.concatenate([to_mlx(bias).astype(self._type) for bias in biases]) if biases else None
        mx.eval([each.arrays for each in weights], bias)
        return Matrix(weights, sum(each.arrays[0].shape[0] for each in weights), bias, gated)

    def router(self, weight: Tensor) -> Matrix:
        weights = Weights.load(weight, mx.float32)
        mx.eval(weights.arrays)
        return Matrix([weights], len(weight), None, False, is_wide=True)

    def experts(self, weights: Iterable[tuple[Tensor, Tensor, Tensor]]) -> tuple[Weights, Weights]:
        pairs = [(self.matrix([gate, up]).weights[0], self.matrix([down]).weights[0]) for gate, up, down in weights]
        gate_up, down = (grouped(each) for each in zip(*pairs, strict=True))
        mx.eval(gate_up.arrays, down.arrays)
        return gate_up, down

    def head_matrices(self, weights: Tensor) -> mx.array:
        return self.rows(weights)

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        return Norm(self.rows(weight), epsilon, None if bias is None else self.rows(bias))

    def place(self, modules: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
        """They stay in torch: on the same GPU where torch can reach that, and else on the CPU."""
        if self._working_set and torch.backends.mps.is_available():
            return move_modules(modules, torch.device("mps"), self.dtype)
        return move_modules(modules, torch.device("cpu"), "float32")

    def rows(self, tensor: Tensor) -> mx.array:
        rows: mx.array = to_mlx(tensor).astype(self._type)
        mx.eval(rows)
        return rows

    def tensor(self, x: mx.array) -> Tensor:
        tensor: Tensor = to_torch(x)
        return tensor

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        mx.clear_cache()
        free = machine.free_memory()
        if self._working_set:
            free = min(free, self._working_set - mx.get_active_memory())
        return int(free * self._memory_share)

    def layer_cache(self, attention: Attention, slots: int) -> MlxPool:
        if not self._pools:
            self._limit_memory()
        empty = mx.zeros((0, *attention.row_shape), getattr(mx, self.cache_dtype))
        mx.eval(empty)  # a lazy array belongs to the thread that made it
        self._pools.append(MlxPool(attention, empty, slots))
        return self._pools[-1]

    def read_kv(self, caches: Sequence[MlxPool], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        """At once: a gather that is still pending would make the next step copy the pool."""
        index = mx.array(list(slots))
        taken = [cache.rows[index].flatten(1).view(mx.uint8) for cache in caches]
        mx.eval(taken)
        layers = [np.array(each) for each in taken]
        return lambda: layers

    def stage_kv(self, rows: KvRows) -> KvRows:
        return rows  # MLX's streams belong to threads, and the device reads the host's memory

    def load_kv(self, cache: MlxPool, batch: Batch, staged: KvRows) -> None:
        rows = mx.array(staged).view(cache.rows.dtype).reshape(-1, *cache.rows.shape[1:])
        assert batch.loaded is not None
        cache.store(batch.loaded, rows, None)

    def batch(self, step: Step, rotary: Rope) -> Batch:
        slots = (max(step.pages) + 1) * step.page_size
        for pool in self._pools:
            pool.grow(slots)
        return super().batch(step, rotary)

    def embed(self, table: Weights, batch: Batch) -> mx.array:
        return table.rows(batch.tokens).astype(self._type)

    def gelu(self, x: mx.array) -> mx.array:
        return x * (1 + mx.erf(x * 0.5**0.5)) / 2

    def _limit_memory(self) -> None:
        """MLX's limits belong to the process, so `close` puts them back."""
        if self._working_set:  # wired memory is never swapped out or compressed between steps
            self._limits.callback(mx.set_wired_limit, mx.set_wired_limit(self._working_set))
        spare = int((self._working_set or machine.free_memory()) * SPARE_BUFFERS_SHARE)
        self._limits.callback(mx.set_cache_limit, mx.set_cache_limit(spare))

    def _multiply(self, x: mx.array, weights: list[Weights]) -> mx.array:
        return mx.concatenate([each.multiply(x) for each in weights], 1)

    def _multiply_groups(self, x: mx.array, weights: Weights, groups: mx.array) -> mx.array:
        wide = x if self._device.type == mx.gpu else x.astype(mx.float32)  # the CPU has no other grouped product
        return weights.multiply_groups(wide, groups).astype(x.dtype)

    def _rotation(self, positions: mx.array, rotary: Rope) -> Callable[[mx.array], mx.array]:
        frequencies = mx.array(list(rotary.frequencies))
        if positions.shape[1] > 1:  # the fast operation has one axis
            angles = positions[:, None] * frequencies
            cosines, sines = ((turn(angles) * rotary.scale).astype(self._type) for turn in (mx.cos, mx.sin))

            def by_axis(heads: mx.array) -> mx.array:
                first, second = mx.split(heads, 2, axis=2)
                return mx.concatenate([first * cosines - second * sines, second * cosines + first * sines], 2)

            return by_axis

        # Each token is a sequence of one, with an offset of its own.
        rope = partial(
            mx.fast.rope, traditional=False, base=None, scale=1.0, offset=positions[:, 0], freqs=1 / frequencies
        )

        def fast(heads: mx.array) -> mx.array:
            rotated = rope(heads[:, :, None], heads.shape[2]).squeeze(2)
            return rotated if rotary.scale == 1 else rotated * rotary.scale

        return fast if any(rotary.frequencies) else lambda heads: heads

    def _rotate(self, heads: mx.array, rotation: Callable[[mx.array], mx.array]) -> mx.array:
        return rotation(heads)

    def _store(self, cache: MlxPool, rows: mx.array, batch: Batch) -> None:
        cache.store(batch.slots, rows, batch.copies)

    def _plan(self, batch: Batch, attention: Attention) -> Plan:
        plan = plan_blocks(self._xp, batch.queries, attention, self._share_attention)
        slots = [call.keys for call in plan.calls]
        if batch.copies:  # they are not made yet, so read their sources
            sources = mx.arange(self._pools[0].rows.shape[0])
            sources[batch.copies[1]] = batch.copies[0]
            slots = [sources[each] for each in slots]
        heads = slots if attention.latent else [MlxPool.heads_of(each, attention.key_heads) for each in slots]
        return Plan([call._replace(keys=keys) for call, keys in zip(plan.calls, heads, strict=True)], plan.places)

    def _attend(self, cache: Any, queries: mx.array, plan: Plan) -> mx.array:
        results = []
        for call in plan.calls:
            keys, values = cache.gather(call.keys).astype(self._type)
            result = mx.fast.scaled_dot_product_attention(
                queries[call.queries].swapaxes(1, 2), keys, values, scale=queries.shape[2] ** -0.5, mask=call.mask
            )
            results.append(result.swapaxes(1, 2).flatten(0, 1))
        return mx.concatenate(results)[plan.places]

    def _launch(self, results: list[mx.array]) -> None:
        mx.synchronize()  # see pool.py
        stored = (array for pool in self._pools for array in (pool.rows, *(pool.postponed or ())))
        mx.async_eval(results, list(stored))
        self._running = results
