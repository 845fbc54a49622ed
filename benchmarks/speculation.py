"""Each kind of speculation against plain decoding, or with --heads what the trained heads cost in full steps."""

from statistics import median

from benchmarks.draft_heads import SHAPES, compare_full_steps
from benchmarks.workloads import argument_parser, chosen_workloads, count


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=["ngram", "draft"], default=["ngram", "draft"])
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--heads", nargs="+", choices=SHAPES, help="time these on shapes and rows of their own")
    parser.add_argument("--precision", default="full", help="for --heads")
    parser.add_argument("--small", action="store_true", help="for --heads: tiny shapes, to see that it runs")
    arguments = parser.parse_args()
    if arguments.heads:
        compare_full_steps(arguments.heads, arguments.precision, arguments.small)
        return

    print(
        "| Workload | `speculation=` | Seconds | Times as fast | Steps | Drafts accepted |\n|---|---|--:|--:|--:|--:|"
    )
    methods = ["none", *arguments.methods]
    for workload in chosen_workloads(arguments):
        rounds = [
            {method: workload.measure(f"model={arguments.model}", f"speculation={method}") for method in methods}
            for _ in range(arguments.rounds)
        ]
        seconds = {method: median(runs[method]["run_seconds"] for runs in rounds) for method in methods}
        for method, run in rounds[0].items():
            print(
                f"| {workload.name} | {method} | {seconds[method]:.2f} | {seconds['none'] / seconds[method]:.2f} "
                f"| {run['steps']} | {run['draft_tokens_accepted']} of {run['draft_tokens']} |"
            )


if __name__ == "__main__":
    main()
