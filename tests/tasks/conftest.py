import pytest

from tests.tasks.support import byte_level, describe


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A token is a byte, and there are no weights."""
    return describe(tmp_path_factory.mktemp("bytes"), byte_level())
