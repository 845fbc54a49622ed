"""Runs one part of a check, other than the tests: `python -m benchmarks.gpu_check.part NAME FOLDER DEADLINE`."""

import sys
from pathlib import Path

from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.peers import time_peer
from benchmarks.gpu_check.plan import Plan, model_folder
from benchmarks.random_model import save_quickly


def run_part(name: str, journal: Journal, deadline: float) -> None:
    """Each imports only what it needs, since that takes seconds."""
    if name == "machine":
        from benchmarks.gpu_check.survey import survey

        survey(journal)
        return
    plan = Plan.read(journal)
    assert plan
    if name == "weights":
        save_quickly(plan.config, model_folder(journal))
    elif name == "prefold":
        from benchmarks.gpu_check.ours import time_prefold

        time_prefold(journal, plan, deadline)
    else:
        time_peer(name, journal, plan, deadline)


if __name__ == "__main__":
    run_part(sys.argv[1], Journal(Path(sys.argv[2])), float(sys.argv[3]))
