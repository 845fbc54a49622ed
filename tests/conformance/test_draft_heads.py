"""The logits of the MTP and EAGLE-3 heads against plain references, however a row came by its context."""

from contextlib import closing
from functools import cache
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from pipeline.engine.speculative.head_drafter import HeadDrafter
from pipeline.models.loading.weights import Weights
from tests.support.checkpoints import byte_tokenizer, reference_model
from tests.support.draft_heads import EAGLE, EAGLE_TARGETS, MTP, Reference, save_eagle, save_eagle_target, save_mtp
from tests.support.engines import generate, open_engine, random_tokens
from tests.support.hardware import only, slow_on
from tests.support.hybrids import edit_weights
from tests.support.media import picture
from tests.support.media_reference import reference_for
from tests.support.media_rows import row_of

BOUND = 1e-3
DEVICES = "mlx", "torch", "torch flash", "metal", "cuda", "cuda stock"
ONE_OF_EACH = ["mtp: qwen3_5_text", "mtp: deepseek_v3", "eagle: original: qwen3"]
HEADS = [f"mtp: {name}" for name in MTP] + [f"eagle: {name}: qwen3" for name in EAGLE]
HEADS += [f"eagle: original: {name}" for name in EAGLE_TARGETS if name != "qwen3"]
SMALL = {"cache": {"page_size": 4, "dtype": "float32"}, "scheduler": {"chunk_tokens": 23}}
START = random_tokens(30, seed=1)
# They part before, at and after the end of a page. An entry also depends on the next token, where they differ.
BRANCHES = [START[:length] + random_tokens(3, length) for length in (30, 15, 16, 17, 1)] + [START[:20], START[:1]]
CPU_FIRST = pytest.mark.parametrize(
    "hardware",
    [
        pytest.param(name, marks=getattr(pytest.mark, mark))
        for name, mark in {
            "cpu": "slow",
            "mlx": "exhaustive",
            "torch": "exhaustive",
            "metal": "metal",
            "cuda": "cuda",
        }.items()
    ],
    indirect=True,
)


class Head(NamedTuple):
    target: object
    eagle: object
    reference: Reference

    @property
    def speculation(self):
        return {"method": "eagle", "model": str(self.eagle)} if self.eagle else {"method": "mtp"}

    @property
    def overrides(self):
        return ["speculation=eagle", f"speculation.model={self.eagle}"] if self.eagle else ["speculation=mtp"]


class Draft(NamedTuple):
    context: list
    tokens: list
    logits: torch.Tensor  # for each of `tokens`, over the head's own vocabulary


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    @cache
    def target(name):
        return save_eagle_target(name, tmp_path_factory.mktemp("target"))

    @cache
    def saved(name):
        method, layout, *rest = name.split(": ")
        folder = tmp_path_factory.mktemp(method)
        paths = (target(*rest), save_eagle(layout, folder)) if rest else (save_mtp(layout, folder), None)
        return Head(*paths, Reference(*paths))

    return saved


@pytest.fixture
def drafts(monkeypatch):
    """Every draft of the test. Rows draft two or three tokens whatever they asked for, and never pause."""
    found, draft = [], HeadDrafter.draft

    def watched(drafter, requests, counts):
        head, depths = drafter.head, []
        backend, predict = head._backend, head.predict

        def noted(results):
            with backend.active():
                depths.append(iter(backend.ops.to_torch(backend.ops.linear(results, *head.output)).float().cpu()))
            return predict(results)

        with monkeypatch.context() as patch:
            patch.setattr(head, "predict", noted)
            made = draft(drafter, requests, [2 + len(request.tokens) % 2 for request in requests])
        for request, tokens in zip(requests, made, strict=True):
            if tokens:
                found.append(Draft([*request.tokens], tokens, torch.stack([*map(next, depths[: len(tokens)])])))
        return [tokens[:count] for tokens, count in zip(made, counts, strict=True)]

    monkeypatch.setattr(HeadDrafter, "draft", watched)
    monkeypatch.setattr("pipeline.engine.speculative.speculator.LONGEST_PAUSE", 0)
    return found


def largest_error(drafts, reference, **given):
    """Of the logits, and how far below the reference's first choice each draft token is."""
    errors, longer = [], []
    for context, tokens, logits in sorted(drafts, reverse=True, key=lambda draft: draft.context):
        if longer[: len(context)] != context:
            longer, known = context, given or {"states": reference.states(context)}
        expected = reference.logits(context, tokens[:-1], **known)
        errors.append((expected[:, expected[0].isfinite()] - logits).abs().max())
        errors.append((expected.amax(1) - expected[range(len(tokens)), tokens]).max())
    return torch.stack(errors).max()


def engine_of(hardware, head, **changes):
    groups = {name: SMALL[name] | changes.get(name, {}) for name in SMALL}
    return hardware.engine(head.target, speculation=head.speculation, **groups)


def drafted_for(drafts, prompt):
    return any(draft.context[: len(prompt)] == prompt for draft in drafts)


@slow_on(*DEVICES, default=["cpu"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_after_chunks_hits_branches_and_rejected_drafts(hardware, heads, drafts, name):
    head = heads(name)
    engine = engine_of(hardware, head)
    for prompts in (BRANCHES[:2], BRANCHES[2:5], BRANCHES[5:]):
        drafts.clear()
        generate(engine, prompts, 6)
        assert all(drafted_for(drafts, prompt) for prompt in prompts)
        assert largest_error(drafts, head.reference) < BOUND
    assert engine.prefill_tokens < sum(map(len, BRANCHES))
    assert 0 < engine.speculator.num_accepted < engine.speculator.num_drafted


@CPU_FIRST
@pytest.mark.parametrize("name", [name for name in HEADS if name not in ONE_OF_EACH])
def test_every_published_layout(hardware, heads, drafts, name):
    generate(engine_of(hardware, heads(name)), BRANCHES[:2], 5)
    assert largest_error(drafts, heads(name).reference) < BOUND


@pytest.mark.exhaustive
@only("torch triton")
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_on_tritons_interpreter(hardware, heads, drafts, name):
    generate(engine_of(hardware, heads(name)), [START[:7], START[:4] + START[:2]], 5)
    assert largest_error(drafts, heads(name).reference) < BOUND


@only("cpu")
@pytest.mark.parametrize(
    ("name", "matrix"), [("mtp: qwen3_5_text", "mtp.fc"), ("eagle: original: qwen3", "midlayer.self_attn.k_proj")]
)
def test_the_bound_tells_the_order_of_embedding_and_state(hardware, heads, drafts, tmp_path, name, matrix):
    head, key = heads(name), f"{matrix}.weight"
    folder = save_eagle("original", tmp_path) if head.eagle else save_mtp("qwen3_5_text", tmp_path)
    edit_weights(folder, lambda tensors: tensors | {key: tensors[key].roll(72, 1)})
    generate(engine_of(hardware, head._replace(**{"eagle" if head.eagle else "target": folder})), [START], 3)
    assert largest_error(drafts, head.reference) > 100 * BOUND


@CPU_FIRST
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_forks_and_rows_that_draft_again_after_full_steps(hardware, heads, drafts, name):
    engine, prompts = engine_of(hardware, heads(name)), [random_tokens(9, seed) for seed in range(4)]
    lengths = [14, 6, 6, 6]
    assert 3 * len(prompts) > engine.model.backend.memory_bound_rows
    generate(engine, prompts, lengths, n=3, temperature=30.0)
    late = [draft for draft in drafts if draft.context[:9] == prompts[0] and len(draft.context) > 9 + 5]
    assert len({tuple(draft.context[:15]) for draft in late}) == 3
    assert len(late) > len(drafts) / 2
    assert largest_error(drafts, heads(name).reference) < BOUND


@CPU_FIRST
@pytest.mark.parametrize("name", ONE_OF_EACH[1:])
def test_after_preemption(hardware, heads, drafts, name):
    size = 64 * engine_of(hardware, heads(name), cache={"device_size": 2**20}).model.token_bytes
    engine = engine_of(hardware, heads(name), cache={"device_size": size, "host_size": 0})
    generate(engine, [random_tokens(14, seed) for seed in range(3)], 16)
    assert engine.scheduler.preemptions
    assert largest_error(drafts, heads(name).reference) < BOUND


@CPU_FIRST
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_prefix_from_the_host_or_from_storage(hardware, heads, drafts, tmp_path, name):
    lower = {"write_policy": "write_through", "host_size": "4MiB", "storage": str(tmp_path)}
    prompt = random_tokens(150, seed=2)
    for tier in ("host", "storage"):
        with closing(engine_of(hardware, heads(name), cache=lower)) as engine:
            if tier == "host":
                generate(engine, [prompt], 1)
                engine.cache.evict_all()
            drafts.clear()
            generate(engine, [prompt], 5)
            engine.cache.flush(is_last=True)
            assert engine.cache.hits[tier] > 100
            assert largest_error(drafts, heads(name).reference) < BOUND


@CPU_FIRST
def test_without_a_prefix_cache(hardware, heads, drafts):
    head = heads("mtp: qwen3_5_text")
    generate(engine_of(hardware, head, cache={"enabled": False}), BRANCHES[:3], 6)
    assert largest_error(drafts, head.reference) < BOUND


@CPU_FIRST
def test_deepseek_in_fp8(hardware, heads, drafts, tmp_path):
    """As published, the head's projection and its copies of the vocabulary matrices are not quantised."""
    from tests.support.quantisers import fp8, quantise

    plain = [(part, None) for part in ("eh_proj", "shared_head", "lm_head", "mlp.gate.")]
    quantised, restored = quantise(heads("mtp: deepseek_v3").target, tmp_path, fp8()._replace(exceptions=plain))
    assert "model.layers.3.self_attn.kv_b_proj.weight_scale_inv" in load_file(quantised / "model.safetensors")
    generate(engine_of(hardware, Head(quantised, None, None)), BRANCHES[:2], 5)
    assert largest_error(drafts, Reference(restored)) < BOUND


@CPU_FIRST
@pytest.mark.parametrize("name", ["mtp: qwen3_5_text", "eagle: original: qwen3"])
def test_the_states_are_those_of_the_rows_adapter(run, hardware, heads, drafts, tmp_path, name):
    from peft import PeftModel

    from tests.conformance.test_adapters import EVERY, save_adapter

    head, merged = heads(name), tmp_path / "merged"
    adapter = save_adapter(head.target, tmp_path / "lora", target_modules=EVERY, r=4)
    PeftModel.from_pretrained(reference_model(head.target), adapter).merge_and_unload().save_pretrained(merged)
    edit_weights(merged, lambda tensors: load_file(head.target / "model.safetensors") | tensors)
    rows = [{"text": "The same words. One", "lora": str(adapter)}, {"text": "The same words. Two", "lora": None}]
    run(rows, f"model={head.target}", "model.adapter_column=lora", *head.overrides, *hardware.overrides())
    decode = byte_tokenizer().decode
    for word, reference in [("One", Reference(merged, head.eagle)), ("Two", head.reference)]:
        assert largest_error([draft for draft in drafts if word in decode(draft.context)], reference) < BOUND


@CPU_FIRST
def test_after_a_picture(run, hardware, heads, drafts):
    head, content, given = heads("mtp: qwen3_5"), ["Is ", picture(1), " wide?"], {}
    job = f"model={head.target}", "sampling.max_tokens=6", "speculation=mtp", *hardware.overrides()
    (row,) = run([row_of(content)], *job).table.to_pylist()

    def note(_module, _arguments, inputs, output):
        given.update(states=output.last_hidden_state[0], positions=inputs["position_ids"][-3:])

    whole = reference_for(head.target)
    with whole.model.model.language_model.register_forward_hook(note, with_kwargs=True):
        whole.logprobs(content, [*row["generated_tokens"], 0, 0, 0])
    assert largest_error(drafts, head.reference, **given) < BOUND
    assert largest_error(drafts, head.reference, states=given["states"]) > 10 * BOUND


def weights(prefix, modules):
    return {f"{prefix}{module}.weight" for module in modules.split()}


def mlp(*prefixes):
    return {name for prefix in prefixes for name in weights(prefix, "gate_proj up_proj down_proj")}


def experts(prefix, count):
    return weights(prefix, "gate") | mlp(*(f"{prefix}experts.{index}." for index in range(count)))


NORMS, ATTENTION = "input_layernorm post_attention_layernorm", "q_proj k_proj v_proj o_proj"
# With its MLP, the 15 tensors that are listed for Qwen/Qwen3.5-0.8B in prototype/mtp_gatezero/mtp_census.json of
# github.com/erokhins/qwen3.5-0.8b. The names of the experts are those that vLLM's qwen3_5_mtp.py loads.
QWEN = weights("mtp.", "fc norm pre_fc_norm_embedding pre_fc_norm_hidden") | weights("mtp.layers.0.", NORMS)
QWEN |= weights("mtp.layers.0.self_attn.", f"{ATTENTION} q_norm k_norm")
QWEN_MOE = experts("mtp.layers.0.mlp.", 6) | mlp("mtp.layers.0.mlp.shared_expert.")
QWEN_MOE |= {"mtp.layers.0.mlp.shared_expert_gate.weight"}
# By README_WEIGHTS.md of github.com/deepseek-ai/DeepSeek-V3 and SGLang's deepseek_nextn.py. There the layer is 61.
DEEPSEEK = weights("model.layers.3.", f"enorm hnorm eh_proj shared_head.norm {NORMS}")
DEEPSEEK |= weights("model.layers.3.self_attn.", "q_a_proj q_a_layernorm q_b_proj o_proj")
DEEPSEEK |= weights("model.layers.3.self_attn.", "kv_a_proj_with_mqa kv_a_layernorm kv_b_proj")
DEEPSEEK |= experts("model.layers.3.mlp.", 12) | mlp("model.layers.3.mlp.shared_experts.")
DEEPSEEK |= {"model.layers.3.mlp.gate.e_score_correction_bias"}
COPIES = weights("model.layers.3.", "embed_tokens shared_head.head")  # that file says that these are the model's own
# With t2d, which serves only for training, the tensors of AngelSlim/Qwen3-8B_eagle3 and those that SpecForge exports.
EAGLE3 = weights("", "fc norm lm_head") | weights("midlayer.", f"hidden_norm {NORMS}") | {"d2t"}
EAGLE3 |= weights("midlayer.self_attn.", ATTENTION) | mlp("midlayer.mlp.")
# By vLLM's llama_eagle3.py and llama.cpp's converter.
SPECULATORS = {name.replace("midlayer.", "layers.0.") for name in EAGLE3} | {"embed_tokens.weight"}
READ_AND_UNREAD = {
    "mtp: qwen3_5_text": (QWEN | mlp("mtp.layers.0.mlp."), set()),
    "mtp: qwen3_5_moe_text": (QWEN | QWEN_MOE, set()),
    "mtp: deepseek_v3": (DEEPSEEK, COPIES),
    "eagle: original: qwen3": (EAGLE3, {"t2d"}),
    "eagle: speculators: qwen3": (SPECULATORS, {"t2d"}),
}


@pytest.mark.parametrize("name", READ_AND_UNREAD)
def test_exactly_the_published_weights_are_read(heads, monkeypatch, name):
    head, read, stored = heads(name), set(), Weights._stored

    def noted(weights, name):
        read.add((weights.files[0].parent, weights.tensors[name].name))
        return stored(weights, name)

    monkeypatch.setattr(Weights, "_stored", noted)
    open_engine(head.target)
    trunk = set(read)
    open_engine(head.target, speculation=head.speculation)
    folder = head.eagle or head.target
    in_file = {(folder, name) for name in load_file(folder / "model.safetensors")}
    assert tuple({name for _, name in part} for part in (read - trunk, in_file - read)) == READ_AND_UNREAD[name]
