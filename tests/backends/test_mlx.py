"""What only MLX has: lazy graphs, a pool that must not be copied, process-wide limits, quantised checkpoints."""

import mlx.core as mx
import pytest
from mlx_lm import convert, load

from pipeline.backends.bridge import to_torch
from pipeline.errors import Refusal
from tests.support.checkpoints import save_tiny
from tests.support.engines import branching_prompts, generate, random_tokens
from tests.support.hardware import MLX, only
from tests.support.parity import PROMPTS

pytestmark = only(*MLX)
WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "num_attention_heads": 4}
# mlx-lm does not read this family's RoPE base from where transformers saves it, and assumes this one.
QWEN2 = {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def pools(engine):
    return [cache.rows for cache in engine.model._caches]


def test_the_pool_is_updated_in_place(hardware, tiny):
    engine = hardware.engine(tiny, scheduler={"max_running": 4})
    generate(engine, [[1, 2]], 1)

    def addresses():
        engine.model.backend._stream.wait()
        return [to_torch(rows).data_ptr() for rows in pools(engine)]

    before, run, seen = addresses(), engine.model.run, []

    def watched(step):
        seen.append((addresses(), bool(step.copy_to)))
        return run(step)

    engine.model.run = watched
    generate(engine, sorted(branching_prompts(12, seed=1)), 5)
    assert any(copies for _, copies in seen[1:])
    assert all(found == before for found, _ in seen)


def test_no_step_needs_a_second_copy_of_the_pool(hardware, tiny):
    """Unlike the test above, this one never waits between steps."""
    engine = hardware.engine(tiny, scheduler={"max_running": 4})
    generate(engine, [[1, 2]], 1)  # a GPU's trials take memory too
    for cache in engine.model._caches:
        cache.grow(200_000)
    mx.eval(pools(engine))
    mx.reset_peak_memory()
    held = mx.get_active_memory()
    generate(engine, sorted(branching_prompts(12, seed=1)), 5)
    assert mx.get_peak_memory() - held < pools(engine)[0].nbytes / 2


def test_the_pool_grows_as_it_fills_and_keeps_what_it_held(hardware, tiny):
    engine = hardware.engine(tiny)
    first = generate(engine, PROMPTS[:1], 4)[0][0]
    assert len(pools(engine)[0]) == 4096
    generate(engine, [random_tokens(100, seed) for seed in range(45)], 1)
    assert len(pools(engine)[0]) == 8192
    again = generate(engine, PROMPTS[:1], 4)[0][0]
    assert (again.generated, again.cached_tokens) == (first.generated, len(PROMPTS[0]) - 1)


def test_the_limits_of_metal_are_set_and_put_back(hardware, tiny, monkeypatch):
    info = {"max_recommended_working_set_size": 2**30} | mx.device_info()
    limits = {"wired": [0], "cache": [7]}
    monkeypatch.setattr(mx, "device_info", lambda device: info)
    for name, history in limits.items():
        monkeypatch.setattr(
            mx, f"set_{name}_limit", lambda limit, history=history: history.append(limit) or history[-2]
        )
    hardware.engine(tiny).model.backend.close()
    size = info["max_recommended_working_set_size"]
    assert limits == {"wired": [0, size, 0], "cache": [7, int(size * 0.1), 7]}


def test_a_step_that_does_not_fit_is_reported_as_such(hardware, run, monkeypatch):
    def full(*arrays):
        raise RuntimeError("[metal::malloc] Attempting to allocate too much")

    monkeypatch.setattr(mx, "async_eval", full)
    with pytest.raises(MemoryError):
        run([{"text": "a"}], *hardware.overrides())


def six_bit_values(path, module):
    return {"bits": 6, "group_size": 32} if "v_proj" in path else True


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"q_bits": 4}),
        ("qwen2", {"q_bits": 8, "q_group_size": 32}),
        ("qwen3", {"q_bits": 3, "quant_predicate": six_bit_values}),
        ("llama", {"q_mode": "mxfp4"}),
        ("llama", {"q_mode": "mxfp8"}),
        ("llama", {"q_mode": "nvfp4"}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(map(str, value.values())),
)
def test_a_checkpoint_that_mlx_lm_quantised_gives_its_logprobs(hardware, tmp_path, family, settings):
    original = save_tiny(tmp_path / "original", family, **WIDE, **QWEN2 if family == "qwen2" else {})
    convert(str(original), str(tmp_path / "small"), quantize=True, **settings)
    reference, _ = load(str(tmp_path / "small"))
    for prompt, (sample,) in zip(PROMPTS, generate(hardware.engine(tmp_path / "small"), PROMPTS[:2], 4), strict=False):
        tokens = mx.array([sample.tokens[:-1]])
        embeddings = reference.model.embed_tokens(tokens).astype(mx.float32)  # the float modes give bfloat16
        logprobs = to_torch(reference(tokens, input_embeddings=embeddings)[0, len(prompt) - 1 :]).log_softmax(-1)
        assert sample.generated == logprobs.argmax(-1).tolist()
        assert [output.logprob for output in sample.outputs] == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-3)


def test_a_quantised_checkpoint_takes_no_other_precision(hardware, run, tmp_path):
    path = tmp_path / "small"
    convert(str(save_tiny(tmp_path / "original", **WIDE)), str(path), quantize=True)
    job = [{"text": "a"}], f"model={path}", *hardware.overrides()
    assert run(*job).metrics["generated_tokens"]
    with pytest.raises(Refusal, match=r"already quantised\. Leave model\.precision out\.$"):
        run(*job, "model.precision=int8")
