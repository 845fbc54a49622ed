"""Choices, scores and embeddings of whole jobs, against transformers, on each backend."""

import math

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.checkpoints import IM_END, reference_logprobs, reference_model

TEXTS = [f"They all begin alike, and then {end}" for end in ("one", "two", "two more", "one")]
ROWS = [{"text": text} for text in TEXTS]
CHOICES = ["card_linking", "card", "card_arrival", "1.10", "Rückgabe"]


@pytest.fixture(scope="module")
def reference(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    chats = ([{"role": "user", "content": text}] for text in TEXTS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    return reference_model(tiny), tokenizer, prompts


def logprobs_of(model, prompt, tokens):
    return reference_logprobs(model, prompt, tokens)[range(len(tokens)), tokens].tolist()


def test_a5_a_choice_is_scored_with_its_end_of_turn(run, hardware, reference):
    model, tokenizer, prompts = reference
    result = run(ROWS, "dag=classify", f"classify.choices=[{','.join(CHOICES)}]", *hardware.overrides())
    for row, prompt in zip(result.table.to_pylist(), prompts, strict=True):
        expected = [sum(logprobs_of(model, prompt, [*tokenizer.encode(choice), IM_END])) for choice in CHOICES]
        assert row["choice_logprobs"] == pytest.approx(expected, abs=2e-3)
        assert row["choice"] == CHOICES[expected.index(max(expected))]
    assert result.metrics["prefill_tokens"] == result.metrics["prefill_tokens_optimal"]


def test_prompt_logprobs(run, hardware, reference):
    model, _, prompts = reference
    for row, prompt in zip(run(ROWS, "dag=score", *hardware.overrides()).table.to_pylist(), prompts, strict=True):
        expected = logprobs_of(model, prompt[:1], prompt[1:])
        assert row["prompt_token_ids"] == prompt
        assert row["prompt_logprobs"] == pytest.approx(expected, abs=1e-3)
        assert row["perplexity"] == pytest.approx(math.exp(-sum(expected) / len(expected)), rel=1e-3)


@pytest.mark.parametrize(("pooling", "normalize"), [("last", False), ("mean", True)])
def test_embeddings(run, hardware, reference, pooling, normalize):
    model, _, prompts = reference
    table = run(
        ROWS, "dag=embed", f"embed.pooling={pooling}", f"embed.normalize={normalize}", *hardware.overrides()
    ).table
    for embedding, prompt in zip(table["embedding"].to_pylist(), prompts, strict=True):
        with torch.inference_mode():
            states = model.model(torch.tensor([prompt])).last_hidden_state[0]
        expected = states[-1] if pooling == "last" else states.mean(0)
        assert embedding == pytest.approx((expected / expected.norm() if normalize else expected).tolist(), abs=2e-4)
