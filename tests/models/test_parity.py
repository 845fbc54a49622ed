"""The native kernels against transformers in float32. tests/conformance holds every backend to it."""

from dataclasses import replace

import prefold_native
import pytest
import torch
from transformers import AutoTokenizer

import pipeline
from pipeline.backends.specs import Rope
from pipeline.models.architecture import MoeSpec
from pipeline.models.families import built_in_architecture
from tests.support.checkpoints import REAL_MODEL, reference_logprobs, reference_model
from tests.support.engines import open_engine
from tests.support.parity import largest_error, save_named

BOUND = 5e-4


@pytest.mark.parametrize("instruction_set", prefold_native.instruction_sets())
def test_every_instruction_set(tiny, instruction_set):
    engine = open_engine(tiny, cache={"dtype": "float32"}, hardware={"instruction_set": instruction_set})
    assert instruction_set in engine.model.backend.device
    assert largest_error(engine, tiny) < BOUND


def unscaled_rope(layers):
    return [replace(layer, rope=Rope(tuple(500 ** (-i / 12) for i in range(12)))) for layer in layers]


def wider_windows(layers):
    return [
        replace(layer, attention=replace(layer.attention, window=layer.attention.window and 20)) for layer in layers
    ]


def in_the_first_moe(change):
    def damage(layers):
        index, layer = next((index, layer) for index, layer in enumerate(layers) if isinstance(layer.mlp, MoeSpec))
        return [*layers[:index], replace(layer, mlp=change(layer.mlp)), *layers[index + 1 :]]

    return damage


def rerouted(**routing):
    return in_the_first_moe(lambda moe: replace(moe, routing=replace(moe.routing, **routing)))


def one_rope(layers):
    return [replace(layer, rope=layers[1].rope) for layer in layers]


def attending(**changes):
    return lambda layers: [replace(layer, attention=replace(layer.attention, **changes)) for layer in layers]


def no_temperature(layers):
    return [replace(layer, temperature=None) for layer in layers]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((f"llama {kind}", unscaled_rope) for kind in ("linear", "llama3", "yarn", "longrope")),
        ("mistral", wider_windows),
        ("qwen2 windows", wider_windows),
        ("qwen3_moe", rerouted(normalised=True)),
        ("mixtral", rerouted(per_token=3)),
        ("gemma3_text", one_rope),
        ("gemma3_text", wider_windows),
        ("deepseek_v2", rerouted(groups=1)),
        ("deepseek_v3", in_the_first_moe(lambda moe: replace(moe, routing_bias=False))),
        ("deepseek_v3", rerouted(group_leaders=1)),
        ("deepseek_v3", attending(scale=28**-0.5)),
        ("llama4_text", rerouted(weighs_inputs=False)),
        ("llama4_text", attending(chunk=None)),
        ("llama4_text", no_temperature),
    ],
)
def test_the_bound_catches_a_broken_feature(name, damage, tmp_path, monkeypatch):
    def damaged(config):
        architecture = built_in_architecture(config)
        return replace(architecture, layers=tuple(damage(architecture.layers)))

    monkeypatch.setattr("pipeline.models.loading.checkpoint.built_in_architecture", damaged)
    engine = open_engine(save_named(name, tmp_path), cache={"dtype": "float32"}, scheduler={"chunk_tokens": 50})
    assert largest_error(engine, tmp_path) > 100 * BOUND


def without_the_key_norm(model):
    model.layers = [
        replace(layer, projections=layer.projections._replace(qk_norms=(layer.projections.qk_norms[0], None)))
        for layer in model.layers
    ]


def without_a_shared_expert(model):
    router = model.layers[1].mlp.router
    router.routing, router._shared = replace(router.routing, shared=1), router._shared[:1]


@pytest.mark.parametrize(
    ("name", "damage"), [("qwen3", without_the_key_norm), ("deepseek_v2", without_a_shared_expert)]
)
def test_the_bound_catches_a_part_that_goes_missing_after_loading(name, damage, tmp_path):
    engine = open_engine(save_named(name, tmp_path), cache={"dtype": "float32"}, scheduler={"chunk_tokens": 50})
    damage(engine.model)
    assert largest_error(engine, tmp_path) > 100 * BOUND


@pytest.mark.parametrize(
    ("precision", "largest", "mean"), [("full", 0.05, 0.002), ("int16", 0.05, 0.003), ("int8", 1.5, 0.08)]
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
