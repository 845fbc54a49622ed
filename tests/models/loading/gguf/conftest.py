import pytest

from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import WIDTHS, gguf_contents, write_gguf


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("original"), **WIDTHS)


@pytest.fixture
def save(original, tmp_path):
    """Writes the original as a GGUF file, with any other metadata."""

    def save_as(name="model.gguf", kind="Q8_0", changes=(), **writer_options):
        metadata, arrays = gguf_contents(original)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(tmp_path / name, metadata | dict(changes), arrays, kind, **writer_options)

    return save_as
