"""Reasoning and answers under real templates, through whole jobs. A scripted processor stands in for training."""

import re

import pytest

from pipeline.errors import Refusal
from tests.support.checkpoints import reference_logprobs, reference_model
from tests.support.templates import saying

ROWS = [{"text": "Is it warm?"}]
ROOM = "sampling.max_tokens=120"
FINAL = "<|channel|>final<|message|>"
# What each model writes before and after its reasoning, when it thinks.
AROUND = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3_5_think": ("", "\n</think>\n\n"),
    "deepseek_r1_distill": ("", "\n</think>\n\n"),
    "deepseek_r1_distill_v2": ("<think>\n", "\n</think>\n\n"),
    "glm4_7": ("", "</think>"),
    "nemotron_3_nano": ("", "\n</think>\n"),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "gemma4_v10": ("<|channel>thought\n", "<channel|>"),
    "gptoss": ("<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{FINAL}"),
}
# How the prompt ends where an answer is due with no reasoning.
AT_THE_ANSWER = {
    "qwen3": "assistant\n<think>\n\n</think>\n\n",
    "qwen3_5_think": "assistant\n<think>\n\n</think>\n\n",
    "deepseek_r1_distill": "<think>\n\n</think>\n\n",
    "deepseek_r1_distill_v2": "\uff5c><think>\n\n</think>\n\n",
    "glm4moe": "<|assistant|>\n<think></think>\n",
    "gemma4": "<|turn>model\n",
    "gemma4_v10": "<|turn>model\n<|channel>thought\n<channel|>",
    "gptoss": f"<|start|>assistant{FINAL}",
    "qwen3_instruct_2507": "assistant\n",
    "muse_spark": "assistant to=user<|message|>",
}


@pytest.fixture
def ask(run, templated):
    """One row's columns, from a model that wants to write `text`."""

    def answer(name, text, *overrides):
        checkpoint = templated(name)
        script = [] if text is None else [saying(checkpoint.tokenizer, text)]
        (row,) = run(ROWS, f"model={checkpoint.name}", ROOM, *script, *overrides).table.to_pylist()
        return row | {"written": checkpoint.tokenizer.decode(row["generated_tokens"])}

    return answer


def parts(row):
    return row["reasoning"], row["generated_text"], row["error"]


@pytest.mark.parametrize("name", AROUND)
def test_the_reasoning_and_the_answer_come_apart_with_no_tag_in_either(ask, name):
    before, after = AROUND[name]
    row = ask(name, f"{before}Oslo is north.{after}No, cold.", "prompt.thinking=true", "sampling.stop=[north,cold]")
    assert parts(row) == ("Oslo is north.", "No, ", None)


@pytest.mark.parametrize("name", AROUND)
def test_reasoning_cut_short_is_a_row_error_that_names_the_options(ask, name):
    row = ask(name, AROUND[name][0] + "x" * 200, "prompt.thinking=true")
    assert (set(row["reasoning"]), row["generated_text"], row["finish_reason"]) == ({"x"}, "", "length")
    assert all(option in row["error"] for option in ("max_tokens", "max_reasoning_tokens", "prompt.thinking=false"))


def test_so_is_a_turn_that_ends_before_its_answer_begins(ask):
    assert "inside its thought" in ask("qwen3", "<think>\nHm")["error"]
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    assert "cut short" in ask("gptoss", thought + FINAL, "sampling.max_tokens=26")["error"]


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("constraint", [[], ["sampling.regex=[0-9]{3}"]])
def test_at_its_budget_reasoning_is_closed_as_the_template_would_close_it(run, templated, name, constraint):
    checkpoint, (before, after) = templated(name), AROUND[name]
    opening = checkpoint.tokenizer.encode(before.removesuffix("\n") if "think" in before else before)
    filler = checkpoint.tokenizer.encode("x")
    # Under a regex the rest of an opening is forced, and so the processor is asked less often.
    script = f"sampling.processors=[{{_target_:{__name__}.Rambler,tokens:{opening + filler}}}]"
    budget = "sampling.max_reasoning_tokens=5", "prompt.thinking=true"
    (row,) = run(
        ROWS, f"model={checkpoint.name}", "sampling.max_tokens=60", script, *budget, *constraint
    ).table.to_pylist()
    assert (row["reasoning"], row["error"]) == ("xxxxx", None)
    assert re.fullmatch("[0-9]{3}" if constraint else "x+", row["generated_text"])
    assert f"xxxxx{after}{row['generated_text']}" in checkpoint.tokenizer.decode(row["generated_tokens"])


class Rambler:
    """Favours the token that follows the longest start of `tokens` that the text ends with, or else the last."""

    def __init__(self, tokens):
        self._tokens, self._has_begun = tokens, False

    def __call__(self, input_ids, scores):
        text = input_ids[0].tolist()
        done = max(size for size in range(len(self._tokens)) if text[len(text) - size :] == self._tokens[:size])
        scores[0, self._tokens[-1 if self._has_begun and not done else done]] += 1000
        self._has_begun = True
        return scores


@pytest.mark.parametrize("name", [name for name in AT_THE_ANSWER if name != "muse_spark"])
def test_with_thinking_off_there_is_an_answer_and_no_reasoning(ask, name):
    row = ask(name, "No.", "prompt.thinking=false")
    assert (row.get("reasoning"), row["generated_text"], row["error"]) == (None, "No.", None)
    row = ask(name, None, "prompt.thinking=false", "sampling.regex=yes|no")
    assert (row.get("reasoning") or None, row["error"]) == (None, None) and row["generated_text"] in ("yes", "no")


def test_with_no_switch_reasoning_that_the_model_opens_is_closed_at_once(ask):
    row = ask("deepseek_r1_distill_v2", "<think>" + "x" * 20, "prompt.thinking=false")
    assert row["written"].startswith("<think>\n</think>\n\nx")
    assert not row["reasoning"] and set(row["generated_text"]) == {"x"}


@pytest.mark.parametrize(("name", "ending"), AT_THE_ANSWER.items())
def test_labels_are_scored_where_the_answer_belongs(run, templated, name, ending):
    checkpoint = templated(name)
    tokenizer, model = checkpoint.tokenizer, reference_model(checkpoint.name)
    (row,) = run(ROWS, f"model={checkpoint.name}", "dag=classify", "classify.choices=[yes,no]").table.to_pylist()
    chat = [{"role": "user", "content": ROWS[0]["text"]}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, enable_thinking=False)
    overlap = max(size for size in range(len(ending) + 1) if text.endswith(ending[:size]))
    prompt, lead = (
        tokenizer.encode(text + ending[overlap:].removesuffix("\n" * (name == "glm4moe"))),
        "\n" * (name == "glm4moe"),
    )
    assert overlap and row["num_input_tokens"] == len(prompt)
    for choice, score in zip(("yes", "no"), row["choice_logprobs"], strict=True):
        tokens = [*tokenizer.encode(lead + choice), tokenizer.eos_token_id]
        expected = reference_logprobs(model, prompt, tokens)[range(len(tokens)), tokens].sum()
        assert score == pytest.approx(expected.item(), abs=0.02)


def test_with_thinking_on_a_label_follows_empty_reasoning(run, templated):
    settings = f"model={templated('gemma4').name}", "prompt.thinking=true"
    label = run(ROWS, *settings, "dag=classify", "classify.choices=[yes,no]").table["num_input_tokens"][0].as_py()
    plain = run(ROWS, *settings).table["num_input_tokens"][0].as_py()
    assert label - plain == len(templated("gemma4").tokenizer.encode("<|channel>thought\n<channel|>"))


def test_a_pattern_follows_the_header_of_the_final_channel(run, templated):
    checkpoint, sampled = templated("gptoss"), ("sampling.n=16", "sampling.temperature=5")
    settings = f"model={checkpoint.name}", ROOM, "sampling.regex=yes|no", "sampling.max_reasoning_tokens=3"
    rows = run(ROWS, *settings, *sampled).table.to_pylist()
    assert {row["reasoning"] is None for row in rows} == {True, False}
    for row in rows:
        assert row["generated_text"] in ("yes", "no")
        assert checkpoint.tokenizer.decode(row["generated_tokens"]).endswith(
            f"{FINAL}{row['generated_text']}<|return|>"
        )


def test_a_preamble_in_the_commentary_channel_is_no_part_of_the_answer(ask):
    text = f"<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant{FINAL}No."
    assert parts(ask("gptoss", text)) == ("Let me see.", "No.", None)
    assert parts(ask("gptoss", "<|channel|>final <|constrain|>json<|message|>{}")) == (None, "{}", None)


def test_special_tokens_can_be_kept_but_for_the_end_of_the_turn(ask):
    kept = "sampling.skip_special_tokens=false"
    assert ask("smollm2", "<image>a<s>")["generated_text"] == "a"
    assert ask("smollm2", "<image>a<s>", kept)["generated_text"] == "<image>a<s>"
    assert parts(ask("gemma4", "<|channel>thought\n<s><channel|><image>a", kept)) == ("<s>", "<image>a", None)


def test_a_column_of_the_inputs_name_is_left_out_with_a_note(run, templated, caplog):
    checkpoint, rows = templated("gptoss"), [ROWS[0] | {"Reasoning": "gold"}]
    settings = f"model={checkpoint.name}", ROOM, saying(checkpoint.tokenizer, "Hm".join(AROUND["gptoss"]) + "No.")
    (row,) = run(rows, *settings).table.to_pylist()
    assert (row["generated_text"], "reasoning" in row, "model's is left out" in caplog.text) == ("No.", False, True)
    assert run(rows, *settings, "output.prefix=our_").table["our_reasoning"].to_pylist() == ["Hm"]
    with pytest.raises(Refusal, match=r"output\.prefix"):
        run(rows, *settings, "prompt.thinking=true")


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_a_follow_up_keeps_the_jobs_thinking_off(run_graph, templated, name):
    checkpoint = templated(name)
    first = {"_target_": "stages.decode.Decode", "inputs": ["load"]}
    second = {"_target_": "stages.score.Score", "inputs": ["a"], "follows": "a", "prompt": {"template": "Why?"}}
    settings = f"model={checkpoint.name}", "prompt.thinking=false", saying(checkpoint.tokenizer, "No.")
    (row,) = run_graph(ROWS, {"a": first, "b": second}, *settings).table.to_pylist()
    text, ending = checkpoint.tokenizer.decode(row["b_prompt_token_ids"]), AT_THE_ANSWER[name]
    assert re.search(f"{re.escape(ending)}No\\..*Why\\?.*{re.escape(ending)}$", text, re.DOTALL)
