"""A check's report, in Markdown. It can be made at any moment, from what the journal has so far."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.gpu_check.journal import Entry, Journal
from benchmarks.gpu_check.plan import Plan
from benchmarks.gpu_check.processes import PASSED
from benchmarks.workloads import SHAPES

LEFT_OUT = "left out"
TARGETS = {"decode": 0.70, "prefill": 0.55}
MOST_TRACES, TRACE_LINES, NAME_LETTERS = 10, 30, 100

Blocks = Iterator[str]


def part_endings(journal: Journal) -> dict[str, Entry]:
    return {part["name"]: part for part in journal.entries("part")}


def faulty_parts(journal: Journal) -> list[str]:
    return [name for name, part in part_endings(journal).items() if part["status"] not in (PASSED, LEFT_OUT)]


def verdict(journal: Journal) -> str:
    if not journal.last("end"):
        return "Not finished"
    parts = part_endings(journal)
    faults = ", ".join(f"{name} ({parts[name]['status']})" for name in faulty_parts(journal))
    return f"Failed: {faults}" if faults else "Passed"


def render(journal: Journal) -> str:
    blocks = [*_summary(journal), *_machine(journal), *_trials(journal), *_tests(journal)]
    if plan := Plan.read(journal):
        blocks += [*_shares(journal, plan), *_times(journal, plan), *_profiles(journal)]
    return "\n\n".join([*blocks, *_outputs(journal)]) + "\n"


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(
        f"| {' | '.join(' '.join(str(cell).split()).replace('|', '¦') for cell in line)} |" for line in lines
    )


def _verbatim(text: str) -> str:
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines())


def _summary(journal: Journal) -> Blocks:
    yield "# Prefold's GPU check"
    yield f"**{verdict(journal)}.**"
    if journal.last("request")["rehearsal"]:
        yield "This is a rehearsal on a CPU, with a few tests and a tiny model. Its figures mean nothing."
    parts = part_endings(journal).values()
    rows = [(part["name"], part["status"], f"{part['seconds']:.0f}", part["note"]) for part in parts]
    yield _table(["Part", "Status", "Seconds", "Note"], rows)


def _machine(journal: Journal) -> Blocks:
    if facts := [fact for entry in journal.entries("machine") for fact in entry.items()]:
        yield "## Machine"
        yield _table(["", ""], facts)


def _trials(journal: Journal) -> Blocks:
    if trials := journal.last("trials"):
        yield "## Kernels and graphs"
        rows = [
            (name, shape, f"**dropped**: {fault}" if fault else "passed") for name, shape, fault in trials["outcomes"]
        ]
        yield _table(["Trial at start-up", "Shape", "Outcome"], rows) if rows else "This backend ran no trials."


def _tests(journal: Journal) -> Blocks:
    files, tests = ({entry["name"]: entry for entry in journal.entries(kind)} for kind in ("file", "test"))
    if not (collected := journal.entries("collected")):
        return
    yield "## Tests"
    counts = Counter(test["outcome"] for test in tests.values())
    counts["not reached"] = sum(share["tests"] for share in collected) - len(tests)
    yield ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common() if count) + "."

    if faulty := [entry for entry in (files | tests).values() if entry["outcome"] in ("failed", "unfinished")]:
        yield "\n".join(f"- {entry['outcome']}: `{entry['name']}`" for entry in faulty)
    reasons = Counter(test["detail"] for test in tests.values() if test["outcome"] == "skipped")
    rows = [*reasons.items(), *((file["detail"], "all") for file in files.values() if file["outcome"] == "skipped")]
    if rows:
        yield _table(["Skipped, because", "Tests"], rows)
    for entry in [entry for entry in faulty if entry["detail"]][:MOST_TRACES]:
        yield f"`{entry['name']}`:"
        yield _verbatim("\n".join(entry["detail"].splitlines()[-TRACE_LINES:]))


def _shares(journal: Journal, plan: Plan) -> Blocks:
    peaks = journal.last("peaks")
    yield "## Share of the device's peak"
    yield (
        f"The peaks were measured here, and are not the maker's: {peaks['bytes_per_second'] / 1e9:.4g} GB/s "
        f"from memory, and {peaks['flops'] / 1e12:.4g} TFLOP/s in a large {plan.dtype} product. "
        f"The model has the shape of {plan.model_name}, with random weights, and runs in {plan.dtype}."
    )
    rows = []
    for kind, peak, unit, scale in [("decode", "bytes_per_second", "GB/s", 1e9), ("prefill", "flops", "TFLOP/s", 1e12)]:
        for entry in journal.entries(kind):
            rate, target = entry["work"] / entry["seconds"], TARGETS[kind]
            share = rate / peaks[peak]
            work = "Decode, one step" if kind == "decode" else "Prefill", entry["rows"], f"{entry['tokens']:,}"
            figures = f"{entry['seconds'] * 1e3:,.2f}", f"{rate / scale:.4g} {unit}", f"{share:.1%}"
            rows.append([*work, *figures, f"{target:.0%}, {'met' if share >= target else '**missed**'}"])
    if rows:
        yield _table(["", "Rows", "Tokens in each", "ms", "Rate", "Share", "Target"], rows)


def _times(journal: Journal, plan: Plan) -> Blocks:
    times: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for entry in journal.entries("time"):
        times[entry["engine"]].setdefault(entry["workload"], []).append(entry["seconds"])
    if not times:
        return

    def cell(engine: str, workload: str) -> str:
        if not (rounds := times[engine].get(workload)):
            return "not timed"
        ours = times.get("prefold", {}).get(workload) if engine != "prefold" else None
        return f"{min(rounds):.3f} ({len(rounds)})" + (f", {min(rounds) / min(ours):.2f}x Prefold's" if ours else "")

    yield "## Workloads"
    yield (
        "Seconds from rows of tokens to generated tokens, with the model loaded: the best of the number of rounds in "
        "brackets. The first round includes any compiling."
    )
    rows = [
        [name, shape.rows // plan.divisor, shape.prompt_tokens, shape.tokens_to_generate]
        + [cell(engine, name) for engine in times]
        for name, shape in SHAPES.items()
    ]
    yield _table(["Shape", "Rows", "Prompt", "Generated", *times], rows)


def _profiles(journal: Journal) -> Blocks:
    if profiles := journal.entries("profile"):
        yield "## Profile"
        yield "The host's times include its waits for the device, and the profiler's own cost."
    for profile in profiles:
        if not profile["lines"]:
            yield f"{profile['title']}: no kernel was recorded. Metal's need Xcode, and CUDA's need CUPTI."
            continue
        *_, (_, _, total) = profile["lines"]
        rows = [
            (f"`{name[:NAME_LETTERS]}`", calls, f"{seconds * 1e3:,.2f}", f"{seconds / (total or 1):.0%}")
            for name, calls, seconds in profile["lines"]
        ]
        yield _table([profile["title"], "Calls", "ms", "Share"], rows)


def _outputs(journal: Journal) -> Blocks:
    for name, part in part_endings(journal).items():
        if part["output"]:
            yield f"## The last output of {name}"
            yield _verbatim(part["output"])
