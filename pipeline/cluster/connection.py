"""Joins a Ray cluster, or starts a Ray that never reaches past this machine."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants as hub

from pipeline.errors import Refusal, first_line

# Without these Ray finds its address by way of a public one, and reports its use.
OFFLINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
# With no dashboard nothing reads these, and they take the workers' time.
NO_MONITORING = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0, "event_stats": False}
LOG_LEVEL = "RAY_BACKEND_LOG_LEVEL"


class Cluster(NamedTuple):
    nodes: Callable[[], list[dict[str, float]]]  # the resources of each live node
    is_ours: bool  # whether this job started it


@contextmanager
def connected(address: str | None, cores: int) -> Iterator[Cluster]:
    """Connect for the length of a job. A Ray that the calling program has already joined is used, and left running."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if address not in (None, "auto", joined := sys.modules["ray"].get_runtime_context().gcs_address):
            raise Refusal(f"This program has already joined the Ray at {joined}. Leave executor.address out.")
        yield Cluster(_nodes, is_ours=False)
        return
    with ExitStack() as stack:
        stack.enter_context(_environment({"RAY_DATA_USAGE_DISABLED": "1"}))  # read whenever a dataset starts
        with ExitStack() as starting:
            # Its C++ prints an alarming and harmless line for every pool of actors.
            starting.enter_context(_environment({LOG_LEVEL: os.environ.get(LOG_LEVEL, "fatal")}))
            settings: dict[str, Any] = {"address": address}
            if not address:
                starting.enter_context(
                    _environment(_isolated_environment(stack.enter_context(tempfile.TemporaryDirectory())))
                )
                # A count of TPUs keeps it from asking a cloud for one.
                settings = {"address": "local", "num_cpus": cores, "include_dashboard": False, "resources": {"TPU": 0}}
                settings["_system_config"] = NO_MONITORING
            import ray

            if not address:  # it reads that variable once, and may have been imported earlier
                constants: Any = sys.modules["ray._private.ray_constants"]
                stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", sys.platform == "linux")
                constants.ENABLE_RAY_CLUSTER = False
            if threading.current_thread() is threading.main_thread():  # Ray takes this signal for itself
                starting.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            starting.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(ray.shutdown)
            try:
                ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **settings)
            except (ConnectionError, RuntimeError, ValueError, OSError) as error:
                verb = f"join executor.address={address}" if address else "start Ray"
                raise Refusal(f"Cannot {verb}: {first_line(error)}") from None
        yield Cluster(_nodes, is_ours=not address)


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in sys.modules["ray"].nodes() if node["Alive"]]


def _isolated_environment(home: str) -> dict[str, str]:
    """The environment for a Ray of our own. Without this file in its home folder, it queries clouds' metadata."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    ours = {"HF_HOME": hub.HF_HOME, "PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": os.pathsep.join(sys.path)}
    return OFFLINE | ours | {"HOME": home, "RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {key: os.environ[key] for key in values if key in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for key in values:
            del os.environ[key]
        os.environ.update(previous)
