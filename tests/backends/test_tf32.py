"""float32 is not rounded to TF32 while the torch backend works, and the program's own settings are put back."""

import threading

import pytest

from pipeline.backends.torch.tf32 import SETTINGS
from tests.support.engines import generate
from tests.support.hardware import only


def rounds():
    return [setting.fp32_precision == "tf32" for setting in SETTINGS]


@pytest.fixture
def tf32_on():
    before = [setting.fp32_precision for setting in SETTINGS]
    for setting in SETTINGS:
        setting.fp32_precision = "tf32"
    yield
    for setting, precision in zip(SETTINGS, before, strict=True):
        setting.fp32_precision = precision


@only("torch", "cuda")
def test_steps_run_without_tf32(hardware, tiny, tf32_on):
    engine, seen = hardware.engine(tiny), []
    forward = engine.model.forward
    engine.model.forward = lambda inputs: seen.extend(rounds()) or forward(inputs)
    generate(engine, [[1, 2, 3]], 2)
    assert seen == [False] * 4
    assert rounds() == [True, True]


@only("torch")
def test_tf32_stays_off_until_the_last_thread_is_done(hardware, tiny, tf32_on):
    backend, entered, may_leave = hardware.engine(tiny).model.backend, threading.Event(), threading.Event()

    def work():
        with backend.active():
            entered.set()
            may_leave.wait()

    with backend.active():
        (thread := threading.Thread(target=work)).start()
        entered.wait()
    meanwhile = rounds()
    may_leave.set()
    thread.join()
    assert (meanwhile, rounds()) == ([False, False], [True, True])
