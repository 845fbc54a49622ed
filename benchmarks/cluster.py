"""executor=ray on this machine: two single-thread workers against one, and the driver's memory as the rows grow."""

from statistics import median

from benchmarks.random_model import random_llama
from benchmarks.scale import FIXED, short_rows
from benchmarks.workloads import MODEL, SCRATCH, Workload, argument_parser, chosen_workloads, count


def on_ray(workers: int) -> list[str]:
    return ["executor=ray", f"executor.workers={workers}", "hardware.threads=1"]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves the workloads out")
    parser.add_argument("--memory-rows", type=count, nargs="*", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    model = f"model={arguments.model}"

    print(
        "| Workload | One worker, s | Two, s | Times as fast | Their `prefill_tokens` against the trie | Start-up, s |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for workload in chosen_workloads(arguments) if arguments.rounds else []:
        rounds = [[workload.measure(model, *on_ray(workers)) for workers in (1, 2)] for _ in range(arguments.rounds)]
        one, two = (median(run["run_seconds"] for run in runs) for runs in zip(*rounds, strict=True))
        last = rounds[-1][1]
        print(
            f"| {workload.name} | {one:.1f} | {two:.1f} | {one / two:.2f} "
            f"| {last['prefill_tokens'] / last['prefill_tokens_optimal']:.3f} | {last['startup_seconds']:.0f} |",
            flush=True,
        )
    print("\n| Rows | Seconds | The driver's stages, s | Its peak memory, MB | A worker's, MB |\n|--:|--:|--:|--:|--:|")
    for rows in arguments.memory_rows:
        tiny = f"model={random_llama('1x64', MODEL, SCRATCH)}"
        run = Workload(short_rows(rows), tokens_to_generate=2).measure(tiny, *FIXED, *on_ray(2))
        own = sum(run["stage_seconds"][name] for name in ("load", "tokenize", "prefix_match", "write"))
        memory = (f"{run[key] / 1e6:.0f}" for key in ("peak_memory_bytes", "worker_peak_memory_bytes"))
        print(f"| {rows:,} | {run['run_seconds']:.1f} | {own:.1f} | {' | '.join(memory)} |", flush=True)


if __name__ == "__main__":
    main()
