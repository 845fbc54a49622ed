"""Where threads and memory go, on machines that are described by sysfs trees of our own."""

from itertools import chain, combinations

import pytest

from pipeline.core.topology import Placement, place, read_cores


def two_sockets():
    """Eight cores, whose second processors are numbered after all the first ones."""
    files = {}
    for cpu in range(16):
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"system/cpu/cpu{cpu}/node{cpu % 8 // 4}/cpulist"] = ""
    return 16, files


def laptop():
    """Two performance cores with SMT, and then eight efficiency cores."""
    siblings = ["0-1", "0-1", "2-3", "2-3", *range(4, 12)]
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": own for cpu, own in enumerate(siblings)}
    return 12, files | {"cpu_atom/cpus": "4-11"}


def little_first():
    return 8, {f"system/cpu/cpu{cpu}/cpu_capacity": 1024 if cpu >= 4 else 400 for cpu in range(8)}


def by_frequency():
    return 4, {f"system/cpu/cpu{cpu}/cpufreq/cpuinfo_max_freq": 5_100_000 if cpu % 2 else 3_300_000 for cpu in range(4)}


def uniform():
    return 8, {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": cpu for cpu in range(8)}


def unreadable():
    return 4, {"system/cpu/cpu0/cpufreq/cpuinfo_max_freq": "<unknown>", "cpu_atom/cpus": ""}


@pytest.fixture
def cores_of(tmp_path):
    def cores(machine, allowed=None):
        count, files = machine()
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return read_cores(tmp_path, allowed or range(count))

    return cores


@pytest.mark.parametrize(
    ("machine", "allowed", "threads", "processors", "nodes"),
    [
        (two_sockets, None, 8, [[cpu, cpu + 8] for cpu in range(8)], [0, 1]),
        (two_sockets, None, 16, [[cpu] for cpu in range(16)], [0, 1]),
        (two_sockets, None, 2, [list(range(0, 16, 2)), list(range(1, 16, 2))], [0, 1]),
        (two_sockets, None, 17, [], [0, 1]),
        (two_sockets, None, 1, [], []),
        (two_sockets, [4, 5, 12, 13], 2, [[4, 12], [5, 13]], []),
        (two_sockets, [4, 5, 12, 13], 3, [[4, 13], [5, 13], [12, 13]], []),
        (two_sockets, [0, 1, 2], 2, [], []),
        (laptop, None, 2, [[0, 1, 4, 6, 8, 10], [2, 3, 5, 7, 9, 11]], []),
        (laptop, None, 12, [[cpu] for cpu in (0, 2, *range(4, 12), 1, 3)], []),
        (little_first, None, 3, [[2, 3, 4, 7], [0, 2, 3, 5], [1, 2, 3, 6]], []),
        (by_frequency, None, 2, [[0, 1], [2, 3]], []),
        (uniform, None, 4, [], []),
        (unreadable, None, 4, [], []),
    ],
)
def test_placement(cores_of, machine, allowed, threads, processors, nodes):
    placement = place(threads, cores_of(machine, allowed))
    assert (list(placement.processors), placement.nodes) == (processors, nodes)


def test_a_system_that_names_no_processors_is_left_alone(tmp_path):
    assert place(4, read_cores(tmp_path, ())) == Placement((), [])


@pytest.mark.parametrize("machine", [two_sockets, laptop, little_first])
def test_jobs_that_fit_the_machine_together_need_not_share_a_processor(cores_of, machine):
    """By Hall's theorem, it is enough that any few of a job's threads have processors for theirs in all the jobs."""
    cores, (count, _) = cores_of(machine), machine()
    for threads in range(2, count // 2 + 1):
        shares, jobs = place(threads, cores).processors, count // threads
        assert len(shares) == threads
        for some in chain(*(combinations(shares, size) for size in range(1, threads + 1))):
            assert len(set(chain(*some))) >= jobs * len(some)
