"""What a check times on this machine. Its first part decides that, and the others read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.journal import Journal

# The options that each stands for. The first two are GPUs, and the others are their rehearsals on a CPU.
HARDWARE = {
    "cuda": ["+hardware=cuda"],
    "metal": ["+hardware=metal"],
    "torch": ["+hardware=cuda", "hardware.device=cpu", "hardware.threads=1", "cache.device_size=16MiB"],
    "mlx": ["+hardware=mlx", "hardware.device=cpu", "hardware.dtype=bfloat16", "cache.device_size=16MiB"],
}
REHEARSALS = ("torch", "mlx")


@dataclass(frozen=True)
class Plan:
    hardware: str
    dtype: str
    model_name: str
    config: dict[str, Any]
    divisor: int  # of each workload's rows
    rounds: int
    batch_tokens: int

    @staticmethod
    def read(journal: Journal) -> "Plan | None":
        return Plan(**facts) if (facts := journal.last("plan")) else None

    @property
    def is_rehearsal(self) -> bool:
        return self.hardware in REHEARSALS


def model_folder(journal: Journal) -> Path:
    return journal.folder / "model"
