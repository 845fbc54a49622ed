"""Each kind of speculation against plain decoding."""

from statistics import median

from benchmarks.workloads import argument_parser, chosen_workloads, count


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=["ngram", "draft"], default=["ngram", "draft"])
    parser.add_argument("--rounds", type=count, default=3)
    arguments = parser.parse_args()

    print(
        "| Workload | `speculation=` | Seconds | Times as fast | Steps | Guesses accepted |\n|---|---|--:|--:|--:|--:|"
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
