"""Expert parallelism at the engine, over gloo: its numbers, what each rank holds, and what travels between them."""

from functools import cache, partial
from itertools import chain

import numpy as np
import pytest
import torch

from pipeline.backends.torch.group import Group
from pipeline.backends.torch.operations import FusedOperations
from pipeline.config.validate import validate
from pipeline.core.options import SamplingOptions
from pipeline.engine import profile_run
from pipeline.engine.constraints import Constraints
from pipeline.errors import RowError
from pipeline.models.loading.weights import Weights
from tests.support.checkpoints import VOCABULARY
from tests.support.engines import NO_STOP, Script, add_generate, generate, random_tokens, results
from tests.support.hardware import Hardware, only, slow_on
from tests.support.hybrids import save_hybrid
from tests.support.parity import PROMPTS, logprob_errors, save_named
from tests.support.quantisers import ALIGNED, FORMATS, mxfp4, quantise
from tests.support.ranks import expert_ranks, models_of
from tests.support.torch_operations import WAITING, TorchOperations

TORCH, BOUND = Hardware("torch"), 1e-3
CHUNKS = {"scheduler": {"chunk_tokens": 23}}
# Rows end at different steps, and the longest prompt has chunks with no output while other ranks decode.
UNEVEN = [random_tokens(length, length) for length in (3, 90, 17, 1, 40)]
ANSWERS = [9, 2, 1, 5, 3]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    sizes = {"qwen3_moe": {"num_experts": 7}}
    return cache(lambda name: save_named(name, tmp_path_factory.mktemp(name), **sizes.get(name, {})))


def assert_alike(found, expected):
    for ours, theirs in zip(chain(*found), chain(*expected), strict=True):
        assert (ours.generated, ours.error) == (theirs.generated, theirs.error)
        logprobs = [[output.logprob for output in sample.outputs] for sample in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=BOUND)


def held_experts(model):
    return [layer.held.down.stacks[0].weights.shape[0] for layer in model.exchange.layers]


@only("torch", "cuda")
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_ranks_match_one_with_uneven_rows(hardware, saved, name, ranks):
    one = hardware.engine(saved(name), **CHUNKS)
    with expert_ranks(hardware, saved(name), ranks, **CHUNKS) as engine:
        assert_alike(*(generate(run, UNEVEN, ANSWERS) for run in (engine, one)))
        assert all(cache.pool.ref_counts for cache in engine.cache.ranks)
        assert engine.prefill_tokens == one.prefill_tokens
        assert logprob_errors(engine, saved(name), PROMPTS[:1], 3).max() < BOUND  # the other ranks have no row


@pytest.mark.parametrize(("name", "shares"), [("qwen3_moe", [3, 2, 2]), ("deepseek_v3", [5, 5, 5])])
def test_a_rank_holds_only_its_experts_and_its_rows(saved, name, shares, monkeypatch):
    """DeepSeek's 12 routed experts are divided, and each rank has its shared one."""
    read, stored = [], Weights._stored
    monkeypatch.setattr(Weights, "_stored", lambda self, name: read.append(name) or stored(self, name))
    monkeypatch.setattr(torch, "empty", torch.zeros)  # so that the slots which were written can be counted
    with expert_ranks(TORCH, saved(name), 3, cache={"device_size": "1MiB"}) as engine:
        models, routed = models_of(engine), [name for name in read if ".experts." in name]
        assert [held_experts(model) for model in models] == [[share] * 2 for share in shares]
        assert len(routed) == len(set(routed)) > 0

        generate(engine, [random_tokens(length, length) for length in (20, 31, 45)], 4)
        for layer in range(3):
            assert [int(model._caches[layer].rows.flatten(1).any(1).sum()) for model in models] == [23, 34, 48]


def test_decode_has_exchanges_of_one_size_and_reads_nothing_back(saved, monkeypatch):
    calls, all_to_all = [], Group.all_to_all

    def recorded(group, x, sent=(), received=()):
        calls.extend([(len(x), list(sent))] if group is engine.model.exchange.group else [])
        return all_to_all(group, x, sent, received)

    monkeypatch.setattr(Group, "all_to_all", recorded)
    with expert_ranks(TORCH, saved("qwen3_moe"), 3) as engine:
        for row in range(7):
            add_generate(engine, random_tokens(10, row), SamplingOptions(max_tokens=9, temperature=1.0), NO_STOP)
        with TorchOperations() as prefill:
            engine.step()
        (_, _), (rows, sent), (returned, _) = calls[:3]  # the counts, the tokens, and the results
        assert not WAITING & set(prefill.counts)  # its one wait is for the counts, by `tolist`
        assert 30 <= rows == sum(sent) < 3 * 30 and returned != 3 * 30

        calls.clear()
        monkeypatch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("it read a tensor back"))
        with TorchOperations() as decode:
            engine.step()
        assert calls == [(3 * 3, [])] * 4  # there and back in two layers, with room for the three rows of rank 0
        assert not WAITING & set(decode.counts)


def test_products_are_told_how_many_picks_are_real(saved, monkeypatch):
    told, real, mix = [], [], FusedOperations.mix_experts

    def recorded(ops, x, experts, picked, weights):
        if experts.is_share and not experts.kernel:
            told.append(experts.real_picks * picked.numel())
            real.append(int((picked < experts.router.count).sum()))
        return mix(ops, x, experts, picked, weights)

    with expert_ranks(TORCH, saved("qwen3_moe"), 3) as engine:
        assert all(model.fuses_gate for model in models_of(engine))
        monkeypatch.setattr(FusedOperations, "mix_experts", recorded)
        for row in range(9):
            add_generate(engine, random_tokens(10, row), SamplingOptions(max_tokens=3), NO_STOP)
        engine.overlap_scheduling = False
        for _ in ("prefill", "decode"):
            engine.step()
            assert sum(told) == pytest.approx(sum(real), rel=0.2) and sum(real)
            del told[:], real[:]


@only("cuda")
def test_decode_never_synchronises(hardware, saved):
    with expert_ranks(hardware, saved("deepseek_v3"), 2) as engine:
        for row in range(5):
            add_generate(engine, random_tokens(10, row), SamplingOptions(max_tokens=9), NO_STOP)
        engine.step()
        engine.step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.model.run(engine.scheduler.schedule())
        finally:
            torch.cuda.set_sync_debug_mode("default")


def constrained():
    def processor(tokens, logits):
        if tokens[0] == UNEVEN[1][0]:
            raise RowError("not this row")
        return logits + 50 * (np.arange(len(logits)) % 7 == len(tokens) % 7)

    script = partial(Script, [set(range(50)), [7, 8], set(range(100, 200))], VOCABULARY)
    return Constraints(script), Constraints(script, lambda: processor)


@pytest.mark.slow
def test_every_kind_of_request_runs_on_every_rank(saved):
    one = TORCH.engine(saved("qwen3_moe"), **CHUNKS)
    choices, sampled = ((1, 2, 3), (1, 2, 4), (5,)), {"temperature": 0.9, "n": 2, "repetition_penalty": 1.3}
    with expert_ranks(TORCH, saved("qwen3_moe"), 2, **CHUNKS) as engine:
        for settings in (sampled, {"logprobs": None}, *({"constraints": kind} for kind in constrained())):
            assert_alike(*(generate(run, UNEVEN[:4], 5, **settings) for run in (engine, one)))
        for question, *arguments in (("score",), ("embed", "mean"), ("choose", choices), ("search", choices)):
            for ours, theirs in zip(
                *(results(run, question, PROMPTS, *arguments) for run in (engine, one)), strict=True
            ):
                assert ours == pytest.approx(theirs, abs=BOUND)


@pytest.mark.slow
def test_preemption_and_drafts(saved):
    prompts, path = [random_tokens(8, row) for row in range(6)], saved("qwen3_moe")
    with expert_ranks(TORCH, path, 2, cache={"device_size": "48KiB", "page_size": 4}) as engine:
        expected = generate(TORCH.engine(path), prompts, 12)
        assert_alike(generate(engine, prompts, 12), expected)
        assert engine.counts()["preemptions"]
    with expert_ranks(TORCH, path, 2, speculation={"method": "draft", "model": str(path)}) as engine:
        assert_alike(generate(engine, prompts, 12), expected)
        assert engine.counts()["draft_tokens_accepted"] > 24


@pytest.mark.slow
def test_the_profile_run_keeps_the_ranks_in_step(saved):
    with expert_ranks(TORCH, saved("deepseek_v3"), 2, **CHUNKS) as engine:
        options = validate({"model": {"path": "any"}, **CHUNKS})
        steps = profile_run.largest_steps(options, 64, VOCABULARY)
        engine.model.profile_run(steps, profile_run.PAGES * options.cache.page_size)
        assert logprob_errors(engine, saved("deepseek_v3"), UNEVEN[2:], 2).max() < BOUND


def stacked(name, form, **settings):
    def save(folder):
        source = save_named(name, folder / "source", **ALIGNED | settings)
        return quantise(source, folder, form, stacked=True)

    return save


OTHER_MODELS = {
    "two shared experts": partial(save_named, "deepseek_v2"),
    "stacks with biases, and windows": partial(save_named, "gpt_oss"),
    "weighed inputs": partial(save_named, "llama4_text"),
    "an MLP beside the experts": partial(save_named, "gemma4_text experts"),
    "hybrid with a gated shared expert": partial(save_hybrid, "qwen3_5_moe_text"),
    "hybrid whose last layer is recurrent": partial(save_hybrid, "granitemoehybrid moe"),
    "MXFP4 stacks": stacked("gpt_oss", mxfp4(), intermediate_size=64),
    "GPTQ in activation order": lambda folder: quantise(
        save_named("qwen3_moe", folder / "source"), folder, FORMATS["GPTQ desc_act"]
    ),
}


@slow_on("torch", "cuda")
@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_other_kinds_of_experts(hardware, kind, tmp_path):
    saved = OTHER_MODELS[kind](tmp_path)
    path, reference = saved if isinstance(saved, list) else (saved, saved)
    with expert_ranks(hardware, path, 2 if hardware.name == "cuda" else 3, **CHUNKS) as engine:
        assert logprob_errors(engine, reference, UNEVEN, 3).max() < BOUND


@slow_on("torch", "cuda")
def test_bfloat16_travels_as_it_is(hardware, saved):
    with expert_ranks(hardware, saved("qwen3_moe"), 2, "bfloat16") as engine:
        errors = logprob_errors(engine, saved("qwen3_moe"), UNEVEN, 3)
        of_one = logprob_errors(hardware.engine(saved("qwen3_moe"), "bfloat16"), saved("qwen3_moe"), UNEVEN, 3)
    assert errors.mean() < 2 * of_one.mean()
