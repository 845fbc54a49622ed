"""Planning returns a frozen plan, and changes nothing else."""

import dataclasses
from types import MappingProxyType

import pytest

from pipeline.dag import build
from pipeline.plan.fingerprint import identity_of
from tests.support.graphs import ask, node

NODES = {
    "draft": ask("{{ text }}", "load", sampling={"n": 2, "regex": "a+"}),
    "vote": node("vote", "draft"),
    "judge": node("classify", "vote", follows="draft", prompt={"template": "Good?"}, classify={"choices": ["y", "n"]}),
}
OWN_MODULES = ("pipeline.plan.plan", "pipeline.tasks.task")


def records_in(value, found):
    """Every record of the plan, by its id. A task holds two."""
    if isinstance(value, list | dict | set):
        pytest.fail(f"The plan holds a {type(value).__name__}")
    if type(value).__module__ in OWN_MODULES and (dataclasses.is_dataclass(value) or isinstance(value, tuple)):
        if found.setdefault(id(value), value) is value:
            for part in fields_of(value).values():
                records_in(part, found)
    elif isinstance(value, tuple | MappingProxyType):
        for part in value if isinstance(value, tuple) else value.values():
            records_in(part, found)
    elif hasattr(value, "spec"):
        records_in((value.config, value.spec), found)
    return found


def fields_of(record):
    return record._asdict() if isinstance(record, tuple) else dict(vars(record))


def test_nothing_changes_the_plan_and_planning_changes_no_stage(run_graph, monkeypatch):
    seen, plan_stage = {}, build._plan_stage

    def checked(stage, upstream):
        before = dict(vars(stage)), dict(vars(stage.job))
        planned = plan_stage(stage, upstream)
        assert (vars(stage), vars(stage.job)) == before
        return planned

    def noted(graph, job):
        plan, operators = build.plan_job(graph, job)
        records = list(records_in(plan, {}).values())
        seen.update(job=job, records=records, fields=list(map(fields_of, records)), identity=identity_of(plan))
        return plan, operators

    monkeypatch.setattr(build, "_plan_stage", checked)
    monkeypatch.setattr("pipeline.app.runner.plan_job", noted)
    assert run_graph([{"text": "a", "gold": "y"}], NODES, "evaluate.gold=gold").metrics["rows"] == 1

    job, records = seen["job"], seen["records"]
    assert {"Plan", "StagePlan", "TaskConfig", "TaskSpec", "Output"} <= {type(record).__name__ for record in records}
    for record, fields in zip(records, seen["fields"], strict=True):
        assert all(fields[name] is value for name, value in fields_of(record).items())
        with pytest.raises(AttributeError):
            setattr(record, next(iter(fields)), None)
    assert identity_of(job.plan).facts == seen["identity"].facts
    with pytest.raises(AssertionError, match="planned once"):
        job.adopt(job.plan)
