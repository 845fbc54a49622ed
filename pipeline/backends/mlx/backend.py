"""The MLX backend, for Metal. It also runs on a CPU, for the tests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from pipeline.backends.device.encoding import DeviceEncoding
from pipeline.backends.device.sampler import DeviceSampler
from pipeline.backends.mlx.arrays import MlxArrays
from pipeline.backends.mlx.attention import MlxAttention
from pipeline.backends.mlx.caches import MlxCaches
from pipeline.backends.mlx.fusion import Fusion
from pipeline.backends.mlx.operations import MlxOperations
from pipeline.backends.mlx.recurrence import MlxRecurrence
from pipeline.backends.mlx.stream import StepStream
from pipeline.backends.mlx.trials import Trials
from pipeline.backends.mlx.weights import MlxWeightLoader
from pipeline.core import machine
from pipeline.core.options import Options

ALLOCATION_FAILURES = ("malloc", "Insufficient Memory")


class MlxBackend:
    name = "mlx"
    has_own_memory = False
    peak_flops = 0.0
    memory_bound_rows = 8
    overlap_scheduling = True
    gathers_kv = True
    graphs = None
    fusion = None
    pictures = None

    def __init__(self, options: Options) -> None:
        wanted = "gpu" if options.hardware.backend == "metal" else options.hardware.device
        device = mx.Device(getattr(mx, wanted)) if wanted else mx.default_device()
        self._memory_share = options.hardware.memory_share
        on_gpu, info = device.type == mx.gpu, mx.device_info(device)
        self._working_set = int(info.get("max_recommended_working_set_size", 0))  # only Metal has one
        self.dtype = options.hardware.dtype or ("bfloat16" if on_gpu else "float32")
        self.cache_dtype = options.cache.dtype or self.dtype
        self.arithmetic = f"mlx {self.dtype}"
        kind = ("metal" if self._working_set else "gpu") if on_gpu else "cpu"
        self.device = f"{kind} ({info.get('device_name', 'unknown')}, MLX, {self.dtype})"

        self.caches = MlxCaches(self.cache_dtype, self._working_set)
        self.trials = Trials(are_needed=on_gpu)
        self._stream = StepStream(device, self.trials)
        # On a CPU, MLX would need a C++ compiler for each kernel.
        xp = MlxArrays(self._stream, Fusion(self.trials, is_on=on_gpu), self._writes)
        self.weights = MlxWeightLoader(xp, self.dtype, options.model.precision, on_gpu, bool(self._working_set))
        self.ops = MlxOperations(xp, self.dtype)
        self.attention = MlxAttention(self.ops, self.caches, options.scheduler.share_attention, self.trials)
        self.recurrence = MlxRecurrence(xp, self.dtype)
        self.encoding = DeviceEncoding(self.ops, self.active)
        self.sampler = DeviceSampler(self.ops, self.active)

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self._stream.entered():
                yield
        except RuntimeError as error:
            if any(words in str(error) for words in ALLOCATION_FAILURES):
                raise MemoryError(str(error)) from None
            raise

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        mx.clear_cache()
        free = machine.free_memory()
        if self._working_set:
            free = min(free, self._working_set - mx.get_active_memory())
        return int(free * self._memory_share)

    def kernel_seconds(self) -> dict[str, float]:
        return {}  # timing a kernel would mean waiting for it

    def threaded_seconds(self) -> float:
        return 0.0

    def close(self) -> None:
        self._stream.close()
        self.recurrence.pools.clear()
        self.caches.close()

    def _writes(self) -> list[mx.array]:
        return self.caches.writes() + self.recurrence.writes()
