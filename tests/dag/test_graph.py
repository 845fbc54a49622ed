import threading
import time

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from pipeline.dag.executor import LocalExecutor
from pipeline.dag.stage import Operator, Stage
from pipeline.errors import BrokenRun, Refusal
from pipeline.tables.columns import with_columns
from stages.prefill import Prefill

ROWS = [{"text": "a"}, {"text": "b"}]
# Of the names that `Stage` has, those that it had in the first release. Any other may be a user's own.
RESERVED = {"needs", "adds", "buffer", "runs_model", "writes_result", "expand", "plan", "run", "summary"}


class Repeat(Stage):
    needs = ("generated_text",)
    adds = (pa.field("repeated", pa.string()),)

    def __init__(self, job, name, times):
        super().__init__(job, name)
        self.times = times

    def run(self, batches):
        for batch in batches:
            yield with_columns(batch, self.adds, {"repeated": pc.binary_repeat(batch["generated_text"], self.times)})


class LoseFirstRow(Stage):
    def run(self, batches):
        return (batch.filter(pc.greater(batch["row_index"], 0)) for batch in batches)


class NosyPrefill(Prefill):
    def run(self, batches):
        return batches


class WithOwnNames(Repeat):
    def __init__(self, job, name):
        super().__init__(job, name, 1)
        for attribute in {"planned", "node_names", *dir(Stage)} - RESERVED:
            if not attribute.startswith("_"):
                setattr(self, attribute, 0)


def before_write(stage, settings=""):
    return f"+dag.mine={{_target_:{__name__}.{stage},inputs:[decode]{settings}}}", "dag.write.inputs=[mine]"


def test_a_users_own_stage(run):
    table = run(ROWS, *before_write("Repeat", ",times:2")).table
    assert table["repeated"].to_pylist() == [text * 2 for text in table["generated_text"].to_pylist()]


def test_a_users_stage_may_use_any_name_that_the_first_release_left_free(run):
    seconds = run(ROWS, *before_write("WithOwnNames")).metrics["stage_seconds"]
    assert list(seconds) == ["load", "tokenize", "prefix_match", "prefill", "decode", "mine", "write"]


def test_a_stage_that_loses_rows_is_caught(run):
    with pytest.raises(BrokenRun, match="1 of 2 rows came through"):
        run(ROWS, *before_write("LoseFirstRow"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dag.write.inputs=[decod]"], "Did you mean 'decode'"),
        (["dag.tokenize.inputs=[decode]"], "cycle"),
        (["dag.write.inputs=[load]"], "Nothing leads from 'tokenize' to 'write'"),
        (["dag.tokenize.inputs=[]"], "Only the node that loads"),
        (["dag.write.inputs=[decode,prefill]"], "must have one reader"),
        (["~dag.tokenize", "dag.prefix_match.inputs=[load]"], "must come after a tokenize node"),
        (["dag.decoder.sampling.n=2"], "dag.decoder has no _target_"),
        (["dag.decode.sampling.n=2"], "belongs on the tokenize node"),
        (["dag.tokenize.sampling.m=2"], "In dag.tokenize: sampling.m is not an option"),
        (["dag.tokenize.promt.chat=false"], "Did you mean 'prompt'"),
        (
            [f"+dag.mine={{_target_:{__name__}.Repeat,inputs:[load],times:1}}", "dag.tokenize.inputs=[mine]"],
            "needs the",
        ),
        ([f"dag.prefill._target_={__name__}.NosyPrefill"], "NosyPrefill defines `run`, which would never be called"),
        (["~dag.write"], "must end in its only write node"),
        (["dag.load._target_=stages.absent.Load"], "cannot import"),
        (["dag.load._target_=builtins.print"], "subclass"),
        (["+dag.load.speed=2"], "unexpected keyword argument 'speed'"),
        (before_write("Repeat"), "missing a required argument: 'times'"),
    ],
)
def test_a_bad_graph_is_refused(run, tmp_path, overrides, message):
    with pytest.raises(Refusal, match=message):
        run(ROWS, *overrides)
    assert not list(tmp_path.glob("result-*"))


class Endless(Stage):
    produced = 0

    def run(self, batches):
        while True:
            self.produced += 1
            yield pa.record_batch({"a": [1]})


class SlowThenFailing(Stage):
    def run(self, batches):
        yield next(batches)
        time.sleep(0.2)
        raise ValueError("broken")


def test_buffers_are_bounded_and_a_failure_stops_every_stage():
    source, threads = Endless(None, "source"), threading.active_count()
    executor = LocalExecutor([Operator(source), Operator(SlowThenFailing(None, "sink"), ("source",))], {})
    with pytest.raises(ValueError, match="broken"), executor.running() as batches:
        list(batches)
    assert source.produced <= source.buffer + 2
    assert threading.active_count() == threads


class Double(Stage):
    def run(self, batches):
        return (pa.concat_batches([batch, batch]) for batch in batches)


class FirstSampleOnly(Stage):
    def run(self, batches):
        return (batch.filter(pc.equal(batch["sample_index"], 0)) for batch in batches)


class BackwardsOneByOne(Stage):
    def run(self, batches):
        return (batch.slice(index, 1) for batch in reversed(list(batches)) for index in reversed(range(len(batch))))


@pytest.mark.parametrize(("stage", "message"), [("Double", "doubled"), ("FirstSampleOnly", "lost")])
def test_a_stage_that_doubles_rows_or_loses_samples_is_caught(run, stage, message):
    with pytest.raises(BrokenRun, match=message):
        run(ROWS, "sampling.n=2", *before_write(stage))


@pytest.mark.parametrize(("before", "after"), [("tokenize", "prefix_match"), ("decode", "write")])
def test_a_stage_may_reorder_and_split_batches(run, before, after):
    node = f"+dag.mine={{_target_:{__name__}.BackwardsOneByOne,inputs:[{before}]}}"
    table = run(ROWS * 9, "sampling.n=2", "prefix_match.window_size=4KiB", node, f"dag.{after}.inputs=[mine]").table
    assert table["row_index"].to_pylist() == [index // 2 for index in range(36)]
