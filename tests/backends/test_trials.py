"""What follows when the trial of a fast path fails."""

import pytest
import torch

from pipeline.backends.torch.trials import Trials
from pipeline.errors import Refusal


def illegal_access(*given, **named):
    raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging consider...")


def test_a_fault_that_outlasts_its_trial_is_refused_with_the_way_round_it(monkeypatch, caplog):
    trials = Trials(torch.device("cpu"))
    assert not trials.passes("a kernel", 1, illegal_access)
    monkeypatch.setattr(torch, "ones", illegal_access)
    with pytest.raises(Refusal, match=r"trial of another kernel.*illegal memory access.*hardware\.triton=false"):
        trials.passes("another kernel", 1, illegal_access)
    assert len(caplog.messages) == 1
