import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.device.backend import Batch, DeviceBackend, Matrix, Norm, Pool, move_modules
from pipeline.backends.device.blocks import Plan
from pipeline.backends.protocol import Attention, Rope
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.detect import choose_attention, shape_of
from pipeline.backends.torch.stock import StockAttention
from pipeline.backends.torch.transfers import Staged, Transfers
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.core.step import KvRows
from pipeline.errors import Refusal, first_line


class TorchBackend(DeviceBackend):
    name = "torch"
    reads_quantised = False

    def __init__(self, options: Options, layers: Sequence[Attention]) -> None:
        hardware = options.hardware
        self._device = torch.device(hardware.device or "cuda")
        self._on_gpu = self._device.type == "cuda"
        generation = torch.cuda.get_device_capability(self._device)[0] if self._on_gpu else 0
        has_bfloat16 = generation >= 8 or not self._on_gpu
        if hardware.dtype == "bfloat16" and not has_bfloat16:
            raise Refusal("This GPU is older than Ampere, and has no bfloat16. Use hardware.dtype=float16.")
        arrays = TorchArrays(self._device)
        super().__init__(options, arrays, hardware.dtype or ("bfloat16" if has_bfloat16 else "float16"))
        self._type: torch.dtype = getattr(torch, self.dtype)
        if not self._on_gpu:
            torch.set_num_threads(hardware.threads or machine.usable_cores())

        self.has_own_memory = self._on_gpu
        with self.active():
            self._transfers = Transfers(self._device)
            self._attention: Any = choose_attention(arrays, generation, self._type, layers, hardware.attention)
        self._stock, self._tried_shapes = StockAttention(arrays), {shape_of(each) for each in layers if not each.latent}
        model = torch.cuda.get_device_name(self._device) if self._on_gpu else "torch"
        self.device = f"{self._device} ({model}, {self.dtype}, {self._attention.name} attention)"

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), torch.cuda.device(self._device) if self._on_gpu else nullcontext():
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(first_line(error)) from None
            raise

    def close(self) -> None:
        self._last_tokens = None

    def table(self, weight: Tensor, tied_to: Matrix | None = None) -> Tensor:
        return tied_to.weights if tied_to else self._stacked([weight])

    def matrix(
        self, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), gated: bool = False, exact: bool = False
    ) -> Matrix:
        weights = self._stacked(parts)
        return Matrix(weights, len(weights), self._stacked(biases) if biases else None, gated)

    def router(self, weight: Tensor) -> Matrix:
        return Matrix(weight.to(self._device, torch.float32, copy=True), len(weight), None, False, is_wide=True)

    def experts(self, weights: Iterable[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        pairs = [(self._stacked([gate, up]), self._stacked([down])) for gate, up, down in weights]
        gate_up, down = (torch.stack(each) for each in zip(*pairs, strict=True))
        if any(size % 8 for size in down.shape[1:]):
            raise Refusal("torch's grouped products need experts whose sizes are multiples of 8. Use hardware=cpu.")
        try:
            self._multiply_groups(gate_up[0, :8].clone(), gate_up, self._xp.arange(8) // 8)
        except (AttributeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            mend = "Try a newer torch, or hardware.dtype=bfloat16"
            raise Refusal(f"Experts need torch's grouped_mm, which fails here: {first_line(error)}. {mend}.") from None
        return gate_up, down

    def head_matrices(self, weights: Tensor) -> Tensor:
        return self._stacked([weights])

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        return Norm(self._stacked([weight]), epsilon, None if bias is None else self._stacked([bias]))

    def place(self, modules: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
        return move_modules(modules, self._device, self.dtype)

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._type)

    def tensor(self, x: Tensor) -> Tensor:
        return x

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        if not self._on_gpu:
            return int(machine.free_memory() * self._memory_share)
        gc.collect()  # an earlier job in this process
        torch.cuda.empty_cache()
        run_profile()  # torch keeps what the largest step took, so what is free after it can be spared
        return int(torch.cuda.mem_get_info()[0] * self._memory_share)

    def layer_cache(self, attention: Attention, slots: int) -> Pool:
        # Not zeroed: attention reads only slots that were written, for its padding too.
        shape = (slots, *attention.row_shape)
        return Pool(attention, torch.empty(shape, dtype=getattr(torch, self.cache_dtype), device=self._device))

    def read_kv(self, caches: Sequence[Pool], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        index = self._xp.upload(np.array(slots, np.int64))
        return self._transfers.download([cache.rows[index] for cache in caches])

    def stage_kv(self, rows: KvRows) -> Staged:
        with self.active():
            return self._transfers.stage(rows)

    def load_kv(self, cache: Pool, batch: Batch, staged: Staged) -> None:
        rows = self._transfers.receive(staged).view(cache.rows.dtype)
        cache.rows.index_copy_(0, batch.loaded, rows.view(-1, *cache.rows.shape[1:]))

    def embed(self, table: Tensor, batch: Batch) -> Tensor:
        return table[batch.tokens]

    def gelu(self, x: Tensor) -> Tensor:
        return torch.nn.functional.gelu(x)

    def _stacked(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.to(self._device, self._type) for part in parts])

    def _multiply(self, x: Tensor, weights: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, weights)

    def _multiply_groups(self, x: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
        ends = torch.searchsorted(groups, self._xp.arange(len(weights)), right=True, out_int32=True)
        return torch.nn.functional.grouped_mm(x, weights.transpose(1, 2), offs=ends)

    def _rotation(self, positions: Tensor, rotary: Rope) -> tuple[Tensor, Tensor]:
        # A head's first half turns the other way, which leaves its cosines alone and negates its sines.
        half = positions[:, None] * self._xp.upload(np.array(rotary.frequencies, np.float32))
        angles = torch.cat([-half, half], 2)
        return (angles.cos() * rotary.scale).to(self._type), (angles.sin() * rotary.scale).to(self._type)

    def _rotate(self, heads: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        cosines, sines = rotation
        return torch.addcmul(heads * cosines, heads.roll(heads.shape[2] // 2, 2), sines)

    def _store(self, cache: Pool, rows: Tensor, batch: Batch) -> None:
        cache.rows.index_copy_(0, batch.slots, rows)
        if batch.copies:
            cache.rows.index_copy_(0, batch.copies[1], cache.rows[batch.copies[0]])

    def _plan(self, batch: Batch, attention: Attention) -> Any:
        is_usual = shape_of(attention) in self._tried_shapes and not batch.step.bidirectional
        return (self._attention if is_usual else self._stock).plan(batch.queries, attention, self._share_attention)

    def _attend(self, cache: Pool, queries: Tensor, plan: Any) -> Tensor:
        kernel = self._stock if isinstance(plan, Plan) else self._attention
        return kernel.attend(cache.rows, queries, plan)

    def _launch(self, results: list[Tensor]) -> None:
        """torch has queued each operation already."""
