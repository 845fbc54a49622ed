"""Each family's embeddings on the CPU, with the modules that stand in for transformers' own."""

import numpy as np
import pytest

from pipeline.backends.cpu.media_encoder.modules import InBands
from pipeline.backends.cpu.media_encoder.swap import Swapper
from pipeline.models.encoder import Encoder
from tests.support.media import picture
from tests.support.media_rows import noise, row_of

pytestmark = pytest.mark.slow
FAMILIES = ["idefics3", "janus", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "llama4", "qwen2_audio"]


@pytest.mark.parametrize("family", FAMILIES)
def test_full_keeps_its_bits_and_integers_stay_close(run, multimodal, monkeypatch, family):
    content, found = [noise(1, 0) if "audio" in family else picture(1), "What?"], []
    encode, start = Encoder.encode, Swapper.__init__
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: found.append(encode(*arguments)) or found[-1])

    def embeddings(*settings):
        found.clear()
        run([row_of(content)], f"model={multimodal(family)}", "hardware=cpu", "sampling.max_tokens=1", *settings)
        return found[-1]

    full, rounded = embeddings(), embeddings("model.precision=int8", "cache.dtype=k16v8")
    assert 0 < np.linalg.norm(rounded - full) < 0.1 * np.linalg.norm(full)

    monkeypatch.setattr(Swapper, "__init__", lambda *arguments: start(*arguments[:-1], {}))  # no whole layers
    monkeypatch.setattr(InBands, "forward", lambda self, *arguments: self.original(*arguments))
    np.testing.assert_array_equal(embeddings("hardware.threads=1"), full)
