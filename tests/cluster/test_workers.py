"""The driver and real workers, with a queue in place of Ray, so that every kind of DAG is quick to try."""

import logging
import pickle
import queue
from contextlib import nullcontext
from itertools import cycle, islice

import pytest

from pipeline.cluster.connection import Cluster
from pipeline.cluster.worker import Worker
from pipeline.errors import BrokenRun, Refusal, WorkersLost
from tests.support.documents import text_pdf
from tests.support.jobs import break_after, steady
from tests.support.media import encoded, picture

RAY = "executor=ray", "executor.workers=2", "executor.parcel_rows=4"
ROWS = [
    {"text": f"Document {at % 4} has these words in it. " * 3 + f"Question {at}?", "label": "a"} for at in range(21)
]
ROWS[5]["text"] = None
COUNTS = ("rows", "rows_failed", "input_tokens", "generated_tokens", "media_items", "accuracy", "route")


class Relay:
    dies_after = None  # outputs of each task. As Ray does, the task then runs again and those outputs are skipped

    def __init__(self, pools):
        self._pools, self._shards = pools, queue.SimpleQueue()
        self.send, self.blocks = self._shards.put, 0

    def receive(self):
        *earlier, last = ([self._start(pool) for _ in range(pool.size)] for pool in self._pools)
        for block, worker in zip(iter(self._shards.get, None), cycle(last)):
            for workers in earlier:
                (block,) = workers[0](block)
            if self.dies_after:
                doomed = self._start(self._pools[-1])(block)
                yield from islice(doomed, self.dies_after)
                doomed.close()
            yield from islice(worker(block), self.dies_after, None)

    def close(self):
        self._shards.put(None)

    def _start(self, pool):
        return pool.kind(pickle.loads(pickle.dumps(pool.config)))


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.setattr(
        "pipeline.cluster.executor.connected", lambda *_: nullcontext(Cluster(lambda: [{"CPU": 3}], False))
    )
    monkeypatch.setattr("pipeline.cluster.stream.Stream", Relay)
    monkeypatch.setattr(logging.getLogger("prefold"), "handlers", [])
    monkeypatch.setattr("pipeline.cluster.worker.gc.freeze", lambda: None)
    monkeypatch.setattr("pipeline.cluster.worker.sys.setswitchinterval", lambda _: None)


def check_same(ours, local):
    assert steady(ours.table) == steady(local.table)
    assert [ours.metrics.get(key) for key in COUNTS] == [local.metrics.get(key) for key in COUNTS]
    assert ours.metrics["stage_seconds"].keys() == local.metrics["stage_seconds"].keys()


@pytest.mark.parametrize(
    "options",
    [
        ["sampling.n=2", "sampling.temperature=1", "prefix_match.window_size=8KiB"],
        ["dag=classify", "classify.choices=[a,b]", "evaluate.gold=label"],
        ["dag=score"],
        ["dag=sample_then_vote", "sampling.n=3"],
        ["dag=draft_then_judge"],
        ["dag=map_reduce", "split.tokens=40", "sampling.temperature=1"],
        ["dag=embed_chunks", "split.tokens=40"],
        ["dataset.limit=0"],
    ],
    ids=" ".join,
)
def test_a_dag_gives_the_local_table(run, options):
    check_same(run(ROWS, *options, *RAY), run(ROWS, *options))


def test_a_cascade_ends_on_the_driver(run, tiny):
    options = "dag=cascade", f"cascade.model={tiny}", "classify.choices=[a,b]", "~sampling.max_tokens"
    ours, local = run(ROWS, *options, *RAY), run(ROWS, *options)
    check_same(ours, local)
    assert ours.metrics["rows_escalated"] == local.metrics["rows_escalated"]


def test_branches_that_part_at_the_start(run_graph):
    def ask(question):
        settings = {"prompt": {"template": question + "{{ text }}"}, "sampling": {"max_tokens": 2}}
        return {"_target_": "stages.decode.Decode", "inputs": ["load"], **settings}

    nodes = {"a": ask("A"), "b": ask("B")}
    nodes["both"] = {
        "_target_": "stages.coalesce.Coalesce",
        "inputs": ["a", "b"],
        "columns": ["a_generated_text", "b_generated_text"],
    }
    ours, local = run_graph(ROWS, nodes, *RAY), run_graph(ROWS, nodes)
    check_same(ours, local)


def test_pictures_in_memory(run, multimodal):
    rows = [{"image": encoded(picture(at % 2)), "text": f"What {at}?"} for at in range(4)]
    options = f"model={multimodal('idefics3')}", "prompt.template={{ text }}"
    ours = run(rows, *options, *RAY)
    check_same(ours, run(rows, *options))
    assert ours.metrics["media_encoded"] == 2


def test_a_folder_of_documents(run, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, content in {"a.pdf": text_pdf("hello"), "b.md": b"# Title", "c.docx": b"damaged"}.items():
        (folder / name).write_bytes(content)
    check_same(run(folder, *RAY), run(folder))


def test_a_task_that_is_retried_loses_and_doubles_nothing(run, monkeypatch):
    monkeypatch.setattr(Relay, "dies_after", 2)
    check_same(run(ROWS, *RAY, "executor.parcel_rows=11"), run(ROWS))


@pytest.mark.parametrize(("cores", "blocks", "sizes"), [(1, 0, [2, 1]), (3, 2**30, [2, 2]), (0, 0, [2])])
def test_a_stream_is_renewed_when_a_machine_leaves_or_it_is_old(run, monkeypatch, cores, blocks, sizes):
    nodes, opened, receive = [{"CPU": 3}], [], Relay.receive

    def stalling(stream):
        opened.append(stream._pools[0].size)
        yield from islice(receive(stream), 3 if len(opened) == 1 else None)
        if len(opened) == 1:
            nodes[0], stream.blocks = {"CPU": cores}, blocks

    monkeypatch.setattr("pipeline.cluster.executor.connected", lambda *_: nullcontext(Cluster(lambda: nodes, False)))
    monkeypatch.setattr("pipeline.cluster.driver.CHECK_SECONDS", 0)
    monkeypatch.setattr(Relay, "receive", stalling)
    with nullcontext() if cores else pytest.raises(BrokenRun, match="lost the machines"):
        check_same(run(ROWS, *RAY), run(ROWS))
    assert opened == sizes


@pytest.mark.parametrize("failures", [2, 3])
def test_a_stream_that_ray_gives_up_on_is_opened_again_twice(run, monkeypatch, failures):
    opened, receive = [], Relay.receive

    def failing(stream):
        opened.append(stream)
        yield from islice(receive(stream), 2 if len(opened) <= failures else None)
        raise WorkersLost("gave up")

    monkeypatch.setattr(Relay, "receive", failing)
    with nullcontext() if failures < 3 else pytest.raises(BrokenRun, match="gave up"):
        check_same(run(ROWS, *RAY), run(ROWS))
    assert len(opened) == 3


def test_a_workers_warning_is_shown_once(run, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("pipeline.cluster.worker.Worker.__init__", warned(Worker.__init__))
    run(ROWS, *RAY)
    assert caplog.messages == ["Look out"]


def warned(init):
    def wrapper(worker, config):
        init(worker, config)
        worker._log.handle(logging.makeLogRecord({"msg": "Look out"}))

    return wrapper


def test_a_pool_that_prefills_leaves_the_other_one_token_of_each_row(run, tmp_path):
    ours, local = run(ROWS, *RAY, "executor.prefill_workers=1", f"cache.storage={tmp_path}/store"), run(ROWS)
    check_same(ours, local)
    assert (
        ours.metrics["cached_tokens_storage"] + ours.metrics["cached_tokens_device"]
        == local.metrics["input_tokens"] - 20
    )
    assert ours.metrics["prefill_tokens"] == local.metrics["prefill_tokens"] + 20


@pytest.mark.parametrize(("first", "second"), [(RAY, ()), ((), RAY)], ids=["ray first", "local first"])
def test_either_executor_resumes_the_others_job(run, monkeypatch, tmp_path, first, second):
    options = f"output.path={tmp_path}/job", "scheduler.max_running=2"
    break_after(monkeypatch, 7)
    with pytest.raises(BrokenRun, match="broken off"):
        run(ROWS, *options, *first)
    result = run(ROWS, *options, *second)
    assert 7 <= result.metrics["rows_resumed"] < len(ROWS)
    assert steady(result.table) == steady(run(ROWS).table)


def test_a_worker_with_other_files_is_refused(run, monkeypatch, tmp_path):
    (template := tmp_path / "prompt.j2").write_text("One {{ text }}")
    start = Relay._start
    monkeypatch.setattr(Relay, "_start", lambda *given: template.write_text("Two {{ text }}") and start(*given))
    with pytest.raises(Refusal, match=r"and the driver differ in: prompt\.template"):
        run(ROWS, *RAY, f"prompt.file={template}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["executor.workers=2"], "executor.workers needs executor=ray"),
        (["executor=ray", "executor.prefill_workers=1"], "cache.storage, which is not set"),
        (["executor=ray", "executor.prefill_workers=1", "cache.storage=memory://kv", "dag=score"], "every position"),
        (["executor=ray", "executor.address=ray://127.0.0.1:1"], "does not work through ray://"),
    ],
)
def test_refusals(run, options, message):
    with pytest.raises(Refusal, match=message):
        run(ROWS, *options)
