"""Rows that take several requests: recordings, several prompts, and duplicates among them."""

import weakref
from types import SimpleNamespace

import pytest

from pipeline.core.options import SamplingOptions, SchedulerOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.engine import Engine
from pipeline.engine.params import ChooseParams, GenerateParams, Prompt, ScoreParams, StopConditions
from pipeline.engine.transcription import Transcriber
from pipeline.models.families.media import Transcription
from tests.support.engines import add_generate, generate, held_pages
from tests.support.fake_engine import checked_step, fake_engine

STOP = StopConditions(1000, frozenset({0}))


def run_to_end(engine):
    found = {}
    while engine.busy:
        found |= {output.request_id: output for output in checked_step(engine)}
    assert not (engine._mergeable or engine._copies or engine._copied_tokens or engine._num_duplicates)
    assert held_pages(engine) == 0
    return found


def transcribe(recordings, n, overlap):
    """A recording is the keys of its segments. The key -1 cannot be encoded, and -9 is silent."""
    fake, rules = fake_engine(200, 4), Transcription((1, 1, 2), None, {1: "en", 2: "de"}, (0,), ())
    options = SchedulerOptions(max_running=2)
    engine = Engine(fake.model, fake.cache, options, overlap, fake.embedder, transcriber=Transcriber(rules, 3))
    for keys in recordings:
        items = [SimpleNamespace(key=key, is_silent=key == -9, loudness=1) for key in keys]
        media = [MediaPlaceholder(item, ((7 * index, 7),)) for index, item in enumerate(items)]
        add_generate(engine, [2] * 7 * len(keys), SamplingOptions(max_tokens=3, n=n), STOP, media=media)
    found = run_to_end(engine)
    return [
        (found[row].language, [sample.error or sample.generated for sample in found[row].samples])
        for row in range(len(recordings))
    ]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("n", [1, 5])
def test_recordings_that_fail_or_repeat_get_what_they_get_alone(monkeypatch, n, overlap):
    recordings = [[-2, -3], [-2, -3], [-1, -2], [-1, -2], [-2, -1], [-3, -3], [-9]]
    alone = [transcribe([keys], n, False)[0] for keys in recordings]
    monkeypatch.setattr("pipeline.engine.engine.MAX_COPIED_TOKENS", 10)
    assert transcribe(recordings, n, overlap) == alone
    assert alone[0][0] in ("en", "de")
    assert [len(tokens) for tokens in alone[0][1]] == [6] * n
    assert alone[2][1] == alone[4][1] == ["prefill: corrupt"] * n
    assert alone[6] == (None, [[0]] * n)


@pytest.mark.parametrize(
    "params", [ScoreParams(), ChooseParams(((0, 1), (1, 1))), GenerateParams(SamplingOptions(4, n=3), STOP)]
)
def test_a_duplicate_finishes_with_its_original_and_does_not_keep_its_prompt(params):
    engine, prompts = fake_engine(100, 4), [Prompt([1, 2, 1]) for _ in range(3)]
    line = engine.add_requests([(prompt, params) for prompt in prompts[:2]])
    row = engine.add_request(prompts[2], params)
    prompts = list(map(weakref.ref, prompts))
    assert [prompt() is None for prompt in prompts] == [False, True, True]
    found = run_to_end(engine)
    outputs = [*found[line].parts, found[row]]
    assert [output.is_duplicate for output in outputs] == [False, True, True]
    assert all(output.samples is outputs[0].samples for output in outputs)


def test_samples_share_the_ints_of_their_prompt():
    ((first, second),) = generate(fake_engine(100, 4), [[1000, 1001]], 1, n=2)
    assert first.tokens[0] is second.tokens[0]


def test_rows_that_end_in_one_step_keep_their_order():
    engine, params = fake_engine(100, 4), GenerateParams(SamplingOptions(1), STOP)
    ids = [engine.add_requests([(Prompt([1, 2]), params)]), engine.add_request(Prompt([2, 1]), params)]
    assert [output.request_id for output in engine.step()] == ids
