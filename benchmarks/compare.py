"""Times Prefold beside other engines, turn about, and prints the medians."""

import json
import math
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from benchmarks.workloads import SCRATCH, Workload, argument_parser, chosen_workloads, count
from pipeline.backends.hardware import emulates_bfloat16
from pipeline.core.machine import usable_cores
from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.report.charts import grouped_bars

ON_MLX = [
    *(f"prefold:{precision}" for precision in ("full", "int8", "int4")),
    *(f"mlx_lm:{variant}" for variant in ("default", "shared-prefix", "int8", "int4")),
]
CONTENDERS = {
    "cpu": [
        *(f"prefold:{precision}" for precision in ("full", "int16", "int8", "int4")),
        *(f"openvino:{variant}" for variant in ("float32", "default", "int8")),
        "transformers:float32",
    ],
    "cuda": ["prefold:full", "transformers:bfloat16"],
    "metal": [*ON_MLX, "transformers:bfloat16"],
    "mlx": ON_MLX,
}
ON_A_GGUF_FILE = ["prefold:full", "prefold:int8", "llama_cpp:server"]
BEST_SETTINGS = SCRATCH / "peer-settings.json"


class PeerFailed(Exception):
    pass


def settings_to_try(engine: str, hardware: str, rows: int) -> list[dict[str, Any]]:
    """Batches larger than the workload are all alike, so only one of them is tried."""
    if engine == "openvino":
        schedulers = [(64, 512, False), (64, 2048, False), (256, 2048, False), (64, 512, True)]
        return [{"rows_in_flight": size, "step_tokens": tokens, "paced": paced} for size, tokens, paced in schedulers]
    if engine == "llama_cpp":
        slots = sorted({min(size, rows) for size in (1, 4, 16, 64)})
        return [{"rows_in_flight": size, "flash_attention": switch} for size in slots for switch in ("on", "off")]
    if engine == "mlx_lm":
        batches = {(min(size, rows), min(prefill, rows)) for size, prefill in [(32, 8), (64, 2), (128, 16), (256, 64)]}
        return [{"rows_in_flight": size, "prefill_rows": prefill} for size, prefill in sorted(batches)]
    sizes = {min(size, rows) for size in ([32] if hardware == "cpu" else [32, 64, 256])}
    return [{"rows_in_flight": size} for size in sorted(sizes)]


@dataclass(frozen=True)
class Peer:
    """A script in `peers/`, and the job that it is given."""

    name: str
    job: dict[str, Any]
    python: str = sys.executable

    def run(self, settings: dict[str, Any]) -> Any:
        command = [self.python, str(Path(__file__).parent / "peers" / f"run_{self.name}.py")]
        done = subprocess.run(command, input=json.dumps(self.job | settings), capture_output=True, text=True)
        if done.returncode:
            raise PeerFailed(f"{self.name} failed with {settings}:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def time(self, settings: dict[str, Any]) -> float:
        result = self.run(settings)
        if result["generated_tokens"] != len(self.job["prompts"]) * self.job["tokens"]:
            sys.exit(f"{self.name} generated {result['generated_tokens']} tokens, so it did not do the same work.")
        print(f"  {self.name}:{self.job['variant']} with {settings}: {result['seconds']:.2f} s", file=sys.stderr)
        return float(result["seconds"])

    def best_settings(self, candidates: list[dict[str, Any]], workload: Workload) -> dict[str, Any]:
        """Found once for each model, hardware and workload, and kept."""
        if len(candidates) == 1:
            return candidates[0]

        def seconds(settings: dict[str, Any]) -> float:
            try:
                return self.time(settings)
            except PeerFailed as failure:  # the largest batches may not fit in memory
                print(failure, file=sys.stderr)
                return math.inf

        job, known = self.job, json.loads(BEST_SETTINGS.read_text()) if BEST_SETTINGS.exists() else {}
        work = f"{workload.path} {len(job['prompts'])}x{job['tokens']}"
        key = f"{self.name}:{job['variant']} {job['hardware']} {job['model']} {work}"
        if key not in known:
            times = [seconds(candidate) for candidate in candidates]
            if min(times) == math.inf:
                raise PeerFailed(f"{self.name} failed with every setting.")
            known[key] = candidates[times.index(min(times))]
            SCRATCH.mkdir(parents=True, exist_ok=True)
            BEST_SETTINGS.write_text(json.dumps(known, indent=2))
        return dict(known[key])


class Referee:
    def __init__(self, arguments: Namespace) -> None:
        self._model, self._hardware = arguments.model, arguments.hardware
        self._pythons = {"openvino": arguments.openvino_python}
        self._llama_server = arguments.llama_server
        self._tokenizer = Checkpoint(ModelOptions(arguments.model)).tokenizer

    def time(self, contender: str, workload: Workload) -> float:
        engine, variant = contender.split(":")
        if engine == "prefold":
            metrics = workload.measure(f"model={self._model}", f"model.precision={variant}", hardware=self._hardware)
            return float(metrics["run_seconds"])
        peer = self._peer(engine, variant, workload)
        # OpenVINO's runs are long, and its variants schedule alike.
        tuned = self._peer(engine, "default", workload) if engine == "openvino" else peer
        candidates = settings_to_try(engine, self._hardware, len(peer.job["prompts"]))
        return peer.time(tuned.best_settings(candidates, workload))

    def _peer(self, engine: str, variant: str, workload: Workload) -> Peer:
        """Peers get their rows tokenised and sorted by prefix, and a warm-up, all outside the clock."""
        prompts = sorted(workload.prompts(self._tokenizer))
        job = {"model": self._model, "variant": variant, "scratch": str(SCRATCH), "warm_up": list(range(100, 164))}
        job |= {"hardware": self._hardware, "prompts": prompts, "tokens": workload.tokens_to_generate}
        job |= {"llama_server": self._llama_server, "threads": usable_cores()}
        if emulates_bfloat16(self._hardware, None):  # where float16 is our default too
            job["dtype"] = "float16"
        return Peer(engine, job, self._pythons.get(engine, sys.executable))


def print_table(title: str, names: list[str], rows: dict[str, list[float]]) -> None:
    print(f"\n| {title} | {' | '.join(names)} | geometric mean |\n|---|{'--:|' * (len(names) + 1)}")
    for label, values in rows.items():
        print(f"| {label} | {' | '.join(f'{value:.2f}' for value in [*values, geometric_mean(values)])} |")


def print_comparison(names: list[str], medians: dict[str, list[float]]) -> None:
    print_table("Seconds", names, medians)
    ours = [name for name in medians if name.startswith("prefold")]
    ratios = {
        f"{our} against {peer}": [slow / fast for slow, fast in zip(medians[peer], medians[our], strict=True)]
        for our in ours
        for peer in medians
        if peer not in ours
    }
    print_table("Times as fast", names, ratios)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--hardware", choices=CONTENDERS, default="cpu")
    parser.add_argument("--contenders", nargs="+", metavar="ENGINE:VARIANT", help="by default, all for the hardware")
    parser.add_argument("--openvino-python", help="the interpreter of an environment that has OpenVINO GenAI")
    parser.add_argument("--llama-server", help="llama.cpp's server, for a --model that is a GGUF file")
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--chart", type=Path, help="write the medians here as SVG")
    arguments = parser.parse_args()
    if arguments.llama_server and (arguments.hardware != "cpu" or not arguments.model.endswith(".gguf")):
        parser.error("--llama-server needs a --model that is a GGUF file, on the CPU")
    possible = ON_A_GGUF_FILE if arguments.llama_server else CONTENDERS[arguments.hardware]
    arguments.contenders = arguments.contenders or possible
    if not set(arguments.contenders) <= set(possible):
        parser.error(f"the contenders on {arguments.hardware} are {', '.join(possible)}")
    has_openvino = any(name.startswith("openvino") for name in arguments.contenders)
    if has_openvino and not arguments.openvino_python:
        parser.error("give --openvino-python (see docs/performance.md), or leave it out with --contenders")
    if arguments.openvino_python and not has_openvino:
        parser.error("--openvino-python has no use, because OpenVINO is not a contender")

    workloads, referee = chosen_workloads(arguments), Referee(arguments)
    times: dict[tuple[str, Workload], list[float]] = defaultdict(list)
    for number in range(arguments.rounds):
        for workload in workloads:
            for contender in arguments.contenders:
                times[contender, workload].append(seconds := referee.time(contender, workload))
                print(f"round {number + 1}, {workload.name}, {contender}: {seconds:.2f} s", file=sys.stderr)

    names = [workload.name for workload in workloads]
    medians = {name: [median(times[name, workload]) for workload in workloads] for name in arguments.contenders}
    print_comparison(names, medians)
    if arguments.chart:
        arguments.chart.write_text(grouped_bars(names, "seconds (shorter is faster)", medians, "{:.1f}"))


if __name__ == "__main__":
    try:
        main()
    except PeerFailed as failure:
        sys.exit(str(failure))
