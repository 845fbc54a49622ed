"""Dense layers run in one native call, with the bits that they have one operation at a time."""

import pytest

from tests.support.engines import bits, branching_prompts, generate, open_engine
from tests.support.parity import save_named

PROMPTS = branching_prompts(6, seed=1)


@pytest.mark.parametrize(
    ("name", "precision", "runs"),
    [
        ("llama biases", "full", [2, 1]),
        ("qwen3", "int8", [2, 1]),
        ("qwen2 windows", "int4", [1, 1, 1]),
        ("qwen3_moe", "full", [1]),
        ("granite", "full", []),
    ],
)
def test_a_decode_step_fuses_its_dense_layers_and_keeps_its_bits(name, precision, runs, tmp_path, monkeypatch):
    path, groups = save_named(name, tmp_path), {"model": {"precision": precision}, "scheduler": {"chunk_tokens": 37}}
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.backends.cpu.fusion.CpuFusion.fuse", lambda *_: None)
        expected = bits(generate(open_engine(path, **groups), PROMPTS, 5))
    engine, lengths = open_engine(path, **groups), []
    assert bits(generate(engine, PROMPTS, 5)) == expected

    fusion = engine.model.backend.fusion
    run = fusion.run
    monkeypatch.setattr(fusion, "run", lambda layers, *rest: lengths.append(len(layers)) or run(layers, *rest))
    generate(engine, [[7]], 1)
    assert lengths == runs
