"""Long chains and stacked diamonds are planned in linear time, and run on a stack of bounded depth."""

import cProfile
import threading
from itertools import pairwise

import pytest

from pipeline.dag.build import plan_job
from pipeline.dag.stage import Stage
from pipeline.errors import BrokenRun
from tests.support.checkpoints import save_tiny
from tests.support.graphs import ask, node
from tests.support.hardware import only

ROWS = [{"text": "a"}, {"text": "b"}]


def chain(tasks, follows=False):
    nodes = {"s0": ask("{{ text }}", "load", tokens=1)}
    for number in range(1, tasks):
        last = f"s{number - 1}"
        template = "?" if follows else f"{{{{ {last}_generated_tokens }}}}"
        nodes[f"s{number}"] = ask(template, last, tokens=1, follows=last if follows else None)
    return nodes


def diamonds(layers):
    nodes, inputs = {}, ["load"]
    for layer in range(layers):
        nodes |= {f"{side}{layer}": ask(side + "{{ text }}", *inputs, tokens=1) for side in "ab"}
        inputs = [f"a{layer}", f"b{layer}"]
    return nodes | {"last": ask("{{ text }}", *inputs, tokens=1)}


class Passing(Stage):
    buffer = 0

    def run(self, batches):
        yield from batches


class Failing(Stage):
    def run(self, batches):
        next(batches)
        raise BrokenRun("broken off")


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.mark.parametrize("graph", [chain, lambda tasks: chain(tasks, follows=True), diamonds])
def test_planning_twice_the_tasks_takes_twice_the_calls(run_graph, long_context, monkeypatch, graph):
    calls = []

    def counted(*arguments):
        with cProfile.Profile(builtins=False) as profile:
            planned = plan_job(*arguments)
        calls.append(sum(entry.callcount for entry in profile.getstats()))
        return planned

    monkeypatch.setattr("pipeline.app.runner.plan_job", counted)
    for size in (1, 15, 30):  # the first pays for the imports
        assert run_graph(ROWS, graph(size), f"model={long_context}", "dry_run=true").metrics["rows"] == 2
    assert calls[2] < 2.2 * calls[1]


@pytest.mark.parametrize("follows", [False, True])
def test_a_chain_of_60_tasks_begins_as_a_short_one(run_graph, long_context, follows):
    long, short = (run_graph(ROWS, chain(tasks, follows), f"model={long_context}").table for tasks in (60, 3))
    assert long["s2_generated_tokens"] == short["s2_generated_tokens"]
    assert long["s59_num_generated_tokens"].to_pylist() == [1, 1]


def test_18_diamonds_run(run_graph):
    table = run_graph(ROWS, diamonds(18)).table
    assert table["a17_generated_tokens"] == table["a0_generated_tokens"]
    assert table["last_num_generated_tokens"].to_pylist() == [1, 1]


@only("mlx", "torch")
def test_one_device_serves_both_ends_of_a_long_chain(run_graph, hardware):
    nodes = {"first": ask("{{ text }}", "load"), **passing(300, "first"), "last": ask("{{ text }}", "p299")}
    rows = [{"text": str(number)} for number in range(4)]
    table = run_graph(rows, nodes, *hardware.overrides(), "scheduler.max_running=2").table
    assert table["last_generated_tokens"] == table["first_generated_tokens"]


def passing(count, source):
    names = [source, *(f"p{number}" for number in range(count))]
    return {name: node(Passing, before) for before, name in pairwise(names)}


def test_a_failure_deep_in_a_chain_stops_every_thread(run_graph):
    nodes = {"first": ask("{{ text }}", "load"), "failing": node(Failing, "first"), **passing(400, "failing")}
    before = set(threading.enumerate())
    with pytest.raises(BrokenRun, match="broken off"):
        run_graph(ROWS, nodes | {"last": ask("{{ text }}", "p399")})
    assert set(threading.enumerate()) <= before
