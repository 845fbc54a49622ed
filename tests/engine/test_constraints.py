"""Forced tokens, the failures of constraints, and the stop for loops."""

import random
from functools import partial
from types import SimpleNamespace

import pytest

from pipeline.core.masks import packed
from pipeline.core.options import SamplingOptions, SchedulerOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.constraints import Constraints
from pipeline.engine.engine import Engine
from pipeline.engine.params import GenerateParams, StopConditions
from pipeline.engine.repetition import LONGEST_BLOCK, MIN_REPEATS, MIN_TOKENS, LoopDetector
from pipeline.engine.transcription import Transcriber
from pipeline.errors import RowError
from pipeline.models.families.media import Transcription
from tests.support.engines import Script, add_generate, bits, generate, held_pages, outputs
from tests.support.fake_engine import fake_engine

END = 3
ANY = {0, 1, 2}
ENDING = StopConditions(1000, frozenset({END}))


def scripted(*entries):
    return Constraints(partial(Script, entries, 3))


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize(
    ("sampling", "steps"),
    [({"logprobs": None}, 2), ({"logprobs": 0}, 3), ({"logprobs": 0, "logprobs_mode": "processed"}, 2)],
    ids=str,
)
def test_a_forced_run_takes_no_step_of_its_own(n, sampling, steps):
    engine, constraints = fake_engine(100, 4), scripted([1] * 5, ANY, [2] * 6, ANY, [0, 0, END])
    (samples,) = generate(
        engine, [[0, 1]], 50, constraints=constraints, ending=ENDING, n=n, temperature=1.0, **sampling
    )
    assert {(len(sample.generated), sample.finish_reason) for sample in samples} == {(16, "stop")}
    assert (engine.steps, engine.prefill_tokens) == (steps, 2)


def test_rows_with_other_constraints_do_not_merge():
    engine, (zero, one) = fake_engine(100, 4), (scripted({token}) for token in (0, 1))
    asked, sampling = [zero, one, zero], SamplingOptions(max_tokens=1)
    rows = outputs(engine, [[1]] * 3, [GenerateParams(sampling, ENDING, "", constraints) for constraints in asked])
    assert [(row.samples[0].generated, row.is_duplicate) for row in rows] == [
        ([0], False),
        ([1], False),
        ([0], True),
    ]


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_constrained_row_is_launched_before_its_last_token_is_known(logprobs):
    engine, entries = fake_engine(100, 4, overlap=True), [ANY, {1}, ANY, [2, 2], {0}, ANY]
    run, steps = engine.model.run, []
    engine.model.run = lambda step: steps.append(step.tokens.tolist()) or run(step)
    found, expected = (
        bits(generate(each, [[0]], 7, constraints=scripted(*entries), logprobs=logprobs))
        for each in (engine, fake_engine(100, 4))
    )
    assert found == expected
    assert steps == [[0], [~0], [~0], [~0], [2, 2], [~0 if logprobs is None else ~1]]


class Broken(Script):
    def __init__(self, method):
        super().__init__([[1], ANY], 3)
        if method == "start":
            self.fail()
        setattr(self, method, self.fail)

    def fail(self, *_):
        raise RowError("no way on")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("method", ["start", "forced", "allowed", "accept"])
def test_a_constraint_fails_its_own_sample(method, overlap):
    makers = iter([partial(Broken, method), *[scripted([1], ANY).constraint] * 2])
    engine = fake_engine(100, 4, overlap=overlap)
    (samples,) = generate(engine, [[0, 1]], 5, constraints=Constraints(lambda: next(makers)()), n=3)
    assert samples[0].error.endswith(": no way on")
    assert [len(sample.generated) for sample in samples[1:]] == [5, 5]
    assert held_pages(engine) == 0


def test_speech_is_processed_and_goes_on_to_the_next_segment_after_a_loop():
    fake = fake_engine(200, 4)
    speech = Transcription((1,), "en", {}, suppressed=(2,), suppressed_first=())
    engine = Engine(
        fake.model,
        fake.cache,
        SchedulerOptions(),
        embedder=fake.embedder,
        transcriber=Transcriber(speech, 3),
    )
    run, sampled = fake.model.run, []

    def repeating(step):
        sampled.extend(step.sampling)
        choices = [choice._replace(token=0) for choice in run(step)()]
        return lambda: choices

    fake.model.run = repeating
    media = [
        MediaPlaceholder(SimpleNamespace(key=-2 - index, is_silent=False), ((7 * index, 7),)) for index in range(2)
    ]
    constraints = Constraints(processor=lambda: lambda tokens, logits: logits)
    add_generate(engine, [2] * 14, SamplingOptions(stop_repetition=True), ENDING, "", constraints, media=media)
    while not (finished := engine.step()):
        pass
    assert (len(finished[0].samples[0].generated), finished[0].samples[0].finish_reason) == (256, "repetition")
    assert all(metadata.processor and metadata.allowed == packed([True, True, False]) for metadata in sampled)


def ends_in_a_loop(tokens):
    spans = ((block, max(MIN_TOKENS, MIN_REPEATS * block)) for block in range(1, LONGEST_BLOCK + 1))
    return any(span <= len(tokens) and tokens[-span:-block] == tokens[block - span :] for block, span in spans)


def caught_at(tokens):
    watch = LoopDetector()
    return next((count for count, token in enumerate(tokens, 1) if watch.add(token)), None)


@pytest.mark.parametrize(("size", "length"), [(1, 128), (3, 128), (16, 128), (17, 136), (256, 2048), (257, None)])
def test_a_loop_is_caught_at_its_first_chance(size, length):
    block = random.Random(size).sample(range(200_000), size)
    assert caught_at([6] * 30 + block * 130) == (length and 30 + length)


def test_a_block_with_repeats_of_its_own_follows_the_rule():
    tokens = ([5] * 120 + [6]) * 9
    count = caught_at(tokens)
    assert (count, ends_in_a_loop(tokens[:count]), ends_in_a_loop(tokens[: count - 1])) == (8 * 121, True, False)


def test_lists_and_tables_are_not_loops():
    table = "|---" * 20 + "".join(f"\n| {row} " + "| 0 " * 20 for row in range(40))
    assert caught_at((table + "".join(f"\n{item}. The same again" for item in range(99))).encode()) is None


@pytest.mark.parametrize(("stop", "ending"), [(True, (128, "repetition")), (False, (130, "length"))])
def test_a_loop_ends_its_sample_on_request(stop, ending):
    constraints = scripted([0, 1] * 60, *[{0}, {1}] * 10)
    ((sample,),) = generate(fake_engine(100, 4), [[2]], 130, constraints=constraints, stop_repetition=stop)
    assert (len(sample.generated), sample.finish_reason) == ending
