import json
import time

import pytest

from pipeline.errors import BrokenRun, Refusal
from pipeline.results import lock
from pipeline.results.folder import ResultFolder
from tests.support.jobs import start_job


@pytest.mark.slow
def test_a_live_job_keeps_others_out_and_a_dead_one_does_not(run, tiny, write_rows, tmp_path):
    rows = write_rows([{"text": str(at)} for at in range(20_000)])
    job = [f"model={tiny}", "hardware=cpu", f"output.path={tmp_path}/out", "sampling.max_tokens=99"]
    process = start_job(rows, [*job, "scheduler.max_running=1"])
    while not (tmp_path / "out" / "job.json").exists():
        assert process.is_alive()
        time.sleep(0.02)
    for more in ([], ["output.overwrite=true"]):
        with pytest.raises(Refusal, match="Another job is writing"):
            run(rows, *job, *more)
    process.kill()
    process.join()
    assert len(run(rows, *job, "output.overwrite=true", "dataset.limit=2").table) == 2


def test_a_refused_job_leaves_no_folder(run, tmp_path):
    with pytest.raises(Refusal, match="no room"):
        run([{"text": "a"}], f"output.path={tmp_path}/out", "cache.device_size=512")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def store(monkeypatch, tmp_path):
    for name, seconds in {"RENEW": 0.03, "STALE": 1.0, "SETTLE": 0.01}.items():
        monkeypatch.setattr(lock, f"{name}_SECONDS", seconds)
    return ResultFolder(f"memory://{tmp_path}")


def test_a_lease_is_held_while_it_is_renewed(store):
    first = lock.lock_folder(store)
    with pytest.raises(Refusal, match="Another job is writing"):
        lock.lock_folder(store)
    first.check()
    first.release()
    assert not store.exists(lock.LEASE_FILE)
    lock.lock_folder(store).release()


def test_a_lease_that_stands_still_is_taken_and_its_holder_finds_out(store):
    sleeper = lock.lock_folder(store)
    sleeper._released.set()
    taker = lock.lock_folder(store)
    with pytest.raises(BrokenRun, match="taken over"):
        sleeper.check()
    sleeper.release()
    assert json.loads(store.read(lock.LEASE_FILE))["token"] == taker._holder["token"]
    taker.release()


def test_a_disk_that_cannot_lock_gets_a_lease(store, tmp_path, monkeypatch):
    def unsupported(*given):
        raise OSError(9, "Bad file descriptor")

    monkeypatch.setattr(lock.fcntl, "flock", unsupported)
    held = lock.lock_folder(ResultFolder(str(tmp_path)))
    assert (tmp_path / lock.LEASE_FILE).exists()
    held.release()


def test_a_lease_that_was_taken_and_given_up_stays_lost(store):
    sleeper = lock.lock_folder(store)
    sleeper._released.set()
    lock.lock_folder(store).release()
    with pytest.raises(BrokenRun, match="taken over"):
        sleeper.check()
    assert not store.exists(lock.LEASE_FILE)


def test_a_holder_that_sleeps_between_reading_and_renewing_asks_again(store, monkeypatch):
    sleeper = lock.lock_folder(store)
    sleeper._released.set()
    sleeper._thread.join()
    read = sleeper._read

    def read_then_sleep():
        seen = read()
        monkeypatch.setattr(sleeper, "_read", read)
        lock.lock_folder(store).release()
        return seen

    monkeypatch.setattr(sleeper, "_read", read_then_sleep)
    sleeper._renew()
    with pytest.raises(BrokenRun, match="taken over"):
        sleeper.check()
