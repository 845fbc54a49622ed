"""What a check asks of a device directly, through torch or through MLX."""

import platform
import subprocess
from collections.abc import Callable
from typing import Protocol

from pipeline.core import machine

Work = Callable[[], object]  # returns once the device is done
Profile = list[tuple[str, int, float]]  # each operation's name, its calls, and its own seconds in all
REPEATS = 8  # operations in one `Work`, which hide the cost of launching and of waiting


class Device(Protocol):
    product_size: int  # of square matrices that are large enough to reach the peak
    buffer_bytes: int  # far more than its caches hold

    def facts(self) -> dict[str, str]: ...
    def free_memory(self) -> int: ...
    def products(self, rows: int, inputs: int, outputs: int) -> Work: ...
    def copies(self) -> Work: ...
    def profile(self, work: Work) -> Profile: ...


def open_device(hardware: str, dtype: str) -> Device:
    if hardware in ("cuda", "torch"):
        return TorchDevice(hardware == "cuda", dtype)
    return MlxDevice(hardware == "metal", dtype)


class TorchDevice:
    def __init__(self, on_gpu: bool, dtype: str) -> None:
        import torch

        self._torch, self._on_gpu, self._dtype = torch, on_gpu, getattr(torch, dtype)
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self._synchronize = torch.get_device_module(self._device).synchronize
        self.product_size, self.buffer_bytes = (8192, 2**30) if on_gpu else (64, 2**18)

    def facts(self) -> dict[str, str]:
        if not self._on_gpu:
            return {"Device": "torch on the CPU"}
        gpu = self._torch.cuda.get_device_properties(self._device)
        size = machine.format_bytes(gpu.total_memory)
        return {
            "Device": f"{gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, {size}",
            "CUDA": str(self._torch.version.cuda),
            "Driver": _said_by("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        }

    def free_memory(self) -> int:
        return self._torch.cuda.mem_get_info()[0] if self._on_gpu else machine.free_memory()

    def products(self, rows: int, inputs: int, outputs: int) -> Work:
        left, right = (self._torch.randn(n, inputs, dtype=self._dtype, device=self._device) for n in (rows, outputs))
        return self._repeated(lambda: left @ right.T)

    def copies(self) -> Work:
        source = self._torch.randn(self.buffer_bytes // 4, device=self._device)
        target = self._torch.empty_like(source)
        return self._repeated(lambda: target.copy_(source))

    def profile(self, work: Work) -> Profile:
        from torch.profiler import DeviceType, ProfilerActivity, profile

        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]) as profiler:
            work()
            self._synchronize()
        # An operator on the host also counts the time of the kernels that it launched.
        kind = DeviceType.CUDA if self._on_gpu else DeviceType.CPU
        return [
            (event.key, event.count, (event.self_device_time_total + event.self_cpu_time_total) / 1e6)
            for event in profiler.key_averages()
            if event.device_type == kind
        ]

    def _repeated(self, operation: Work) -> Work:
        def work() -> None:
            for _ in range(REPEATS):
                operation()
            self._synchronize()

        return work


class MlxDevice:
    def __init__(self, on_gpu: bool, dtype: str) -> None:
        import mlx.core as mx

        self._mx, self._on_gpu, self._dtype = mx, on_gpu, getattr(mx, dtype)
        self._device = mx.Device(mx.gpu if on_gpu else mx.cpu)
        self._info = mx.device_info(self._device)
        self.product_size, self.buffer_bytes = (4096, 2**28) if on_gpu else (64, 2**18)

    def facts(self) -> dict[str, str]:
        if not self._on_gpu:
            return {"Device": "MLX on the CPU"}
        names = (str(self._info.get(key, "unknown")) for key in ("device_name", "architecture"))
        return {"Device": ", ".join(names), "macOS": platform.mac_ver()[0]}

    def free_memory(self) -> int:
        free = machine.free_memory()
        return min(free, int(self._info.get("max_recommended_working_set_size", free)))

    def products(self, rows: int, inputs: int, outputs: int) -> Work:
        left, right = (self._mx.random.normal((count, inputs), self._dtype) for count in (rows, outputs))
        return self._repeated(lambda: left @ right.T)

    def copies(self) -> Work:
        source = self._mx.random.normal((self.buffer_bytes // 4,))
        return self._repeated(lambda: -source)  # MLX would not move the bytes of a plain copy

    def profile(self, work: Work) -> Profile:
        return []  # only Xcode can time Metal's kernels

    def _repeated(self, operation: Work) -> Work:
        def work() -> None:
            with self._mx.stream(self._device):
                self._mx.eval([operation() for _ in range(REPEATS)])

        return work


def _said_by(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"
