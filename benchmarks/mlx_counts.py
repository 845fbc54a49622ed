"""Counts the tokens that Prefold and mlx-lm compute, and their waits for the device, on tiny random models."""

import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load

import pipeline
from benchmarks.peers import run_mlx_lm
from benchmarks.random_model import random_shaped
from benchmarks.workloads import MODEL, SCRATCH, Workload, argument_parser, chosen_workloads
from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel

TINY: dict[str, Any] = {"vocab_size": 49_152, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
SHAPES = {
    "dense": TINY | {"model_type": "qwen3"},
    "hybrid": TINY | DELTA | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]},
}
PREFILL_ROWS = (1, 8, 64)  # one has no padding, and the most has the fewest passes


class Counts(NamedTuple):
    tokens: int  # that went into a forward pass, padding included
    waits: int


@dataclass
class Waits:
    """Counts the calls that block on work which was not known to have ended. A stream runs its work in order."""

    count: int = 0
    _launches: list[list[mx.array]] = field(default_factory=list)  # those that may still be running, oldest first

    @contextmanager
    def counting(self) -> Iterator[None]:
        """In every thread."""
        watched: list[tuple[Any, str, Callable[..., None]]] = [
            (mx, "async_eval", lambda *trees: self._launches.append(_arrays(trees))),
            (mx, "synchronize", lambda *_: self._wait_for(len(self._launches))),
            (mx, "eval", self._read),
            *((mx.array, name, self._read) for name in ("item", "tolist")),
            *((np, name, lambda *given: self._read(*filter(_is_array, given))) for name in ("array", "asarray")),
        ]
        with ExitStack() as patches:
            for owner, name, note in watched:
                patches.enter_context(_noting(owner, name, note))
            yield

    def _read(self, *trees: Any) -> None:
        if not (arrays := _arrays(trees)):
            return
        mx.export_to_dot(graph := io.StringIO(), *arrays)
        if "->" in graph.getvalue():  # they have operations that were never launched
            self._launches.append(arrays)
        wanted, launches = set(map(id, arrays)), enumerate(self._launches, 1)
        self._wait_for(max((number for number, launch in launches if wanted & set(map(id, launch))), default=0))

    def _wait_for(self, launches: int) -> None:
        self.count += launches > 0
        del self._launches[:launches]


def _is_array(value: Any) -> bool:
    return isinstance(value, mx.array)


def _arrays(trees: tuple[Any, ...]) -> list[mx.array]:
    return list(filter(_is_array, dict(tree_flatten(trees)).values()))


def _noting(owner: Any, name: str, note: Callable[..., Any]) -> Any:
    """Patch a function so that `note` first sees its positional arguments."""
    original = getattr(owner, name)

    def noted(*arguments: Any, **keywords: Any) -> Any:
        note(*arguments)
        return original(*arguments, **keywords)

    return patch.object(owner, name, noted)


def count_prefold(model: Path, workload: Workload) -> Counts:
    """A whole job with its default options, from the first step on."""
    waits, sizes = Waits(), list[int]()
    with ExitStack() as stack:

        def note(_: PagedModel, step: Any) -> None:
            if not sizes:
                stack.enter_context(waits.counting())
            sizes.append(len(step.tokens))

        stack.enter_context(_noting(PagedModel, "run", note))
        job = [
            f"model={model}",
            "hardware.device=cpu",
            f"output.path={stack.enter_context(tempfile.TemporaryDirectory())}",
        ]
        metrics = pipeline.run(overrides=[*workload.overrides("mlx"), *job]).metrics
    if metrics["generated_tokens"] != metrics["rows"] * workload.tokens_to_generate:
        sys.exit(f"Prefold generated {metrics['generated_tokens']} tokens, so it did not do the same work.")
    return Counts(sum(sizes), waits.count)


def count_mlx_lm(model: Path, workload: Workload, prefill_rows: int) -> Counts:
    """Handed the rows' common prefix, with every row in flight, once the model is loaded."""
    prompts = sorted(workload.prompts(Checkpoint(ModelOptions(str(model))).tokenizer), key=len)
    job = {"variant": "shared-prefix", "rows_in_flight": len(prompts), "prefill_rows": prefill_rows}
    waits, sizes = Waits(), list[int]()
    with mx.stream(mx.cpu):
        loaded: Any = load(str(model), model_config=_config_for_mlx_lm(model))[0]
        loaded.set_dtype(mx.float32)
        mx.eval(loaded.parameters())
        with _noting(type(loaded), "__call__", lambda _, tokens: sizes.append(tokens.size)), waits.counting():
            result = run_mlx_lm.generate(loaded, prompts, workload.tokens_to_generate, job)
    if result["generated_tokens"] != len(prompts) * workload.tokens_to_generate:
        sys.exit(f"mlx-lm generated {result['generated_tokens']} tokens, so it did not do the same work.")
    return Counts(sum(sizes), waits.count)


def _config_for_mlx_lm(model: Path) -> dict[str, Any]:
    """It reads these where published configs have them, and transformers now saves them elsewhere."""
    config = Checkpoint(ModelOptions(str(model))).config
    moved = {"rope_theta": config.rope_parameters["rope_theta"], "model_type": config.model_type.removesuffix("_text")}
    return moved | {"full_attention_interval": config.layer_types.index("full_attention") + 1}


def fewest_of_mlx_lm(model: Path, workload: Workload) -> Counts:
    """Each count at the batch size that is best for it."""
    return Counts(*map(min, zip(*(count_mlx_lm(model, workload, rows) for rows in PREFILL_ROWS), strict=True)))


def main() -> None:
    workloads = chosen_workloads(argument_parser(__doc__, takes_model=False).parse_args())
    lines = ["| | Tokens, Prefold | mlx-lm | Waits, Prefold | mlx-lm |", "|---|--:|--:|--:|--:|"]
    for name, shape in SHAPES.items():
        model = random_shaped(shape, MODEL, SCRATCH / f"tiny-{name}")
        for workload in workloads:
            ours, theirs = count_prefold(model, workload), fewest_of_mlx_lm(model, workload)
            cells = (f"{count:,}" for count in (ours.tokens, theirs.tokens, ours.waits, theirs.waits))
            lines.append(f"| {name}, {workload.name} | {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
