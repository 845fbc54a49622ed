"""Whole jobs over `cache.storage`."""

import errno
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
from safetensors.torch import load_file, save_file

from pipeline.app.runner import run_job
from pipeline.cache.tiers import store_folder
from pipeline.cache.tiers.store_folder import StoreFolder
from pipeline.config.compose import load_options
from pipeline.errors import BrokenRun, Refusal
from pipeline.report.terminal import plain_console
from tests.support.jobs import start_job, steady

DOCUMENTS = [f"Document {index}: " + f"{index} and so on. " * 24 for index in range(4)]
LOGPROBS = "sampling.logprobs=0"


def asking(question):
    return [{"text": document + question} for document in DOCUMENTS]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "a store, with=signs"


def entries(store):
    return sorted(store.rglob("*.kv"), key=lambda path: (path.stat().st_size, path))


def test_new_questions_of_stored_documents_compute_only_themselves(run, store):
    run(asking("Who?"), f"cache.storage={store}")
    warm, cold = (
        run(asking("Why not?"), f"cache.storage={store}", LOGPROBS, "cache.page_size=5"),
        run(asking("Why not?"), LOGPROBS),
    )
    assert steady(warm.table) == steady(cold.table)
    metrics = warm.metrics
    assert metrics["prefill_tokens"] == len(DOCUMENTS) * len("y not?>\n>assistant\n")
    assert metrics["cached_tokens_storage"] == cold.metrics["prefill_tokens"] - metrics["prefill_tokens"]
    cached = sum(metrics[f"cached_tokens_{tier}"] for tier in ("device", "host", "storage"))
    assert cached == sum(warm.table["num_cached_tokens"].to_pylist())


def test_windows_too_small_to_sort_and_a_pool_of_a_tenth(run):
    rows = [{"text": f"{document} is a passage. " * 9 + question} for question in "abc" for document in range(30)]
    trie = run(rows, "dry_run=true").metrics["prefill_tokens_optimal"]
    small = f"cache.device_size={trie * 768 // 10}", "prefix_match.window_size=2KiB", "scheduler.max_running=2"
    assert run(rows, *small).metrics["prefill_tokens"] > 2 * trie
    assert run(rows, *small, "cache.host_size=16MiB").metrics["prefill_tokens"] <= 1.1 * trie


def test_c3_other_weights_or_arithmetic_find_nothing(run, tiny, store, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    settings = f"model={model}", LOGPROBS
    before = run(asking("?"), *settings, f"cache.storage={store}")
    for other in ("model.precision=int8", "cache.dtype=float32", "hardware.instruction_set=plain"):
        assert run(asking("?")[:1], *settings, f"cache.storage={store}", other).metrics["cached_tokens_storage"] == 0
    weights, status = load_file(model / "model.safetensors"), (model / "model.safetensors").stat()
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    os.utime(model / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    after = run(asking("?"), *settings, f"cache.storage={store}")
    assert steady(after.table) == steady(run(asking("?"), *settings).table) != steady(before.table)
    assert after.metrics["cached_tokens_storage"] == 0


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGES = {
    "cut short": lambda content, _: content[:-100],
    "empty": lambda content, _: b"",
    "a bit of a key": lambda content, _: flipped(content, 26),
    "a bit of a length": lambda content, _: flipped(content, 12),
    "a bit of a value": lambda content, _: flipped(content, len(content) - 200),
    "another entry": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_c4_a_damaged_entry_is_a_miss_and_a_warning_and_is_mended(run, store, caplog, damage):
    settings = f"cache.storage={store}", "cache.write_policy=write_through", LOGPROBS
    cold = run(asking("?"), *settings)
    *_, other, largest = entries(store)
    largest.write_bytes(DAMAGES[damage](largest.read_bytes(), other.read_bytes()))
    again = run(asking("?"), *settings)
    assert (steady(again.table), caplog.text.count("has a damaged entry")) == (steady(cold.table), 1)
    assert again.metrics["prefill_tokens"] > 200
    assert run(asking("?"), *settings).metrics["prefill_tokens"] == len(DOCUMENTS)


@pytest.fixture
def full_disk(monkeypatch):
    opened = Path.open

    def open_file(path, mode="r", *arguments, **settings):
        if ".kv." in path.name:
            path.touch()
            return opened(Path("/dev/full"), mode)
        return opened(path, mode, *arguments, **settings)

    if not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    monkeypatch.setattr(Path, "open", open_file)


def test_c4_a_full_disk_is_a_warning_unless_the_job_is_to_publish(run, store, caplog, full_disk):
    result = run(asking("?"), f"cache.storage={store}", LOGPROBS)
    assert steady(result.table) == steady(run(asking("?"), LOGPROBS).table)
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1
    assert not [path for path in store.rglob("*") if path.is_file()]
    with pytest.raises(BrokenRun, match="Cannot publish"):
        run(asking("?"), f"cache.storage={store}", "dag=prefill")


@pytest.mark.slow
def test_c4_two_jobs_share_a_store_that_is_too_small(run, tiny, store, write_rows, tmp_path):
    rows = [{"text": f"{at % 23} is a passage. " * 9 + str(at)} for at in range(120)]
    bounded = f"cache.storage={store}", "cache.storage_size=1500KB", "cache.device_size=400KB", "hardware.threads=1"
    settings = f"model={tiny}", "hardware=cpu", "sampling.max_tokens=4", LOGPROBS, "prefix_match.window_size=4KiB"
    path = write_rows(rows, "shared.jsonl")
    jobs = [start_job(path, [*settings, *bounded, f"output.path={tmp_path}/job-{at}"]) for at in range(2)]
    expected = steady(run(rows, LOGPROBS).table)
    for at, job in enumerate(jobs):
        job.join()
        assert job.exitcode == 0
        assert steady(run(path, *settings, f"output.path={tmp_path}/job-{at}").table) == expected
    assert 500_000 < sum(path.stat().st_size for path in entries(store)) <= 1_500_000


def test_a_decode_only_job_in_another_process_computes_one_token_a_row(run, tiny, store, write_rows, tmp_path):
    path = write_rows(asking("Who?") + asking("Why?") + [{"text": "Short"}], "shared.jsonl")
    storage = f"cache.storage={store}"
    job = start_job(
        path, [f"model={tiny}", "hardware=cpu", "dag=prefill", storage, f"output.path={tmp_path}/published"]
    )
    job.join()
    decoded = run(path, "dag=decode", storage, LOGPROBS)
    assert decoded.metrics["prefill_tokens"] == decoded.metrics["rows"] == 9
    assert steady(decoded.table) == steady(run(path, LOGPROBS).table)


def test_a_prefill_job_does_not_show_its_token_counts_as_answers(tiny, store, write_rows, tmp_path, capsys):
    job = [f"dataset={write_rows(asking('?'))}", f"model={tiny}", "hardware=cpu", f"output.path={tmp_path}/job"]
    run_job(load_options([*job, "dag=prefill", f"cache.storage={store}"]), plain_console(), 0)
    assert re.search(r"^row +text +prompt tokens *$", capsys.readouterr().out, re.MULTILINE)


def test_pruning_keeps_what_was_used_last_and_the_way_to_it(run, store):
    run(asking("?"), f"cache.storage={store}")
    (store / "kv-1" / "00").mkdir(exist_ok=True)
    (foreign := store / "kv-1" / "00" / "notes.txt").write_text("mine")
    by_age = sorted(store.rglob("*.kv"), key=lambda path: (not path.stem.endswith("0" * 16), path.stat().st_size))
    for age, path in enumerate(by_age):
        os.utime(path, (age, age))  # the first of the tree is the oldest, and then the small ones, which could fit
    run([{"text": DOCUMENTS[2] + "?"}], f"cache.storage={store}")
    folder = StoreFolder(str(store))
    root = next(path for path in entries(store) if path.stem.endswith("0" * 16))
    os.utime(root, (0, 0))
    folder.prune(folder.files(), 520_000)
    assert len(entries(store)) == 3
    assert run([{"text": DOCUMENTS[2] + "?"}], f"cache.storage={store}").metrics["prefill_tokens"] == 1

    command = [sys.executable, "-m", "pipeline.cache", store]
    assert "holds 3 entries, 0.4 MiB" in subprocess.check_output(command, text=True)
    assert "holds 0 entries" in subprocess.check_output([*command, "--prune", "0"], text=True)
    assert (entries(store), foreign.read_text()) == ([], "mine")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cache.storage_size=1GiB"], "which is not set"),
        (["cache.write_policy=write_back"], "no tier to write to"),
        (["cache.enabled=false", "cache.host_size=1GiB"], "no effect with cache.enabled=false"),
        (["cache.host_size=10"], "no room for one token"),
        ([f"cache.storage={__file__}"], "it is a file"),
        (["cache.storage=nowhere://cache"], "nowhere"),
        (["dag=prefill"], "Set cache.storage"),
        (["dag=decode", "cache.storage=memory://empty"], "that dag=prefill has written to"),
    ],
)
def test_refusals(run, overrides, message):
    with pytest.raises(Refusal, match=message):
        run(asking("?"), *overrides)


def test_publishing_more_than_fits_breaks_off_and_a_decode_that_misses_warns(run, store, caplog):
    with pytest.raises(BrokenRun, match="do not fit"):
        run(asking("?"), "dag=prefill", f"cache.storage={store}", "cache.storage_size=500KB")
    run(asking("?"), "dag=decode", f"cache.storage={store}")
    assert "cache.storage lacked" in caplog.text


def test_a_store_that_goes_silent_is_a_warning(run, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(store_folder, "CALL_SECONDS", 0.2)
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "cat_file", lambda *_: released.wait())
    try:
        assert run(asking("?"), "cache.storage=memory://silent").metrics["rows_failed"] == 0
    finally:
        released.set()
    assert "no answer in 0.2 s" in caplog.text
