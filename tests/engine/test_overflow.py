"""Float16 as the default of a chip that emulates bfloat16. MLX's CPU stands in for one."""

import json
import weakref
from pathlib import Path

import mlx.core as mx
import pytest

import pipeline
from pipeline.backends import hardware
from pipeline.core.compatibility import FIRST_VERSION
from pipeline.plan import model_pool
from tests.support.checkpoints import byte_tokenizer, save_tiny
from tests.support.hybrids import edit_weights
from tests.support.parity import save_named

MLX = ["hardware=mlx", "hardware.device=cpu", "prompt.chat=false", "scheduler.max_running=2"]
GENERATE = [*MLX, "sampling.max_tokens=3"]
ROWS = [{"text": text} for text in ("a", "b", "c", "d", "x~", "y", "z")]


@pytest.fixture
def on_an_m1(monkeypatch):
    monkeypatch.setattr(hardware, "emulates_bfloat16", lambda name, device: True)


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """A model that overflows only in a row with a tilde, so that no check at start-up would find it."""

    def enlarge(tensors):
        tensors["model.embed_tokens.weight"][byte_tokenizer().encode("~")[-1]] *= 1e6
        return tensors

    folder = save_tiny(tmp_path_factory.mktemp("overflowing"), num_hidden_layers=1)
    edit_weights(folder, enlarge)
    return folder


def number_type(result):
    return result.metrics["device"].rstrip(")").split()[-1]


@pytest.mark.parametrize(
    ("chip", "emulates"), [("Apple M1", True), ("Apple M2 Ultra", True), ("Apple M3 Pro", False), ("Apple M10", False)]
)
def test_which_chips_emulate_bfloat16(chip, emulates, monkeypatch):
    monkeypatch.setattr(hardware, "missing_metal", lambda: None)
    monkeypatch.setattr(mx, "device_info", lambda device: {"device_name": chip})
    assert hardware.emulates_bfloat16("metal", None) == hardware.emulates_bfloat16("mlx", "gpu") == emulates
    assert not hardware.emulates_bfloat16("mlx", "cpu") and not hardware.emulates_bfloat16("cpu", None)


def test_it_is_the_default_but_for_a_family_that_overflows(on_an_m1, run, tmp_path):
    assert number_type(run(ROWS[:1], *GENERATE)) == "float16"
    assert number_type(run(ROWS[:1], *GENERATE, f"model={save_named('gemma3_text', tmp_path / 'other')}")) != "float16"


@pytest.mark.parametrize(
    ("job", "column"),
    [
        (GENERATE, "generated_text"),
        ([*MLX, "dag=embed"], "embedding"),
        ([*MLX, "dag=classify", "classify.choices=[a,bc]"], "choice"),
    ],
    ids=["generate", "embed", "classify"],
)
def test_no_row_fails_that_bfloat16_answers(on_an_m1, run, overflowing, job, column, caplog):
    job = [*job, f"model={overflowing}"]
    asked_for = run(ROWS, *job, "hardware.dtype=float16")
    assert asked_for.metrics["rows_failed"] == 1 and "overflowed" not in caplog.text

    result, wide = run(ROWS, *job), run(ROWS[4:], *job, "hardware.dtype=bfloat16")
    assert result.metrics["rows_failed"] == 0 and caplog.text.count("overflowed float16") == 1
    assert number_type(result) == "bfloat16"
    assert result.table[column][0] == asked_for.table[column][0]
    assert result.table[column][4] == wide.table[column][0]
    assert result.metrics["prefill_tokens"] > asked_for.metrics["prefill_tokens"]  # both engines are counted


def test_the_weights_are_never_held_twice(on_an_m1, run, overflowing, monkeypatch):
    assemble, models = model_pool.assemble_engine, []

    def watched(*arguments):
        assert not any(model() for model in models)
        engine = assemble(*arguments)
        models.append(weakref.ref(engine.model))
        return engine

    monkeypatch.setattr(model_pool, "assemble_engine", watched)
    run(ROWS, *GENERATE, f"model={overflowing}", "speculation=ngram")
    assert len(models) == 2


def test_the_rows_that_finished_in_float16_are_stored(on_an_m1, run, overflowing, tmp_path):
    job = [*GENERATE, f"model={overflowing}", f"cache.storage={tmp_path / 'store'}", "cache.write_policy=write_through"]
    rows = [{"text": text} for text in ("finite", "x~")]
    run(rows, *job, "dag=prefill")
    table = run(rows[:1], *job, "dag=decode").table
    assert table["num_cached_tokens"][0].as_py() == table["num_input_tokens"][0].as_py() - 1


def test_a_row_that_bfloat16_cannot_answer_still_fails_alone(on_an_m1, run, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][byte_tokenizer().encode("~")[-1]] = float("nan")
        return tensors

    edit_weights(path := save_tiny(tmp_path / "spoilt", num_hidden_layers=1), spoil)
    errors = run(ROWS, *GENERATE, f"model={path}").table["error"].to_pylist()
    assert [bool(error) for error in errors] == ["~" in row["text"] for row in ROWS]


@pytest.mark.slow
def test_an_overflow_changes_no_later_job_of_a_kept_model(on_an_m1, overflowing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pipeline.open_engine([*GENERATE, f"model={overflowing}"]) as engine:
        first = engine.run(ROWS)
        answers = first.table["generated_text"]
        again = engine.run(ROWS, ["output.overwrite=true"])
        assert (again.path, again.table["generated_text"]) == (first.path, answers)
        assert number_type(engine.run(ROWS[:2])) == "float16"


def test_a_folder_of_the_release_goes_on_in_bfloat16(on_an_m1, tiny, write_rows, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    rows, job = write_rows(ROWS), [*GENERATE, f"model={tiny}"]
    begun = pipeline.run(rows, [*job, "hardware.dtype=bfloat16", "dataset.limit=2"])
    record = Path(begun.path, "job.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"behaviour_version": FIRST_VERSION}))

    finished = pipeline.run(rows, job)
    assert (finished.path, number_type(finished), finished.metrics["rows_resumed"]) == (begun.path, "bfloat16", 2)
    assert "still computes in bfloat16" in caplog.text
    assert number_type(pipeline.run(rows, [*job, "output.overwrite=true"])) == "float16"
