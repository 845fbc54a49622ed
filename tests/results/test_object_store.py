"""A job on a real S3 server, which the test starts on loopback."""

import json
import signal
import socket
import subprocess
import threading
import time

import fsspec
import pytest

from pipeline.core.file_systems import open_location
from pipeline.errors import Refusal
from tests.results.bare_job import BareJob
from tests.support.jobs import start_job, steady
from tests.support.tools import tool

ROWS = [{"id": f"{at:04}", "text": f"passage {at % 5}, question {at}"} for at in range(400)]
SETTINGS = (
    "sampling.temperature=1",
    "sampling.max_tokens=40",
    "scheduler.max_running=4",
    "prefix_match.window_size=64KiB",
)


class Server:
    def __init__(self, folder):
        self.bucket = folder / "bucket"
        self.bucket.mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self):
        options = ["--addr", f"127.0.0.1:{self.port}", "--auth-key", "key,secret", "--config", "/dev/null", "-q"]
        self._process = subprocess.Popen([tool("rclone"), "serve", "s3", self.bucket.parent, *options])
        while True:
            assert self._process.poll() is None
            with socket.socket() as client:
                if not client.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.02)

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path / "server")
    (server.bucket / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (server.bucket / "big").write_bytes(bytes(range(256)) * 2**12)
    server.environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    s3 = fsspec.get_filesystem_class("s3")
    s3.clear_instance_cache()
    monkeypatch.setattr(s3, "retries", 1)  # so that it is our patience that is tested
    server.start()
    yield server
    server.kill()


def wait_for(pattern, server):
    while not list(server.bucket.glob(pattern)):
        time.sleep(0.01)


@pytest.mark.slow
def test_a_job_reads_writes_resumes_and_outlives_a_restart(run, tiny, server):
    dataset, job = "s3://bucket/rows.jsonl", [f"model={tiny}", "hardware=cpu", "output.path=s3://bucket/out", *SETTINGS]
    # Not during an upload of job.json: S3 would keep the old file, but rclone's server deletes it.
    process = start_job(dataset, job, 0.02, server.environment, dies_after="journal/segment-00000000.journal")
    process.join()
    assert process.exitcode == -signal.SIGKILL

    outage = []

    def restart():
        wait_for("out/data.parquet/part-00000001.parquet", server)
        server.kill()
        outage.append(not (server.bucket / "out" / "metrics.json").exists())
        time.sleep(2)
        server.start()

    threading.Thread(target=restart, daemon=True).start()
    result = run(dataset, *job)
    assert steady(result.table) == steady(run(ROWS, *SETTINGS).table)
    assert outage == [True]
    assert 0 < result.metrics["rows_resumed"] < 400
    assert not list(server.bucket.glob("out/journal/*.journal"))


@pytest.mark.slow
def test_lines_are_uploaded_and_the_result_is_a_dataset(server):
    line = b"x" * 1023
    BareJob("s3://bucket/rows.jsonl", path="s3://bucket/out", format="openai").run([3], (line for _ in range(2**17)))
    assert (server.bucket / "out" / "data.jsonl").stat().st_size == 2**27
    assert not BareJob("s3://bucket/rows.jsonl", path="s3://bucket/out", format="openai").run()
    dataset = BareJob("s3://bucket/out", path="s3://bucket/next").dataset
    assert (dataset.prefix, dataset.folder) == ("step2_", "s3://bucket")
    assert [at for at, error in enumerate(next(dataset.chunks()).errors) if error] == [3]


@pytest.mark.slow
def test_a_job_is_updated(run, server):
    job = (*SETTINGS, "sampling.max_tokens=2", "prompt.template={{ text }}", "dataset.key=id")
    for rows in (ROWS[:9], ROWS[11:1:-1]):
        result = run(rows, *job, "output.path=s3://bucket/out", "output.update=true")
    assert result.metrics["rows_reused"] == 7
    assert steady(result.table) == steady(run(rows, *job).table)
    assert not list(server.bucket.glob("out/update.journal/*.journal"))


def test_a_read_goes_on_where_the_server_left_it(server):
    filesystem, path = open_location("s3://bucket/big", "dataset")
    filesystem._filesystem.default_block_size = 2**16
    assert filesystem.isfile(path)
    with filesystem.open(path) as stream:
        head = stream.read(1000)
        server.kill()
        threading.Timer(1, server.start).start()
        assert head + stream.read() == bytes(range(256)) * 2**12


def test_a_store_that_never_answers_is_refused(run, server):
    server.kill()
    with pytest.raises(Refusal, match="dataset=s3://bucket/rows"):
        run("s3://bucket/rows.jsonl")
    with pytest.raises(Refusal, match="s3://bucket/out"):
        run(ROWS, "output.path=s3://bucket/out")


def test_a_cache_in_a_bucket_serves_the_next_job_and_is_pruned(run, server):
    rows, storage = [{"text": f"{at} " * 40} for at in range(4)], "cache.storage=s3://bucket/cache"
    cold, warm = run(rows, storage), run(rows, storage)
    assert (warm.metrics["prefill_tokens"], steady(warm.table)) == (len(rows), steady(cold.table))
    run(ROWS[:1], storage, "cache.storage_size=200KB")
    assert 0 < sum(path.stat().st_size for path in server.bucket.glob("cache/*/*/*.kv")) <= 200_000
