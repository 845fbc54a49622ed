"""Times Prefold beside other engines, turn about, and prints the medians."""

import json
import subprocess
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from transformers import AutoTokenizer

from benchmarks.workloads import SCRATCH, Workload, argument_parser, chosen_workloads
from pipeline.report.charts import grouped_bars

CONTENDERS = [
    *(f"prefold:{precision}" for precision in ("full", "int16", "int8", "int4")),
    *(f"openvino:{variant}" for variant in ("float32", "default", "int8")),
    "transformers:float32",
]
BEST_SETTINGS = SCRATCH / "peer-settings.json"
PEER_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "openvino": [
        {"rows_in_flight": rows, "step_tokens": tokens, "paced": paced}
        for rows, tokens, paced in [(64, 512, False), (64, 2048, False), (256, 2048, False), (64, 512, True)]
    ],
    "transformers": [{"rows_in_flight": 32}],
}


class Referee:
    def __init__(self, arguments: Namespace) -> None:
        self._model = arguments.model
        self._pythons = {"openvino": arguments.openvino_python, "transformers": sys.executable}
        self._tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def time(self, contender: str, workload: Workload) -> float:
        engine, variant = contender.split(":")
        if engine == "prefold":
            return float(workload.measure(f"model={self._model}", f"model.precision={variant}")["run_seconds"])
        return self._time_peer(engine, variant, workload, self._best_settings(engine, workload))

    def _best_settings(self, engine: str, workload: Workload) -> dict[str, Any]:
        """Found once for each workload, and kept."""
        candidates = PEER_SETTINGS[engine]
        if len(candidates) == 1:
            return candidates[0]
        known = json.loads(BEST_SETTINGS.read_text()) if BEST_SETTINGS.exists() else {}
        key = f"{engine} {workload.path} {workload.tokens_to_generate}"
        if key not in known:
            known[key] = min(candidates, key=lambda each: self._time_peer(engine, "default", workload, each))
            BEST_SETTINGS.write_text(json.dumps(known, indent=2))
        return dict(known[key])

    def _time_peer(self, engine: str, variant: str, workload: Workload, settings: dict[str, Any]) -> float:
        """Peers get their rows tokenised and sorted by prefix, and a warm-up, all outside the clock."""
        prompts = sorted(workload.prompts(self._tokenizer))
        job = {"model": self._model, "variant": variant, "scratch": str(SCRATCH), "warm_up": list(range(100, 164))}
        job |= {"prompts": prompts, "tokens": workload.tokens_to_generate, **settings}
        script = Path(__file__).parent / "peers" / f"run_{engine}.py"
        done = subprocess.run([self._pythons[engine], script], input=json.dumps(job), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{engine} failed:\n{done.stderr[-2000:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        if result["generated_tokens"] != len(prompts) * workload.tokens_to_generate:
            sys.exit(f"{engine} generated {result['generated_tokens']} tokens, so it did not do the same work.")
        print(f"  {engine}:{variant} with {settings}: {result['seconds']:.2f} s", file=sys.stderr)
        return float(result["seconds"])


def print_table(title: str, names: list[str], rows: dict[str, list[float]]) -> None:
    print(f"\n| {title} | {' | '.join(names)} | geometric mean |\n|---|{'--:|' * (len(names) + 1)}")
    for label, values in rows.items():
        print(f"| {label} | {' | '.join(f'{value:.2f}' for value in [*values, geometric_mean(values)])} |")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--openvino-python", help="the interpreter of an environment that has OpenVINO GenAI")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="write the medians here as SVG")
    arguments = parser.parse_args()
    if not arguments.openvino_python and any(name.startswith("openvino") for name in arguments.contenders):
        parser.error("give --openvino-python (see docs/performance.md), or leave it out with --contenders")

    workloads, referee = chosen_workloads(arguments), Referee(arguments)
    times: dict[tuple[str, Workload], list[float]] = defaultdict(list)
    for number in range(arguments.rounds):
        for workload in workloads:
            for contender in arguments.contenders:
                times[contender, workload].append(seconds := referee.time(contender, workload))
                print(f"round {number + 1}, {workload.name}, {contender}: {seconds:.2f} s", file=sys.stderr)

    names = [workload.name for workload in workloads]
    medians = {name: [median(times[name, workload]) for workload in workloads] for name in arguments.contenders}
    print_table("Seconds", names, medians)
    ours = [name for name in medians if name.startswith("prefold")]
    ratios = {
        f"{our} against {peer}": [slow / fast for slow, fast in zip(medians[peer], medians[our], strict=True)]
        for our in ours
        for peer in medians
        if peer not in ours
    }
    print_table("Times as fast", names, ratios)
    if arguments.chart:
        arguments.chart.write_text(grouped_bars(names, "seconds (shorter is faster)", medians, "{:.1f}"))


if __name__ == "__main__":
    main()
