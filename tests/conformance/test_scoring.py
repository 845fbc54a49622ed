"""Choices, prompt logprobs, embeddings and constrained samples on each backend are those of transformers in float32."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipeline.backends import host_sampling
from pipeline.core.options import SamplingOptions
from pipeline.engine.constraints import Constraints
from pipeline.engine.params import ChooseParams, EmbedParams, GenerateParams, ScoreParams, WalkParams
from pipeline.engine.request import NOT_FINITE
from pipeline.errors import RowError
from tests.support.checkpoints import IM_END, VOCABULARY, reference_logprobs, reference_model, save_tiny
from tests.support.engines import (
    NO_STOP,
    Script,
    branching_prompts,
    generate,
    held_pages,
    outputs,
    random_tokens,
    results,
)
from tests.support.hardware import only

BOUND = 1e-4
PROMPTS = sorted(branching_prompts(4, seed=2))
CHOICES = tuple((*text.encode(), IM_END) for text in ("card_linking", "card", "top_up", "card_arrival", "", "cash"))
TOKEN_BYTES = 3 * 2 * 32 * 2 * 4  # at most: the CPU pads its heads
PRESSURE = {"scheduler": {"chunk_tokens": 61}, "cache": {"page_size": 4, "device_size": 150 * TOKEN_BYTES}}
MODES = ("raw", "processed")
EVEN = set(range(0, VOCABULARY, 2))


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny).requires_grad_(False)


def logprobs(reference, prompt, tokens):
    return reference_logprobs(reference, prompt, list(tokens))[range(len(tokens)), list(tokens)]


def check(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.array(theirs.tolist() if torch.is_tensor(theirs) else theirs), 0, BOUND)


@pytest.fixture(scope="module")
def choice_logprobs(reference):
    return [[logprobs(reference, prompt, choice).sum().item() for choice in CHOICES] for prompt in PROMPTS[:2]]


def test_choices_and_one_that_is_a_prefix_of_others(hardware, tiny, choice_logprobs):
    engine = hardware.engine(tiny, **PRESSURE)
    check(results(engine, "choose", PROMPTS[:2], CHOICES), choice_logprobs)
    for lengths in ((1,) * len(CHOICES), tuple(map(len, CHOICES))):
        best = (np.array(choice_logprobs) / lengths).argmax(1).tolist()
        assert results(engine, "search", PROMPTS[:2], CHOICES, lengths) == best
    assert held_pages(engine) == 0


def test_the_walk_is_a_greedy_search_among_the_choices(hardware, tiny, reference):
    choices = tuple((first, 7, second, IM_END) for first in range(40, 45) for second in range(first, first + 9))
    expected = []
    for prompt in PROMPTS:
        first = 40 + reference_logprobs(reference, prompt, [0])[0, 40:45].argmax().item()
        second = first + reference_logprobs(reference, [*prompt, first, 7], [0])[0, first : first + 9].argmax().item()
        expected.append(choices.index((first, 7, second, IM_END)))
    assert results(hardware.engine(tiny), "walk", PROMPTS, choices) == expected


def test_every_position_is_scored_though_the_cache_holds_it(hardware, tiny, reference):
    prompts = [random_tokens(100, 0) + random_tokens(length, length) for length in range(8)]
    engine = hardware.engine(tiny, **PRESSURE)
    generate(engine, prompts[:1], 1)
    expected = [logprobs(reference, prompt[:1], prompt[1:]) for prompt in prompts]
    check(results(engine, "score", prompts), expected)
    check(results(engine, "score", prompts[::-1]), expected[::-1])


def test_embeddings(hardware, tiny, reference):
    engine = hardware.engine(tiny, **PRESSURE)
    states = [reference.model(torch.tensor([prompt])).last_hidden_state[0] for prompt in PROMPTS]
    check(results(engine, "embed", PROMPTS, "last"), [rows[-1] for rows in states])
    check(results(engine, "embed", PROMPTS, "mean"), [rows.mean(0) for rows in states])
    assert not {"sample", "linear_argmax"} & set(engine.model.backend.kernel_seconds())


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    path = save_tiny(tmp_path_factory.mktemp("poisoned"))
    weights = load_file(path / "model.safetensors")
    weights["model.embed_tokens.weight"][9] = torch.nan
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    return path


def test_numbers_that_are_not_finite_fail_only_their_rows_of_a_mixed_step(hardware, poisoned, tiny):
    constraints = Constraints(partial(Script, [[4, 5], EVEN], VOCABULARY), lambda: lambda tokens, logits: -logits)
    questions = [
        EmbedParams("mean"),
        ScoreParams(),
        GenerateParams(SamplingOptions(max_tokens=4), NO_STOP),
        EmbedParams("last"),
        GenerateParams(SamplingOptions(max_tokens=4, logprobs=1), NO_STOP, "", constraints),
        ChooseParams(CHOICES),
        WalkParams(CHOICES),
    ]

    def ask(engine, prompts, asked):
        return [
            row.samples[0].error or row.values or row.samples[0].generated for row in outputs(engine, prompts, asked)
        ]

    thrice = [question for question in questions for _ in range(3)]
    found = ask(hardware.engine(poisoned), [[1, 2, 9, 3], [1, 2, 9, 3, 4], [1, 2, 3]] * 7, thrice)
    assert all(NOT_FINITE in error for error in found[::3] + found[1::3])
    alone = type(hardware)("cpu").engine(tiny)
    check(found[2::3], [ask(alone, [[1, 2, 3]], [question])[0] for question in questions])


def favour_low_tokens(tokens, logits):
    """Depends on the tokens, forbids some, and does not commute with the penalty."""
    logits -= np.arange(len(logits), dtype=np.float32) / 50 + len(tokens) % 3
    logits[tokens[-1] % 5 :: 5] = -np.inf
    return logits


@pytest.mark.parametrize("processor", [None, favour_low_tokens], ids=["device", "host"])
def test_constrained_samples_and_both_kinds_of_logprob(hardware, tiny, reference, processor):
    entries, prompt = [[4, 5], EVEN, [6, 7, 8], EVEN, EVEN, [10, 11]], PROMPTS[0]
    constraints = Constraints(partial(Script, entries, VOCABULARY), processor and (lambda: processor))
    shaped = {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.1}
    warpers = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.1),
    ]
    common = {"max_tokens": 9, "repetition_penalty": 1.5, "logprobs": 20, "n": 2}
    asked = [SamplingOptions(**common, **cuts, logprobs_mode=mode) for cuts in (shaped, {}) for mode in MODES]
    engine = hardware.engine(tiny)
    rows = outputs(engine, [prompt] * 4, [GenerateParams(sampling, NO_STOP, "", constraints) for sampling in asked])
    assert rows[0].samples[1].generated == rows[1].samples[1].generated

    for sample in (sample for row in rows for sample in row.samples):
        assert [sample.generated[at] for at in (0, 1, 3, 4, 5, 8)] == [4, 5, 6, 7, 8, 10]
        all_logits = reference(torch.tensor([sample.tokens[:-1]])).logits[0, len(prompt) - 1 :]
        for at, (choice, logits) in enumerate(zip(sample.outputs, all_logits, strict=True)):
            seen, allowed = sample.tokens[: len(prompt) + at], EVEN if at in (2, 6, 7) else {choice.token}
            scores = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([seen]), logits[None])
            if processor and allowed is EVEN:
                processor(seen, scores[0].numpy())
            scores[0, [token not in allowed for token in range(VOCABULARY)]] = -torch.inf
            if sample.sampling.temperature:
                scores = transformers.LogitsProcessorList(warpers)(None, scores)
                assert scores[0, choice.token].isfinite()
            else:
                assert choice.token == scores.argmax()
            expected = (logits if sample.sampling.logprobs_mode == "raw" else scores[0]).log_softmax(0)
            top = expected.topk(min(20, expected.isfinite().sum()))
            check([choice.logprob, choice.top], [expected[choice.token], torch.stack([top.indices, top.values], 1)])


def refuse(tokens, logits):
    raise RowError("not today")


def test_a_sample_with_no_token_left_fails_alone(hardware, tiny):
    def constrain(processor=None, allowed=None):
        return Constraints(
            None if allowed is None else partial(Script, [allowed], VOCABULARY), processor and (lambda: processor)
        )

    def only_token_1(tokens, logits, others=-np.inf):
        return np.where(np.arange(VOCABULARY) == 1, 0, others)

    cases = [
        (constrain(refuse), "prefill: not today"),
        (constrain(lambda _, logits: logits - np.inf), "forbid every token"),
        (constrain(only_token_1, EVEN), "forbid every token that the constraint allows"),
        (constrain(allowed=set()), "the constraint forbids every token"),
        (constrain(lambda _, logits: logits * np.nan), "NaN"),
        (constrain(lambda _, logits: None), f"{VOCABULARY} numbers"),
        (constrain(only_token_1), "[1]"),
        (constrain(partial(only_token_1, others=np.finfo(np.float32).min), {4}), "[4]"),
    ]
    engine, sampling = hardware.engine(tiny), SamplingOptions(max_tokens=1, temperature=1.0, top_p=0.9)
    rows = outputs(engine, [[1, 2]] * 8, [GenerateParams(sampling, NO_STOP, "", case) for case, _ in cases])
    for row, (_, words) in zip(rows, cases, strict=True):
        assert words in (row.samples[0].error or str(row.samples[0].generated))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    return save_tiny(tmp_path_factory.mktemp("wide"), vocab_size=150_000, **sizes, **heads)


@only("cpu")
def test_scoring_a_long_text_over_a_large_vocabulary_in_bounded_memory(hardware, wide, monkeypatch):
    """All its logits would take 4.8 GB."""
    engine, prompt, sizes = hardware.engine(wide, scheduler={"chunk_tokens": 8192}), random_tokens(8000, 0), []
    sample = host_sampling.sample
    monkeypatch.setattr(host_sampling, "sample", lambda *given: sizes.append(given[1].nbytes) or sample(*given))
    (found,) = results(engine, "score", [prompt])
    assert (len(found), engine.steps) == (7999, 1)
    assert max(sizes) <= 64 * 2**20
    check([found[:99]], [logprobs(reference_model(wide), prompt[:1], prompt[1:100])])


@only("mlx", "metal")
def test_mlx_holds_few_slices_of_logits_at_once(hardware, wide, monkeypatch):
    import mlx.core as mx

    monkeypatch.setattr("pipeline.backends.device.sampling.LOGITS_BYTES", slice_bytes := 4 * 150_000 * 2)
    engine = hardware.engine(wide)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    results(engine, "score", [random_tokens(65, 0)])
    assert mx.get_peak_memory() - before < 8 * slice_bytes
