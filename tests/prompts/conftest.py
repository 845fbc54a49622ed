import pytest

from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import REAL_MODEL


@pytest.fixture(scope="module")
def checkpoint(tiny):
    """A token is a byte, and the context holds 1024."""
    return Checkpoint(ModelOptions(str(tiny)))


@pytest.fixture(scope="module")
def real():
    return Checkpoint(ModelOptions(REAL_MODEL))
