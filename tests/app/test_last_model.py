"""The model that the keyword form keeps loaded."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.app.last_model import LAST_MODEL
from pipeline.engine import assemble
from pipeline.errors import BrokenRun, Refusal
from tests.support.checkpoints import save_tiny
from tests.support.jobs import break_after, steady
from tests.support.parity import save_named

ROWS = [{"text": f"The same long start, which the cache keeps for the next job. {end}"} for end in "AB"]
LOGPROBS = {"sampling.logprobs": 0}


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each model that is loaded."""
    models, load_model = [], assemble.load_model

    def recording(*arguments):
        models.append(weakref.ref(model := load_model(*arguments)))
        return model

    monkeypatch.setattr(assemble, "load_model", recording)
    return models


@pytest.fixture
def cold(run):
    return lambda *overrides: steady(run(ROWS, "sampling.logprobs=0", "sampling.max_tokens=3", *overrides).table)


def test_it_is_kept_swapped_and_freed(ask, cold, loads):
    ask(ROWS, choices=["a", "b"])
    with pytest.raises(Refusal):
        ask(ROWS, template="{{ txet }}")
    with pytest.raises(Refusal):
        ask(ROWS, {"media.translate": True})
    warm = ask(ROWS, LOGPROBS)
    assert (len(loads), warm.metrics["prefill_tokens"]) == (1, 2)
    rounded = ask(ROWS, LOGPROBS | {"model.precision": "int8"})
    assert cold() == steady(warm.table) != steady(rounded.table) == cold("model.precision=int8")

    assert loads[1]() is not None
    pipeline.unload_model()
    gc.collect()
    assert [model() for model in loads] == [None] * 4


def test_it_is_reloaded_when_its_files_change(ask, cold, write_rows, tmp_path):
    path = save_tiny(tmp_path / "model")
    answers = [steady(ask(ROWS, LOGPROBS, model=path).table)]

    file = path / "model.safetensors"
    status, weights = file.stat(), load_file(file)
    save_file({name: -tensor for name, tensor in weights.items()}, file, {"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    answers.append(steady(ask(ROWS, LOGPROBS, model=path).table))

    (path / "chat_template.json").write_text("{}")  # a new file, which changes the job's fingerprint
    ask(write_rows(ROWS), LOGPROBS, model=path, output=tmp_path / "same")
    assert cold(f"model={path}", f"output.path={tmp_path}/same") == answers[1] != answers[0]

    (path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert steady(ask(ROWS, LOGPROBS, model=path).table) == cold(f"model={path}") != answers[1]


def test_a_job_that_breaks_off_does_not_spoil_the_next(ask, cold, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = cold()
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.models.paged.PagedModel.run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ask(ROWS, LOGPROBS)
    assert steady(ask(ROWS, LOGPROBS).table) == expected
    break_after(monkeypatch, 1)
    with pytest.raises(BrokenRun):
        ask(ROWS, LOGPROBS)
    assert steady(ask(ROWS, LOGPROBS).table) == expected


@pytest.mark.slow
def test_from_threads(ask, cold):
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: steady(ask(ROWS, LOGPROBS).table), range(2))
    assert first == second == cold()


@pytest.mark.slow
def test_a_step_may_have_the_same_checkpoint_in_another_precision(ask, loads):
    for _ in range(2):
        ask(ROWS, {"dag.tokenize.model": {"precision": "int8"}})
    assert len(loads) == 1


@pytest.mark.slow
def test_the_general_route_starts_with_an_empty_cache(ask, loads, tmp_path):
    path = save_named("gpt2", tmp_path / "model")
    first, second = (ask(ROWS, LOGPROBS, model=path) for _ in range(2))
    assert (len(loads), second.metrics["route"]) == (1, "general")
    assert second.metrics["prefill_tokens"] == first.metrics["prefill_tokens"]
    assert steady(second.table) == steady(first.table)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_leaves_it_alone(ask):
    ask(ROWS)
    if not (child := os.fork()):
        os._exit(LAST_MODEL._model is not None)
    assert os.waitpid(child, 0)[1] == 0
    assert ask(ROWS).metrics["prefill_tokens"] == 2
