"""The hybrid families against transformers in float32, on each backend."""

from dataclasses import replace
from functools import cache

import prefold_native
import pytest
import torch
from transformers import AutoTokenizer

from pipeline.backends.cpu.recurrence import CpuRecurrence
from pipeline.core.options import ModelOptions
from pipeline.core.step import NO_STATE
from pipeline.errors import Refusal
from pipeline.models.families import built_in_architecture
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.shard import divided
from tests.support.checkpoints import reference_logprobs, reference_model
from tests.support.engines import COLD, bits, branching_prompts, generate, held_pages, open_engine
from tests.support.hardware import only, slow_on
from tests.support.hybrids import HYBRIDS, LINEAR, edit_config, edit_weights, save_hybrid
from tests.support.parity import largest_error_of_forks, logprob_errors
from tests.support.sampled import sampled
from tests.support.torch_operations import WAITING, TorchOperations

PROMPTS = sorted(branching_prompts(6, seed=2))
BOUND = 5e-4
ONE_OF_EACH_LAYER = ["qwen3_5_text", "lfm2", "granitemoehybrid"]
DEVICES = "mlx", "torch", "torch triton", "metal", "cuda"
EXACT = {"cache": {"dtype": "float32"}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_hybrid(name, tmp_path_factory.mktemp("hybrid")))


def largest_error(path, **groups):
    engine = open_engine(path, **EXACT, scheduler={"chunk_tokens": 50}, **groups)
    return logprob_errors(engine, path, PROMPTS[:2], 4).max()


def under_pressure(hardware, path, monkeypatch):
    """An engine that cuts prompts into chunks, and has so few pages that rows are preempted."""
    groups = {"scheduler": {"chunk_tokens": 23}, "cache": {"page_size": 4, "device_size": 2**20}}
    model = hardware.engine(path, **groups).model
    states, pages = 12 * sum(model.state_bytes), 130 * sum(model.row_bytes)
    monkeypatch.setattr("pipeline.engine.cache_setup.STATE_SHARE", states / (states + pages))
    groups["cache"]["device_size"] = states + pages
    return hardware.engine(path, **groups)


@slow_on(*DEVICES, default=["cpu"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_chunks_hits_forks_and_preemption(hardware, saved, name, monkeypatch):
    engine = under_pressure(hardware, saved(name), monkeypatch)
    assert largest_error_of_forks(engine, saved(name), PROMPTS) < BOUND
    assert not engine.model.architecture.is_fallback
    assert engine.scheduler.preemptions
    assert engine.prefill_tokens < sum(map(len, PROMPTS))
    assert held_pages(engine) == 0


@slow_on("torch triton", "cuda")
@pytest.mark.parametrize("name", sampled(list(HYBRIDS), every=5))
def test_triton_passes_its_trials_and_decodes_as_transformers_does(hardware, saved, name):
    engine = hardware.engine(saved(name))
    assert logprob_errors(engine, saved(name), [prompt[:9] for prompt in PROMPTS[:2]], 3).max() < BOUND
    trials = engine.model.backend.trials
    assert "Triton's recurrent step" in {outcome.name for outcome in trials.outcomes} and not trials.dropped


@slow_on(*DEVICES)
@pytest.mark.parametrize("name", ONE_OF_EACH_LAYER)
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 5e-5), ("float16", 0.02), ("bfloat16", 0.15)])
def test_whole_prompts_in_each_type(hardware, saved, name, dtype, bound):
    assert logprob_errors(hardware.engine(saved(name), dtype), saved(name), PROMPTS, 3).mean() < bound


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", prefold_native.instruction_sets()[1:])
@pytest.mark.parametrize("name", ONE_OF_EACH_LAYER)
def test_other_instruction_sets(saved, name, instruction_set):
    assert largest_error(saved(name), hardware={"instruction_set": instruction_set}) < BOUND


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYER)
@pytest.mark.parametrize("precision", ["full", pytest.param("int8", marks=pytest.mark.slow)])
def test_the_same_bits_under_any_batch_chunk_threads_or_cache(saved, name, precision):
    def answers(engine):
        return bits(generate(engine, PROMPTS, 4, n=2, temperature=1.0))

    model = {"precision": precision}
    alone = answers(open_engine(saved(name), model=model, hardware={"threads": 1}, **COLD))
    for chunk_tokens, threads in [(7, 1), (512, 3)]:
        groups = {"scheduler": {"chunk_tokens": chunk_tokens}, "hardware": {"threads": threads}}
        engine = open_engine(saved(name), model=model, **groups)
        assert answers(engine) == alone
        assert answers(engine) == alone  # from the cache
    few_states = {"device_size": 6 * sum(engine.model.state_bytes) + 300 * sum(engine.model.row_bytes)}
    assert answers(open_engine(saved(name), model=model, cache=few_states)) == alone


@pytest.mark.parametrize("name", ONE_OF_EACH_LAYER)
def test_the_bound_catches_a_forgotten_state(saved, name, monkeypatch):
    def forgetful(self, step, plan=CpuRecurrence.plan):
        spans = [span._replace(source=NO_STATE) for span in step.recurrent_spans]
        return plan(self, replace(step, recurrent_spans=spans))

    monkeypatch.setattr(CpuRecurrence, "plan", forgetful)
    assert largest_error(saved(name)) > 100 * BOUND


def in_first_mixer(**changes):
    return lambda layers: [replace(layers[0], mixer=replace(layers[0].mixer, **changes)), *layers[1:]]


def in_last_mlp(change):
    return lambda layers: [*layers[:-1], replace(layers[-1], mlp=change(layers[-1].mlp))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("qwen3_5_moe_text", in_last_mlp(lambda moe: replace(moe, shared=replace(moe.shared, gate=None)))),
        ("qwen3_next", in_last_mlp(lambda moe: replace(moe, routing=replace(moe.routing, normalised=True)))),
        ("lfm2", in_first_mixer(bias=False)),
        ("lfm2_moe", in_last_mlp(lambda moe: replace(moe, routing_bias=None))),
        ("granitemoehybrid", in_first_mixer(convolution_bias=False)),
        ("granitemoehybrid moe", in_first_mixer(step_limits=(0.0, 1e9))),
        ("granitemoehybrid moe", in_last_mlp(lambda moe: replace(moe, shared=None))),
    ],
)
def test_the_bound_catches_a_broken_feature(saved, name, damage, monkeypatch):
    def damaged(config):
        architecture = built_in_architecture(config)
        return replace(architecture, layers=tuple(damage(architecture.layers)))

    monkeypatch.setattr("pipeline.models.families.built_in_architecture", damaged)
    assert largest_error(saved(name)) > 100 * BOUND


def published_qwen3_5_moe(folder):
    """Its experts are fused, its decoder has a longer name, and a head for draft tokens comes with it."""
    fused = reference_model(folder).state_dict() | {"mtp.fc.weight": torch.ones(72, 144)}
    edit_weights(folder, lambda _: {key.replace("model.", "model.language_model."): fused[key] for key in fused})
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    edit_config(folder, ["partial_rotary_factor"], rope_parameters=rope, attn_output_gate=True, mlp_only_layers=[])


def published_qwen3_next(folder):
    older = {"full_attention_interval": 3, "rope_theta": 5e6, "partial_rotary_factor": 0.25, "rope_scaling": None}
    edit_config(folder, ["layer_types", "rope_parameters"], **older)


def published_lfm2(folder):
    older = {"full_attn_idxs": [1], "block_ff_dim": 100, "rope_theta": 1e6, "tie_embedding": True}
    edit_config(folder, ["layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"], **older)


def published_granite(folder):
    older = {"layer_types": ["mamba", "attention", "mamba"], "rope_theta": 1e4, "position_embedding_type": "nope"}
    edit_config(folder, ["rope_parameters", "time_step_limit"], **older)


@pytest.mark.parametrize(
    ("name", "publish", "weight"),
    [
        ("qwen3_5_moe_text", published_qwen3_5_moe, "model.language_model.layers.0.mlp.experts.gate_up_proj"),
        ("qwen3_next", published_qwen3_next, "model.layers.0.mlp.experts.5.up_proj.weight"),
        ("lfm2", published_lfm2, "model.layers.0.conv.conv.weight"),
        ("granitemoehybrid moe", published_granite, "model.layers.0.block_sparse_moe.router.layer.weight"),
    ],
)
def test_the_published_layout(name, publish, weight, tmp_path):
    publish(save_hybrid(name, tmp_path))
    checkpoint = Checkpoint(ModelOptions(str(tmp_path)))
    assert weight in checkpoint.weights.shapes
    assert not checkpoint.architecture.is_fallback
    assert largest_error(tmp_path) < BOUND


def test_tensor_parallelism_is_refused(saved):
    with pytest.raises(Refusal, match="recurrent layers"):
        divided(Checkpoint(ModelOptions(str(saved("lfm2")))).architecture, 2)


def test_a_checkpoint_in_bfloat16(tmp_path):
    edit_weights(
        save_hybrid("granitemoehybrid", tmp_path), lambda tensors: {k: x.bfloat16() for k, x in tensors.items()}
    )
    assert largest_error(tmp_path) < BOUND


@only("mlx", "metal")
def test_no_step_copies_the_pool_of_states(hardware, saved):
    import mlx.core as mx

    engine = hardware.engine(saved("qwen3_5_text"), scheduler={"max_running": 4, "chunk_tokens": 16})
    pools = engine.model.backend.recurrence.pools
    generate(engine, [[1, 2]], 1)  # a GPU's trials take memory too
    with engine.model.backend.active():
        for states in pools:
            states.capacity = 8000
            states.settle(states.capacity)
        mx.eval([states.rows for states in pools])
        mx.synchronize()
    mx.reset_peak_memory()
    held = mx.get_active_memory()
    generate(engine, [prompt[:10] + prompt[-4:] for prompt in PROMPTS], 4)
    assert mx.get_peak_memory() - held < min(states.rows.nbytes for states in pools) / 2


@only("torch")
@pytest.mark.parametrize("name", ONE_OF_EACH_LAYER)
def test_a_forward_pass_uploads_nothing_and_waits_for_nothing(hardware, saved, name, monkeypatch):
    engine, recorder = hardware.engine(saved(name)), TorchOperations()
    forward, arrays = engine.model.forward, engine.model.backend.ops.xp

    def strict_forward(inputs):
        with monkeypatch.context() as patches, recorder:
            patches.setattr(arrays, "upload", lambda values: pytest.fail("it uploaded"))
            return forward(inputs)

    engine.model.forward = strict_forward
    generate(engine, PROMPTS[:2], 2)
    assert recorder.counts["index_copy_"]
    assert not WAITING & set(recorder.counts)


@pytest.mark.parametrize("settings", [{"layer_types": [LINEAR] * 3}, {"hidden_act": "gelu_pytorch_tanh"}])
def test_what_is_left_to_the_general_route(saved, settings):
    config = Checkpoint(ModelOptions(str(saved("granitemoehybrid")))).config
    assert built_in_architecture(config)
    config.update(settings)
    assert built_in_architecture(config) is None


@slow_on("cpu", *DEVICES)
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"]),
        ("lfm2", "all-linear"),
        ("granitemoehybrid", ["in_proj", "v_proj", "input_linear", "output_linear"]),
    ],
)
def test_an_adapter_matches_peft(run, hardware, saved, name, targets, tmp_path):
    from peft import LoraConfig, get_peft_model

    path = saved(name)
    torch.manual_seed(0)
    adapted = get_peft_model(reference_model(path), LoraConfig(init_lora_weights=False, target_modules=targets, r=3))
    adapted.save_pretrained(tmp_path / "lora")
    models, tokenizer = {"lora": adapted, None: reference_model(path)}, AutoTokenizer.from_pretrained(path)
    rows = [{"text": f"The same start, and then {end}", "lora": lora} for end in ("one", "two") for lora in models]
    result = run(rows, f"model={path}", "model.adapter_column=lora", "sampling.logprobs=0", *hardware.overrides())
    for row in result.table.to_pylist():
        chat = tokenizer.apply_chat_template([{"role": "user", "content": row["text"]}], add_generation_prompt=True)
        expected = reference_logprobs(models[row["lora"]], chat["input_ids"], row["generated_tokens"]).max(-1)
        assert row["logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-3)
    assert len({round(logprobs[0], 2) for logprobs in result.table["logprobs"].to_pylist()[:2]}) == 2
