import pytest

from pipeline.models.checkpoint import Checkpoint
from pipeline.options import ModelOptions
from tests.support.checkpoints import REAL_MODEL


@pytest.fixture(scope="module")
def checkpoint(tiny):
    """A token is a byte, and the context holds 1024."""
    return Checkpoint(ModelOptions(str(tiny)))


@pytest.fixture(scope="module")
def real():
    return Checkpoint(ModelOptions(REAL_MODEL))
