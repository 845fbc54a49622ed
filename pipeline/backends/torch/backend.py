"""The torch backend, for CUDA. It also runs on a CPU, for the tests."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from pipeline.backends.device.encoding import DeviceEncoding
from pipeline.backends.specs import Attention
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.caches import TorchCaches
from pipeline.backends.torch.detect import open_attention
from pipeline.backends.torch.fused_recurrence import FusedRecurrence
from pipeline.backends.torch.graphs.capture import capture_on
from pipeline.backends.torch.graphs.runner import DecodeGraphs
from pipeline.backends.torch.operations import FusedOperations
from pipeline.backends.torch.peak import peak_flops
from pipeline.backends.torch.pictures import TorchPictures
from pipeline.backends.torch.sampler import TorchSampler
from pipeline.backends.torch.tf32 import without_tf32
from pipeline.backends.torch.trials import AMPERE, Trials
from pipeline.backends.torch.weights import TorchWeightLoader
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.errors import Refusal, first_line


class TorchBackend:
    name = "torch"
    memory_bound_rows = 8
    overlap_scheduling = True
    fusion = None

    def __init__(self, options: Options, layers: Sequence[Attention]) -> None:
        hardware = options.hardware
        self._device, self._memory_share = torch.device(hardware.device or "cuda"), hardware.memory_share
        self.has_own_memory = self._on_gpu = self._device.type == "cuda"
        generation = torch.cuda.get_device_capability(self._device)[0] if self._on_gpu else 0
        has_bfloat16 = generation >= AMPERE or not self._on_gpu
        if hardware.dtype == "bfloat16" and not has_bfloat16:
            raise Refusal("This GPU is older than Ampere, and has no bfloat16. Use hardware.dtype=float16.")
        self.dtype = hardware.dtype or ("bfloat16" if has_bfloat16 else "float16")
        self.cache_dtype = options.cache.dtype or self.dtype
        self.arithmetic = f"torch {self.dtype}"
        if self._on_gpu:
            gpu = torch.cuda.get_device_properties(self._device)
            self.peak_flops = peak_flops((gpu.major, gpu.minor), gpu.multi_processor_count, self.dtype)
        else:
            self.peak_flops = 0.0
            torch.set_num_threads(hardware.threads or machine.usable_cores())

        self.trials = Trials(self._device, hardware.triton)
        xp = TorchArrays(self._device)
        with self.active():
            self.caches = TorchCaches(xp, getattr(torch, self.cache_dtype), self.active)
            self.recurrence = FusedRecurrence(xp, self.dtype, self.trials)
            self.attention = open_attention(xp, self.trials, options, layers, self.dtype, self.cache_dtype)
        self.ops = FusedOperations(xp, self.dtype, self.trials)
        self.weights = TorchWeightLoader(self.ops, options.model.precision, self.trials)
        self.encoding = DeviceEncoding(self.ops, self.active)
        self.pictures = TorchPictures(xp, self.trials, self.active)
        self.sampler = TorchSampler(self.ops, self.active, self.trials)
        self.gathers_kv = self.attention.name != "triton"
        capture = capture_on(self._device) if hardware.cuda_graphs else None
        self.graphs = DecodeGraphs(xp, self.trials, capture) if capture else None
        model = torch.cuda.get_device_name(self._device) if self._on_gpu else "torch"
        self.device = f"{self._device} ({model}, {self.dtype}, {self.attention.name} attention)"

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            on_device = torch.cuda.device(self._device) if self._on_gpu else nullcontext()
            with torch.inference_mode(), without_tf32, on_device:
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError(first_line(error)) from None
            raise

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        if not self._on_gpu:
            return int(machine.free_memory() * self._memory_share)
        gc.collect()  # frees the tensors of an earlier job in this process
        torch.cuda.empty_cache()
        run_profile()  # torch keeps what the largest step took, so what is free after it can be spared
        # The run has one layer of each kind, and another's layout may need more room to be dequantised.
        reserved = self.weights.working_bytes + self.pictures.working_bytes
        return int(max(0, torch.cuda.mem_get_info()[0] - reserved) * self._memory_share)

    def kernel_seconds(self) -> dict[str, float]:
        return {}  # timing a kernel would mean waiting for it

    def threaded_seconds(self) -> float:
        return 0.0

    def close(self) -> None:
        self.sampler.last_tokens = self.graphs = None
