"""Estimates against the counts of the real job. No test looks at a time."""

import json
import random
import shutil

import numpy as np
import pytest

import pipeline
from pipeline.app.sweep import run_sweep
from pipeline.engine.engine import Engine
from pipeline.errors import BrokenRun, Refusal
from pipeline.estimate.steps import TimedStep, Work, fit_cost
from pipeline.report.estimate import Estimate, show_estimate
from pipeline.report.terminal import plain_console
from tests.support.jobs import break_after, snapshot
from tests.support.media import encoded, picture, tone, wav

EXACT_LENGTH = "sampling.ignore_eos=true"
LABELS = "dag=classify", "classify.choices=[a long day,a long year,life]"


def questions(documents=8, each=5):
    """Shuffled questions about documents, under one instruction."""
    chance = random.Random(0)

    def words(count):
        return " ".join(chance.choices(["time", "year", "people", "way", "day", "man", "life", "hand"], k=count))

    instruction, texts = words(20), [words(15) for _ in range(documents)]
    rows = [{"prompt": f"{instruction} {text} {words(4)}"} for text in texts for _ in range(each)]
    chance.shuffle(rows)
    return rows


def estimate_of(run, rows, *overrides):
    return run(rows, *overrides, "estimate=true").metrics["estimate"]


@pytest.mark.parametrize(
    "overrides",
    [
        [EXACT_LENGTH],
        pytest.param([EXACT_LENGTH, "cache.enabled=false"], marks=pytest.mark.slow),
        [EXACT_LENGTH, "sampling.n=3", "sampling.temperature=1", "scheduler.max_running=16"],
        pytest.param([EXACT_LENGTH, "dag=sample_then_vote"], marks=pytest.mark.slow),
        pytest.param([EXACT_LENGTH, "dag=draft_then_judge"], marks=pytest.mark.slow),
        [*LABELS],
        pytest.param([*LABELS, "classify.method=best"], marks=pytest.mark.slow),
        ["dag=score"],
        pytest.param(["dag=embed"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_a_quarter_of_the_rows_foretell_the_work_of_all(run, overrides):
    rows = questions() + questions()[:8]
    estimate, real = estimate_of(run, rows, *overrides), run(rows, *overrides).metrics
    assert (estimate["rows_sampled"], estimate["rows_tokenised"]) == (12, 48)
    assert estimate["prefill_tokens"] == pytest.approx(real["prefill_tokens"], rel=0.1)
    assert estimate["generated_tokens"] == pytest.approx(real["generated_tokens"], rel=0.1)
    assert estimate["steps"] == pytest.approx(real["steps"], rel=0.3, abs=2)
    assert 0 < estimate["run_seconds_low"] < estimate["run_seconds"] < estimate["run_seconds_high"]


def test_a_small_cache_holds_few_rows_and_so_takes_more_steps(run):
    overrides = EXACT_LENGTH, "cache.device_size=200KB"
    real = run(questions(), *overrides).metrics["steps"]
    assert real > 100 and estimate_of(run, questions(), *overrides)["steps"] == pytest.approx(real, rel=0.3)


def test_the_time_is_that_of_the_jobs_wider_steps(run, monkeypatch):
    """On a clock that only steps advance. Scaling the sample's time by the rows would give far too much."""
    now, init = [1.0], Engine.__init__

    def with_clock(engine, model, *arguments):
        def timed(step, run=model.run):
            now[0] += 0.02 + 1e-3 * len(step.tokens) + 5e-4 * len(step.logits_indexes) + 2e-6 * sum(step.positions)
            return run(step)

        model.run = timed
        init(engine, model, *arguments)

    monkeypatch.setattr(Engine, "__init__", with_clock)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    overrides = EXACT_LENGTH, "sampling.max_tokens=24"
    sampled, real = run(questions(), *overrides, "estimate=true").metrics, run(questions(), *overrides).metrics
    assert sampled["estimate"]["run_seconds"] == pytest.approx(real["run_seconds"], rel=0.05)
    assert sampled["run_seconds"] * 4 > 1.5 * real["run_seconds"]


def test_a_large_dataset_is_judged_by_blocks_from_all_over_it(run, monkeypatch):
    monkeypatch.setattr("pipeline.inputs.reader.CHUNK_ROWS", 10)
    monkeypatch.setattr("pipeline.estimate.excerpt.MAX_ROWS", 80)
    rows = sorted(questions(documents=48), key=str)
    estimate, real = estimate_of(run, rows), run(rows, "dry_run=true").metrics
    assert estimate["rows_tokenised"] == 80 and "far apart" in estimate["notes"][0]
    assert estimate["prefill_tokens"] == pytest.approx(real["prefill_tokens_optimal"], rel=0.1)


def test_answer_lengths_come_from_the_whole_dataset_and_widen_the_range(run):
    rows = [{"prompt": f"Row {at}", "most": 1 if at < 64 else 12} for at in range(128)]
    uneven = estimate_of(run, rows, EXACT_LENGTH, "sampling.max_tokens=12", "sampling.max_tokens_column=most")
    even = estimate_of(run, rows, EXACT_LENGTH)
    assert uneven["generated_tokens"] == pytest.approx(64 * 13, rel=0.3)
    assert uneven["run_seconds_high"] / uneven["run_seconds"] > 1.01 * even["run_seconds_high"] / even["run_seconds"]


@pytest.mark.slow
def test_a_cascade_counts_the_rows_that_reach_its_second_model(run, tiny, tmp_path):
    large = shutil.copytree(tiny, tmp_path / "large")
    overrides = "dag=cascade", "~sampling.max_tokens", "classify.choices=[day,year]", f"cascade.model={large}"
    none, every = (estimate_of(run, questions(), *overrides, f"cascade.threshold={least}") for least in (0, 1))
    assert "No sampled row reached" in none["notes"][0] and not every["notes"]
    assert every["prefill_tokens"] > 1.8 * none["prefill_tokens"]


def test_a_picture_counts_once(run, multimodal):
    rows = [{"image": encoded(picture(at % 3)), "prompt": f"What is {at}?"} for at in range(12)]
    model = f"model={multimodal('idefics3')}"
    assert estimate_of(run, rows, model)["prefill_tokens"] == run(rows, model).metrics["prefill_tokens"]


@pytest.mark.slow
def test_recordings(run, multimodal):
    rows, model = [{"audio": wav(tone(hertz=200 + at))} for at in range(8)], f"model={multimodal('whisper')}"
    real = run(rows, model).metrics["prefill_tokens"]
    assert estimate_of(run, rows, model)["prefill_tokens"] == pytest.approx(real, rel=0.1)


def test_nothing_is_written(tiny, write_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_rows(questions(2))
    result = pipeline.run(path, [f"model={tiny}", "sampling.max_tokens=2", "output.export=all.csv", "estimate=true"])
    assert list(tmp_path.iterdir()) == [path] and result.path is None
    assert json.loads(json.dumps(result.metrics))["rows"] == 2


def test_only_the_rows_that_are_left_count_and_their_folder_is_not_touched(run, tmp_path, write_rows, monkeypatch):
    path, folder = write_rows(questions()), tmp_path / "begun"
    overrides = f"output.path={folder}", "scheduler.max_running=4"
    break_after(monkeypatch, 20)
    with pytest.raises(BrokenRun):
        run(path, *overrides)
    before = snapshot(folder)
    left, afresh = estimate_of(run, path, *overrides), estimate_of(run, path, *overrides, "output.overwrite=true")
    with pytest.raises(Refusal, match="holds another job"):
        estimate_of(run, path, *overrides, "sampling.max_tokens=5")
    assert snapshot(folder) == before
    assert (left["rows_left"], afresh["rows_left"]) == (40 - run(path, *overrides).metrics["rows_resumed"], 40)
    assert estimate_of(run, path, *overrides)["rows_left"] == 0


def test_an_update_counts_only_the_new_rows(run, tmp_path):
    rows, folder = questions(4), tmp_path / "kept"
    run(rows[:12], f"output.path={folder}")
    before = snapshot(folder)
    assert estimate_of(run, rows[::-1], f"output.path={folder}", "output.update=true")["rows_left"] == 8
    assert snapshot(folder) == before


def test_rows_that_fail_in_the_model_count_as_work(run):
    rows = [row | {"most": 2 + 4 * (at % 2)} for at, row in enumerate(questions())]
    overrides = "sampling.regex=[ab]{4}", "sampling.max_tokens=6", "sampling.max_tokens_column=most"
    estimate, real = estimate_of(run, rows, *overrides), run(rows, *overrides).metrics
    assert real["rows_failed"] and estimate["prefill_tokens"] == real["prefill_tokens"]


def test_an_open_engine_times_prompts_that_it_had_cached(tiny, write_rows):
    with pipeline.open_engine([f"model={tiny}", "hardware=cpu", "sampling.max_tokens=2"]) as engine:
        first, second = (engine.run(write_rows(questions(2)), ["estimate=true"]).metrics for _ in range(2))
    assert first["prefill_tokens"] == second["prefill_tokens"]


def test_a_store_is_left_out_of_the_estimate_and_not_of_the_job_after_it(tiny, tmp_path, caplog):
    cache = {"storage": tmp_path / "kv", "storage_size": "1GiB", "write_policy": "write_through"}
    job, options = {"model": tiny, "max_tokens": 1, "output": tmp_path / "out"}, {"hardware": "cpu", "cache": cache}
    assert pipeline.run(questions(1), options=options | {"estimate": True}, **job).metrics["estimate"]["rows_sampled"]
    assert "leaves out cache.storage" in caplog.text and not list(tmp_path.iterdir())
    pipeline.run(questions(1), options=options, **job)
    pipeline.unload_model()
    assert list(tmp_path.glob("kv/**/*.kv"))


@pytest.mark.parametrize("option", ["dry_run=true", "executor=ray", "dag=prefill"])
def test_what_cannot_be_estimated_is_refused(run, tmp_path, option):
    with pytest.raises(Refusal, match="estimate=true"):
        estimate_of(run, questions(1), option, f"cache.storage={tmp_path}/kv")
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_an_open_engine_with_a_store_refuses(tiny, tmp_path):
    settings = [f"model={tiny}", "hardware=cpu", f"cache.storage={tmp_path}/kv"]
    with pipeline.open_engine(settings) as engine, pytest.raises(Refusal, match="this engine writes to"):
        engine.run(["one"], ["estimate=true"])


def test_failed_rows_are_noted_and_a_sample_of_only_those_is_refused(run):
    rows = [{"a": at % 2} for at in range(40)]
    assert "sampled rows failed" in estimate_of(run, rows, "prompt.template={{ 1 / a }}")["notes"][0]
    with pytest.raises(Refusal, match=r"Every row of the sample failed.*division"):
        estimate_of(run, rows, "prompt.template={{ a / 0 }}")


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_job_of_very_few_rows(run, rows):
    assert estimate_of(run, questions(1), f"dataset.limit={rows}")["rows_sampled"] == min(rows, 1)


@pytest.mark.slow
def test_a_sweep_estimates_each_job(tiny, write_rows, tmp_path, capfd):
    path = write_rows(questions(2))
    arguments = [f"dataset={path}", f"model={tiny}", "sampling.max_tokens=2,3", f"output.path={tmp_path}/sweep"]
    assert run_sweep([*arguments, "estimate=true"], None, plain_console()) == 0
    assert capfd.readouterr().out.count("Estimate for 10 rows") == 2 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("seed", range(5))
def test_the_fit_finds_the_rates_and_sets_the_warm_up_apart(seed):
    chance = np.random.default_rng(seed)
    rates = chance.random(5) * chance.permutation([0, 1, 1, 1, 1])
    works = [Work(1, *chance.integers(1, 500, 4)) for _ in range(12)]
    cost = fit_cost([TimedStep(work, 1, rates @ work + 70 * (at == 0)) for at, work in enumerate(works)])
    assert cost.rates == pytest.approx(rates, abs=1e-6) and cost.warm_up_seconds == pytest.approx(70)


def test_figures_are_printed_to_two_digits(capsys):
    times = {"run_seconds": 8_123.0, "run_seconds_low": 6_543.0, "run_seconds_high": 300_000.0, "startup_seconds": 4.26}
    sizes = {"peak_memory_bytes": 1_234_567_890, "prefill_tokens": 123_456_789}
    show_estimate(plain_console(), Estimate(1000, 900, 16, 900, **times, **sizes))
    printed = capsys.readouterr().out
    assert "about 2.3 h (110 min to 3.5 days), after 4.3 s of start-up" in printed
    assert all(text in printed for text in ("900 rows that are left (100 are done)", "1.1 GiB", "120,000,000"))
