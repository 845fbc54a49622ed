"""The profile run is as large as the job can be, and a kept model makes room again for a larger job."""

import shutil

import pytest

import pipeline
from pipeline.backends.torch.backend import TorchBackend
from pipeline.config.validate import validate
from pipeline.engine import profile_run
from pipeline.engine.params import NO_LIMIT
from pipeline.engine.profile_run import JobSize
from pipeline.models.decoder import Decoder
from pipeline.plan import model_pool
from tests.support.checkpoints import VOCABULARY
from tests.support.engines import generate, random_tokens
from tests.support.hardware import only
from tests.support.search_models import add_modules, pooling
from tests.support.torch_operations import LargestTensor

ROWS = [{"text": f"Row {index}."} for index in range(3)]
LINE = {
    "custom_id": "a",
    "method": "POST",
    "url": "/v1/completions",
    "body": {"prompt": "Hello", "n": 5, "max_tokens": 2},
}


@pytest.fixture
def sizes(monkeypatch):
    found, size = [], model_pool.job_size
    monkeypatch.setattr(model_pool, "job_size", lambda *arguments: found.append(size(*arguments)) or found[-1])
    return found


@pytest.mark.parametrize(
    ("rows", "given", "expected"),
    [
        (ROWS, ["sampling.n=2", "sampling.temperature=1"], JobSize(6)),
        (ROWS, ["sampling.max_tokens=1"], JobSize(3, decodes=False)),
        (ROWS, ["dag=score"], JobSize(3, decodes=False)),
        (ROWS, ["dag=classify", "classify.choices=[yes,no]"], JobSize(NO_LIMIT)),
        (ROWS, ["dag=embed_chunks"], JobSize(NO_LIMIT, decodes=False)),
        ([LINE], [], JobSize(NO_LIMIT)),
    ],
)
def test_a_plan_bounds_its_requests_where_it_can(run, sizes, rows, given, expected):
    run(rows, *given)
    assert sizes == [expected]


def test_a_search_models_texts_have_a_known_length(run, sizes, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "embedder")
    add_modules(folder, pooling("lasttoken", word_embedding_dimension=72))
    run(ROWS, f"model={folder}", "dag=embed", "prompt.max_length=20")
    assert sizes == [JobSize(3, 20, decodes=False)]


def test_attention_that_reads_in_place_is_not_profiled_at_the_end_of_the_context():
    options = validate({"scheduler": {"chunk_tokens": 4096}})
    gathering, in_place = (profile_run.largest_steps(options, 2**17, 10, gathers_kv=flag) for flag in (True, False))
    assert [len(step.tokens) for step in in_place] == [len(step.tokens) for step in gathering]
    assert [max(max(step.positions) for step in steps) + 1 for steps in (gathering, in_place)] == [2**17, 4096]


@only("torch")
def test_a_small_jobs_profile_run_is_small_and_still_covers_it(hardware, tiny):
    sampling = {"temperature": 1.0, "top_p": 0.9, "n": 2}
    engine, options = hardware.engine(tiny, sampling=sampling), validate({"sampling": sampling})
    steps = profile_run.largest_steps(options, 1024, VOCABULARY, JobSize(requests=6, length=40))
    assert {(len(step.tokens), max(step.positions)) for step in steps} == {(240, 39)}
    with LargestTensor() as profiled:
        engine.model.profile_run(steps, profile_run.PAGES * 16)
    with LargestTensor() as real:
        generate(engine, [random_tokens(37, seed) for seed in range(3)], 3, **sampling)
    assert 0 < real.largest <= profiled.largest


@only("torch")
def test_a_kept_model_sizes_its_cache_again_for_a_larger_job(hardware, tiny, tmp_path, monkeypatch):
    profiled, models = [], set()

    def profile(model, steps, *sizes):
        assert not any(len(cache.rows) for cache in model._caches)
        profiled.append(max(len(step.recurrent_spans) for step in steps))
        models.add(model)

    # As on a GPU.
    monkeypatch.setattr(TorchBackend, "has_own_memory", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(TorchBackend, "cache_budget", lambda backend, run_profile: run_profile() or 2**22)
    monkeypatch.setattr(Decoder, "profile_run", profile)
    settings = f"model={tiny}", *hardware.overrides(), "scheduler.max_running=8", "sampling.max_tokens=2"
    with pipeline.open_engine(settings) as engine:
        rows = [{"text": f"Row {index}."} for index in range(12)]
        tables = [engine.run(rows[:count], [f"output.path={tmp_path}/{count}"]).table for count in (3, 2, 4, 12)]
    assert (profiled, len(models)) == ([3, 8], 1)
    assert tables[-1]["generated_tokens"][:3] == tables[0]["generated_tokens"]
