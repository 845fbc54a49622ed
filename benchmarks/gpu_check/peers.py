"""The parts that time other engines, through their scripts in `benchmarks/peers`. Each loads its model once."""

from importlib import import_module
from typing import Any

from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.plan import Plan, model_folder
from benchmarks.gpu_check.rounds import time_workloads
from benchmarks.workloads import SHAPES

PEERS = {
    "cuda": ("transformers", "vllm"),
    "metal": ("transformers", "mlx_lm"),
    "torch": ("transformers",),
    "mlx": ("transformers", "mlx_lm"),
}
PREFILL_ROWS = 8  # mlx-lm's default


def time_peer(name: str, journal: Journal, plan: Plan, deadline: float) -> None:
    script = import_module(f"benchmarks.peers.run_{name}")
    job: dict[str, Any] = {
        "model": str(model_folder(journal)),
        "hardware": "cpu" if plan.is_rehearsal else plan.hardware,
        "variant": "shared-prefix" if name == "mlx_lm" else plan.dtype,
        "dtype": plan.dtype,
        "context": max(shape.prompt_tokens + shape.tokens_to_generate for shape in SHAPES.values()),
        "prefill_rows": PREFILL_ROWS,
    }
    model = script.load_model(job)

    def generate(prompts: list[list[int]], tokens: int) -> dict[str, float]:
        """In as few batches as fit, all of about one size. vLLM makes its own."""
        most = max(plan.batch_tokens // (len(prompts[0]) + tokens), 1)
        batches = -(-len(prompts) // most)
        return dict(
            script.generate(model, sorted(prompts), tokens, job | {"rows_in_flight": -(-len(prompts) // batches)})
        )

    time_workloads(name, generate, journal, plan, deadline)
