"""The native kernels against transformers in float32. tests/conformance holds every backend to it."""

from dataclasses import replace
from functools import cache

import prefold_native
import pytest
import torch
from transformers import AutoTokenizer

import pipeline
from pipeline.backends.specs import ClampedSwiglu, Rope
from pipeline.models.families import built_in_architecture
from pipeline.models.layers.moe import MoeSpec
from tests.support.checkpoints import REAL_MODEL, reference_logprobs, reference_model
from tests.support.engines import open_engine
from tests.support.parity import largest_error, save_named

BOUND = 5e-4


@pytest.mark.parametrize("instruction_set", prefold_native.instruction_sets())
def test_every_instruction_set(tiny, instruction_set):
    engine = open_engine(tiny, cache={"dtype": "float32"}, hardware={"instruction_set": instruction_set})
    assert instruction_set in engine.model.backend.device
    assert largest_error(engine, tiny) < BOUND


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda name: save_named(name, tmp_path_factory.mktemp("model")))


def in_the_model(**changes):
    return lambda architecture: replace(architecture, **changes)


def in_each_layer(change):
    return lambda architecture: replace(architecture, layers=tuple(map(change, architecture.layers)))


def in_each_mixer(change):
    return in_each_layer(lambda layer: replace(layer, mixer=change(layer.mixer)))


def mixing(**changes):
    return in_each_mixer(lambda mixer: replace(mixer, **changes))


def attending(**changes):
    return in_each_mixer(lambda mixer: replace(mixer, attention=replace(mixer.attention, **changes)))


def projecting(**changes):
    return in_each_mixer(lambda mixer: replace(mixer, projections=replace(mixer.projections, **changes)))


def in_the_first_moe(change):
    def damage(architecture):
        layers = list(architecture.layers)
        index = next(index for index, layer in enumerate(layers) if isinstance(layer.mlp, MoeSpec))
        layers[index] = replace(layers[index], mlp=change(layers[index].mlp))
        return replace(architecture, layers=tuple(layers))

    return damage


def with_experts(**changes):
    return in_the_first_moe(lambda moe: replace(moe, **changes))


def rerouted(**routing):
    return in_the_first_moe(lambda moe: replace(moe, routing=replace(moe.routing, **routing)))


def rope_of_layer(index):
    return lambda architecture: mixing(rope=architecture.layers[index].mixer.rope)(architecture)


def wider_window(mixer):
    return replace(mixer, attention=replace(mixer.attention, window=mixer.attention.window and 20))


def whole_head_rope(mixer):
    return replace(mixer, rope=Rope((*mixer.rope.frequencies, 0.0, 0.0), mixer.rope.scale))


def earlier_cache(layer):
    return replace(layer, cache_of=0) if layer.cache_of == 1 else layer


def one_expert(layer):
    moe = layer.mlp.moe
    return replace(layer, mlp=replace(layer.mlp, moe=replace(moe, routing=replace(moe.routing, per_token=1))))


UNSCALED_ROPE = mixing(rope=Rope(tuple(500 ** (-i / 12) for i in range(12))))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((f"llama {kind}", UNSCALED_ROPE) for kind in ("linear", "llama3", "yarn", "longrope")),
        ("mistral", in_each_mixer(wider_window)),
        ("qwen2 windows", in_each_mixer(wider_window)),
        ("qwen3_moe", rerouted(normalised=True)),
        ("mixtral", rerouted(per_token=3)),
        ("gemma3_text", rope_of_layer(1)),
        ("gemma3_text", in_each_mixer(wider_window)),
        ("deepseek_v2", rerouted(groups=1)),
        ("deepseek_v3", with_experts(routing_bias=None)),
        ("deepseek_v3", rerouted(group_leaders=1)),
        ("deepseek_v3", attending(scale=28**-0.5)),
        ("llama4_text", rerouted(weighs_inputs=False)),
        ("llama4_text", attending(chunk=None)),
        ("llama4_text", mixing(temperature=None)),
        ("gemma2", attending(soft_cap=None)),
        ("gemma2", in_the_model(logit_soft_cap=None)),
        ("gemma4_text small", in_the_model(per_layer_embeddings=None)),
        ("gemma4_text small", in_each_layer(earlier_cache)),
        ("gemma4_text dense", in_each_layer(lambda layer: replace(layer, scaled=False))),
        ("gemma4_text dense", projecting(value_norm=False)),
        ("gemma4_text experts", in_each_layer(one_expert)),
        ("gpt_oss", mixing(sinks=False)),
        ("gpt_oss", with_experts(bias=False)),
        ("gpt_oss", with_experts(activation=ClampedSwiglu(1.702, 100.0))),
        ("granite", in_the_model(residual_scale=None)),
        ("granite", in_the_model(logit_scale=1.0)),
        ("ministral", attending(window=19)),
        ("ministral3", in_each_mixer(lambda mixer: replace(mixer, temperature=mixer.temperature._replace(offset=1)))),
        ("phi3 longrope", in_each_mixer(whole_head_rope)),
        ("smollm3", rope_of_layer(0)),
    ],
)
def test_the_bound_catches_a_broken_feature(name, damage, checkpoints, monkeypatch):
    def damaged(config):
        return damage(built_in_architecture(config))

    monkeypatch.setattr("pipeline.models.families.built_in_architecture", damaged)
    engine = open_engine(checkpoints(name), cache={"dtype": "float32"}, scheduler={"chunk_tokens": 50})
    assert largest_error(engine, checkpoints(name)) > 100 * BOUND


def without_the_key_norm(model):
    for layer in model.layers:
        layer.mixer.projections.norms[1] = None


def without_a_shared_expert(model):
    router = model.layers[1].mlp.experts.router
    router.routing, router._shared = replace(router.routing, shared=1), router._shared[:1]


@pytest.mark.parametrize(
    ("name", "damage"), [("qwen3", without_the_key_norm), ("deepseek_v2", without_a_shared_expert)]
)
def test_the_bound_catches_a_part_that_goes_missing_after_loading(name, damage, tmp_path):
    engine = open_engine(save_named(name, tmp_path), cache={"dtype": "float32"}, scheduler={"chunk_tokens": 50})
    damage(engine.model)
    assert largest_error(engine, tmp_path) > 100 * BOUND


@pytest.mark.parametrize(
    ("precision", "largest", "mean"),
    [("full", 0.05, 0.002), pytest.param("int16", 0.05, 0.003, marks=pytest.mark.slow), ("int8", 1.5, 0.08)],
)
def test_a_real_model_from_file_to_table(precision, largest, mean, write_rows, tmp_path):
    """At int8 the worst token varies threefold between instruction sets, so there the mean is the tight bound."""
    questions = ["What is 17 + 25?", "Name three rivers in Europe.", "Übersetze 'naïve 猫' ins Englische, 1234 mal."]
    rows = [{"messages": [{"role": "user", "content": question}]} for question in questions]
    settings = ["hardware=cpu", "sampling.max_tokens=24", "sampling.logprobs=0", f"model.precision={precision}"]
    result = pipeline.run(write_rows(rows), ["model=smollm2_135m", f"output.path={tmp_path}/result", *settings])

    tokenizer, reference, errors = AutoTokenizer.from_pretrained(REAL_MODEL), reference_model(REAL_MODEL), []
    for row in result.table.to_pylist():
        prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"]
        tokens = row["generated_tokens"]
        assert row["num_input_tokens"] == len(prompt)
        assert row["generated_text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        logprobs = reference_logprobs(reference, prompt, tokens)
        chosen = logprobs[range(len(tokens)), tokens]
        assert (logprobs.max(-1).values - chosen).max() < largest
        errors += (chosen - torch.tensor(row["logprobs"])).abs().tolist()
    assert max(errors) < largest
    assert sum(errors) / len(errors) < mean
