"""Where text is joined to a prompt, the model sees the tokens of the joined text."""

import json

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    CONTROL_TOKENS,
    REAL_MODEL,
    reference_logprobs,
    reference_model,
    save_tiny,
)
from tests.support.templates import save_with_template, saying
from tests.tasks.support import FLAG, TEXT, record, sentencepiece

RAW = "prompt.chat=false"


@pytest.fixture(scope="module", params=["unless there is one", "always"])
def spaced(request, tmp_path_factory):
    """A model whose tokenizer puts a space before every text, and joins spaces to words."""
    backend = sentencepiece(["▁true", "▁false", "true", "▁It", "▁is", "▁Why"])
    if request.param == "always":  # as Llama 2's does
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(CONTROL_TOKENS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return save_tiny(tmp_path_factory.mktemp("spaced"), tokenizer=tokenizer, **ids), tokenizer


@pytest.mark.parametrize(
    ("text", "choices", "before"),
    [
        ("It is", [" true", " false"], "It is"),
        ("It is ", ["true", "false"], "It is"),
        ("It is:", ["true", "no"], "It is:"),
    ],
)
def test_a_raw_choice_is_scored_as_in_the_joined_text(run, spaced, text, choices, before):
    folder, tokenizer = spaced
    option = f"classify.choices=[{','.join(map(repr, choices))}]"
    (row,) = run(
        [{"text": text}], f"model={folder}", RAW, "dag=classify", option, "cache.dtype=float32"
    ).table.to_pylist()
    prompt, model = tokenizer.encode(before), reference_model(folder)
    for choice, score in zip(choices, row["choice_logprobs"], strict=True):
        tokens = [*tokenizer.encode(text + choice)[len(prompt) :], tokenizer.eos_token_id]
        expected = reference_logprobs(model, prompt, tokens)[range(len(tokens)), tokens].sum()
        assert score == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        ([RAW], " true"),
        ([RAW, "sampling.regex= true| false"], " true"),
        ([RAW, "sampling.regex=true|false"], "true"),
        (["prompt.prefill=It is"], " true"),
        ([], "true"),
    ],
)
def test_a_completion_keeps_its_first_space_and_a_turn_does_not(run, spaced, overrides, text):
    folder, tokenizer = spaced
    (row,) = run([{"text": "It is"}], f"model={folder}", saying(tokenizer, "true"), *overrides).table.to_pylist()
    assert (tokenizer.convert_ids_to_tokens(row["generated_tokens"][0]), row["generated_text"]) == ("▁true", text)


@pytest.mark.parametrize("first", ["stages.decode.Decode", "stages.classify.Classify"])
def test_a_raw_follow_up_gains_no_space(run_graph, spaced, first):
    folder, tokenizer = spaced
    second = {"_target_": "stages.score.Score", "inputs": ["a"], "follows": "a", "prompt": {"template": ". Why"}}
    answer = saying(tokenizer, "true") if "decode" in first else "classify.choices=[' true',' false']"
    nodes = {"a": {"_target_": first, "inputs": ["load"]}, "b": second}
    (row,) = run_graph([{"text": "It is"}], nodes, f"model={folder}", RAW, answer).table.to_pylist()
    assert row["b_prompt_token_ids"] == tokenizer.encode(f"It is{row.get('a_choice', ' true')}. Why")


def test_the_space_that_ends_a_prefill_is_written_with_the_next_word(run):
    rows, model = [{"text": "What is the capital of France?"}], (f"model={REAL_MODEL}", "sampling.max_tokens=1")
    spaced, bare = (
        run(rows, *model, f"prompt.prefill=The capital of France is{space}").table.to_pylist()[0] for space in (" ", "")
    )
    assert (spaced["generated_text"], bare["generated_text"]) == ("Paris", " Paris")


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])  # the second trims a message
def test_the_whitespace_that_ends_a_prefill_reaches_the_model(run_graph, tmp_path, caplog, name):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    model = f"model={save_with_template(tmp_path / 'model', name, tokenizer)}"
    after = {"_target_": "stages.score.Score", "inputs": ["a"], "follows": "a", "prompt": {"template": "Why?"}}
    rows = [{"text": "a", "start": start} for start in ("Answer: ", "Answer:\n")]
    for stage, option in (
        ("classify.Classify", "classify.choices=[yes,no]"),
        ("decode.Decode", "sampling.regex=yes|no"),
    ):
        nodes = {"a": {"_target_": f"stages.{stage}", "inputs": ["load"]}, "b": after}
        for row in run_graph(rows, nodes, model, option, "prompt.prefill={{ start }}").table.to_pylist():
            answer = row.get("a_choice") or row["a_generated_text"]
            assert f"{row['start']}{answer}{tokenizer.eos_token}" in tokenizer.decode(row["b_prompt_token_ids"])
    assert "no space between" not in caplog.text


def test_a_label_that_would_be_glued_to_its_prefill_gets_a_warning(run, caplog):
    run([{"text": "a"}], "dag=classify", "classify.choices=[yes,no]", "prompt.prefill=It is")
    assert "no space between" in caplog.text


def test_a_prefill_may_begin_the_json(run):
    schema = "sampling.json_schema=" + json.dumps(record(name=TEXT, ok=FLAG))
    rows = [{"text": "a", "start": start} for start in ('{"name": "Ann", "ok":', "Here: ", '{"nome"')]
    settings = schema, "sampling.max_tokens=40", "prompt.prefill={{ start }}", "prompt.template={{ text }}"
    begun, introduced, wrong = run(rows, *settings).table.to_pylist()
    assert begun["parsed"]["name"] == "Ann" and begun["generated_text"].strip()[0] in "tf"
    assert introduced["generated_text"].strip().startswith("{")
    assert "the prefill" in wrong["error"]


@pytest.mark.parametrize(
    ("constraint", "text"), [("sampling.regex=yes|no", "yes"), ('sampling.json_schema={"type": "boolean"}', "true")]
)
def test_a_constraint_allows_the_space_that_the_template_puts_before_an_answer(run, tmp_path, constraint, text):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    folder = save_with_template(tmp_path / "model", "mistral", tokenizer)
    (row,) = run([{"text": "a"}], f"model={folder}", constraint, saying(tokenizer, f" {text}")).table.to_pylist()
    assert (row["generated_tokens"][:-1], row["generated_text"]) == (tokenizer.encode(f" {text}"), text)
