"""The part that times Prefold's engine: its share of the device's peaks, the workloads, and a profile."""

import cProfile
import pstats
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, cast

from benchmarks.gpu_check.devices import Device, Profile, Work, open_device
from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.plan import HARDWARE, Plan, model_folder
from benchmarks.gpu_check.rounds import time_workloads
from benchmarks.gpu_check.sizing import Model
from pipeline.backends.protocols import Backend
from pipeline.config.compose import load_options
from pipeline.core.options import SamplingOptions
from pipeline.engine.assemble import assemble_engine
from pipeline.engine.engine import Engine
from pipeline.engine.model_loader import open_model
from pipeline.engine.params import NO_LIMIT, GenerateParams, Prompt, StopConditions

DECODE_ROWS, DECODE_CONTEXT = (1, 16), 512
PREFILL_ROWS, PREFILL_LENGTH = 16, 1024
STEPS = 16  # of decoding, in one timing or profile
SETTLING_STEPS = 4  # after the last prompt, until a step waits for a decode step before it
PROFILE_SECONDS = 20  # are kept from the workloads
PROFILE_LINES = 12


class Runner:
    """Gives an engine rows of tokens, and takes greedy answers of a fixed length."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine, self._vocabulary, self._random = engine, vocabulary, random.Random("not a workload's")

    def random_rows(self, rows: int, length: int) -> list[list[int]]:
        return [self._random.choices(range(self._vocabulary), k=length) for _ in range(rows)]

    def generate(self, prompts: list[list[int]], tokens: int) -> dict[str, float]:
        """As a job does, it sorts the rows and adds them as they are wanted. Its cache starts empty."""
        self._engine.cache.evict_all()
        start, generated = time.perf_counter(), 0
        waiting, params = deque(sorted(prompts)), _greedy(tokens)
        while waiting or self._engine.busy:
            while waiting and self._engine.wants_rows:
                self._engine.add_request(Prompt(waiting.popleft()), params)
            generated += self._step()
        return {"seconds": time.perf_counter() - start, "generated_tokens": generated}

    @contextmanager
    def decoding(self, rows: int, calls: int) -> Iterator[Work]:
        """Yields a function that runs `STEPS` decode steps of all the rows. It may be called `calls` times."""
        engine, prompts = self._engine, self.random_rows(rows, DECODE_CONTEXT)
        engine.cache.evict_all()
        for prompt in prompts:  # the first rows decode while the last are prefilled
            engine.add_request(Prompt(prompt), _greedy(rows + calls * STEPS + 2 * SETTLING_STEPS))
        while engine.scheduler.waiting:
            self._step()
        for _ in range(SETTLING_STEPS):
            self._step()

        def steps() -> None:
            before = engine.sampled_tokens
            for _ in range(STEPS):
                self._step()
            if engine.sampled_tokens - before != rows * STEPS:
                raise RuntimeError(f"{rows} rows did not decode together. Is the cache too small for them?")

        yield steps
        while engine.busy:
            self._step()

    def _step(self) -> int:
        """How many tokens the rows that it finished have generated."""
        samples = [sample for output in self._engine.step() for sample in output.samples]
        if errors := [sample.error for sample in samples if sample.error]:
            raise RuntimeError(f"a row failed: {errors[0]}")
        return sum(len(sample.generated) for sample in samples)


def time_prefold(journal: Journal, plan: Plan, deadline: float) -> None:
    start = time.perf_counter()
    options = load_options([f"model={model_folder(journal)}", *HARDWARE[plan.hardware]])
    checkpoint, backend = open_model(options)
    with ExitStack() as stack:
        stack.callback(backend.close)
        stack.callback(_add_trials, journal, backend)  # also if loading fails
        engine = stack.enter_context(closing(assemble_engine(checkpoint, backend, options)))
        journal.add("machine", Backend=backend.device, Loading=f"{time.perf_counter() - start:.0f} s, with the trials")
        _add_trials(journal, backend)
        runner = Runner(engine, plan.config["vocab_size"])
        _add_shares(journal, plan, runner)
        time_workloads("prefold", runner.generate, journal, plan, deadline - PROFILE_SECONDS)
        _add_profiles(
            journal, plan, runner, open_device(plan.hardware, plan.dtype)
        )  # last, since it slows what follows
    if dropped := sorted({name for name, _, fault in journal.last("trials")["outcomes"] if fault}):
        raise SystemExit(f"These were dropped at start-up: {', '.join(dropped)}.")


def _greedy(tokens: int) -> GenerateParams:
    return GenerateParams(SamplingOptions(max_tokens=tokens), StopConditions(NO_LIMIT))


def _add_trials(journal: Journal, backend: Backend) -> None:
    outcomes = cast(Any, backend).trials.outcomes  # both of the GPUs' backends have them
    journal.add("trials", outcomes=[(name, str(shape), fault) for name, shape, fault in outcomes])


def _prefill_rows(plan: Plan) -> int:
    return max(PREFILL_ROWS // plan.divisor, 2)


def _add_shares(journal: Journal, plan: Plan, runner: Runner) -> None:
    """Medians, which leave out a first round that compiled something."""
    model = Model(plan.config)
    for rows in DECODE_ROWS:
        with runner.decoding(rows, plan.rounds) as steps:
            seconds = median(_seconds(steps) for _ in range(plan.rounds)) / STEPS
        read = model.decode_bytes(rows, DECODE_CONTEXT)
        journal.add("decode", rows=rows, tokens=DECODE_CONTEXT, seconds=seconds, work=read)
    rows = _prefill_rows(plan)
    seconds = median(
        runner.generate(runner.random_rows(rows, PREFILL_LENGTH), 1)["seconds"] for _ in range(plan.rounds)
    )
    flops = rows * model.prefill_flops(PREFILL_LENGTH)
    journal.add("prefill", rows=rows, tokens=PREFILL_LENGTH, seconds=seconds, work=flops)


def _add_profiles(journal: Journal, plan: Plan, runner: Runner, device: Device) -> None:
    def add(title: str, profile: Profile) -> None:
        totals = sum(calls for _, calls, _ in profile), sum(seconds for *_, seconds in profile)
        longest = sorted(profile, key=lambda line: -line[2])[:PROFILE_LINES]
        journal.add("profile", title=title, lines=longest and [*longest, ("All", *totals)])

    rows = DECODE_ROWS[-1]
    with runner.decoding(rows, 2) as steps:
        add(f"The host, in {STEPS} decode steps of {rows} rows", _host_profile(steps))
        add(f"The device, in {STEPS} decode steps of {rows} rows", device.profile(steps))
    prompts = runner.random_rows(_prefill_rows(plan), PREFILL_LENGTH)
    title = f"The device, in the prefill of {len(prompts)} rows of {PREFILL_LENGTH:,} tokens"
    add(title, device.profile(partial(runner.generate, prompts, 1)))


def _seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _host_profile(work: Work) -> Profile:
    with cProfile.Profile() as profiler:
        work()
    found = vars(pstats.Stats(profiler))["stats"]  # its public form merges the functions that share a name
    return [
        (f"{'/'.join(Path(file).parts[-2:])}: {name}" if line else name, calls, own_seconds)
        for (file, line, name), (_, calls, own_seconds, *_) in found.items()
    ]
