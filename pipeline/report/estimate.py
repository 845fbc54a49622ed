"""The figures of `estimate=true`, and how they are printed."""

from dataclasses import dataclass, field

from rich.console import Console

UNITS = (("days", 86400, 3), ("h", 3600, 2), ("min", 60, 2))  # each with its seconds, and the least that it is used for


@dataclass(frozen=True)
class Estimate:
    """What the rows that are left will take. A name that is also in `metrics.json` means the same here."""

    rows: int
    rows_left: int = 0
    rows_sampled: int = 0
    rows_tokenised: int = 0
    startup_seconds: float = 0.0
    run_seconds: float = 0.0
    run_seconds_low: float = 0.0
    run_seconds_high: float = 0.0
    prefill_tokens: int = 0
    generated_tokens: int = 0
    steps: int = 0
    peak_memory_bytes: int = 0
    device_memory_bytes: int = 0  # on a GPU: the weights and the cache
    notes: list[str] = field(default_factory=list)


def show_estimate(console: Console, estimate: Estimate) -> None:
    if not estimate.rows_left:
        console.print(
            "No rows are left to do." + " To estimate them again, add output.overwrite=true." * bool(estimate.rows)
        )
        return
    left, done = estimate.rows_left, estimate.rows - estimate.rows_left
    rows = f"the {left:,} rows that are left ({done:,} are done)" if done else f"{left:,} rows"
    tokenised = "all" if estimate.rows_tokenised == left else f"{estimate.rows_tokenised:,}"
    console.print(f"\nEstimate for {rows}, from running {estimate.rows_sampled:,} and tokenising {tokenised}:")
    low, likely, high = map(_duration, (estimate.run_seconds_low, estimate.run_seconds, estimate.run_seconds_high))
    console.print(
        f"  Time    about {likely} ({low} to {high}), after {_duration(estimate.startup_seconds)} of start-up"
    )
    on_device = f", and {_size(estimate.device_memory_bytes)} on the GPU" if estimate.device_memory_bytes else ""
    console.print(f"  Memory  about {_size(estimate.peak_memory_bytes)} at its peak{on_device}")
    prefill, generated = _rounded(estimate.prefill_tokens), _rounded(estimate.generated_tokens)
    console.print(f"  Tokens  about {prefill} to prefill after sharing, and {generated} to generate")
    for note in estimate.notes:
        console.print(f"Note: {note}")
    console.print("Nothing was written. To run the job, leave out estimate=true.")


def _rounded(value: float) -> str:
    """The value to two significant digits, which is all that an estimate is good for."""
    return f"{float(f'{value:.2g}'):,.15g}"


def _duration(seconds: float) -> str:
    name, size = next(((name, size) for name, size, least in UNITS if seconds >= least * size), ("s", 1))
    return f"{_rounded(seconds / size)} {name}"


def _size(size: int) -> str:
    return f"{_rounded(size / 2**30)} GiB"
