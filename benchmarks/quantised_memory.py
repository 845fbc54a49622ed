"""The peak memory of a short job on each quantised checkpoint, loading included, against the size of its files."""

from benchmarks.workloads import argument_parser, chosen_workloads
from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint

POOL_BYTES = 256 * 2**20
FILE_SHARE, PROCESS_BYTES = 1.25, 700e6  # the bound, beside the pool


def main() -> None:
    parser = argument_parser(__doc__, takes_model=False)
    parser.set_defaults(only=["math:4"], rows=8)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--hardware", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["full", "int8"])
    arguments = parser.parse_args()

    print("| Checkpoint | Workload | Precision | Files, MB | Peak, MB | Bound, MB | Start-up, s |")
    print("|---|---|---|--:|--:|--:|--:|")
    for model in arguments.models:
        size = sum(file.stat().st_size for file in Checkpoint(ModelOptions(model)).weights.files)
        bound = FILE_SHARE * size + POOL_BYTES + PROCESS_BYTES
        for workload in chosen_workloads(arguments):
            for precision in arguments.precisions:
                settings = f"model={model}", f"model.precision={precision}", f"cache.device_size={POOL_BYTES}"
                metrics = workload.measure(*settings, hardware=arguments.hardware)
                sizes = (f"{count / 1e6:,.0f}" for count in (size, metrics["peak_memory_bytes"], bound))
                cells = model, workload.name, precision, *sizes, f"{metrics['startup_seconds']:.1f}"
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
