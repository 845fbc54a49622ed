"""The CPU backend: our C++ kernels over NumPy arrays, with float32 activations."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import prefold_native as native

from pipeline.backends.cpu.attention import CpuAttention, CpuCaches, choose_cache_dtype
from pipeline.backends.cpu.encoding import CpuEncoding
from pipeline.backends.cpu.fusion import CpuFusion
from pipeline.backends.cpu.instruction_sets import choose_instruction_set, ordinary_set
from pipeline.backends.cpu.operations import CpuOperations, CpuSampler
from pipeline.backends.cpu.recurrence import CpuRecurrence
from pipeline.backends.cpu.weights import CpuWeightLoader
from pipeline.backends.specs import Attention
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.core.topology import placement_for


class CpuBackend:
    name = "cpu"
    dtype = "float32"
    has_own_memory = False
    peak_flops = 0.0
    memory_bound_rows = 4
    overlap_scheduling = False
    gathers_kv = False
    graphs = None
    pictures = None

    def __init__(self, options: Options, layers: Sequence[Attention]) -> None:
        instruction_set = choose_instruction_set(options.hardware.instruction_set)
        threads = options.hardware.threads or machine.usable_cores()
        self._kernels = kernels = native.Device(threads, instruction_set, *placement_for(threads))
        self._memory_share = options.hardware.memory_share
        self.cache_dtype = choose_cache_dtype(options, layers, kernels.instruction_set)
        self.device = f"cpu ({kernels.instruction_set}, {threads} {'threads' if threads > 1 else 'thread'})"

        model = options.model
        self.weights = CpuWeightLoader(kernels, model.precision, model.short_sums, self.cache_dtype, threads)
        self.arithmetic = f"cpu {ordinary_set(instruction_set)}" + (" short sums" if self.weights.sums_short else "")
        self.ops = CpuOperations(kernels, self.weights.in_integers)
        self.caches = CpuCaches(kernels, self.cache_dtype)
        self.attention = CpuAttention(kernels, self.caches, options.scheduler.share_attention)
        self.recurrence = CpuRecurrence(kernels)
        self.encoding = CpuEncoding(kernels)
        self.sampler = CpuSampler(kernels, self._memory_share)
        self.fusion = CpuFusion(kernels)

    def active(self) -> nullcontext[None]:
        return nullcontext()

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        return int(machine.free_memory() * self._memory_share)

    def kernel_seconds(self) -> dict[str, float]:
        return {kernel: seconds for kernel, seconds in self._kernels.seconds().items() if kernel != "pack"}

    def threaded_seconds(self) -> float:
        return self._kernels.threaded_seconds()

    def close(self) -> None:
        self.caches.kv_caches.clear()
        self.recurrence.pools.clear()
        self.sampler.greedy_heads.clear()
        self.weights.torch_threads.close()
