"""Each row's own choices: reading their cells, scoring them as transformers does, and finding the right one."""

import csv
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pipeline.core.options import ModelOptions, PromptOptions
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.formatter import Chat
from pipeline.prompts.tokenizing.choice_encoder import ChoiceEncoder
from pipeline.tasks.right_choices import infer_reading, right_choice
from pipeline.tasks.row_choices import read_cell
from tests.support.checkpoints import REAL_MODEL, reference_logprobs, reference_model
from tests.support.jobs import steady

OPTIONS = [["Paris", "Rome", "São Paulo"], ["no", "no idea"], ["12", "7", "1.0", "1.00"], ["it's", "猫", "a, b"]]
ROWS = [{"q": f"Question {at}", "options": options, "label": at % 2} for at, options in enumerate(OPTIONS)]
OWN = "dag=classify", "classify.choices_column=options"
RAW = *OWN, "prompt.chat=false", "prompt.template={{ q }}: ", "classify.end_of_turn=false", "cache.dtype=float32"


@pytest.mark.parametrize("normalize", ["none", "tokens", "characters"])
def test_scores_and_accuracy_are_those_of_a_plain_reference(run, tiny, normalize):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny), reference_model(tiny)
    result, hits = run(ROWS, *RAW, f"classify.normalize={normalize}", "evaluate.gold=label"), 0
    for row in result.table.to_pylist():
        logprobs, scores = [], []
        for choice in row["options"]:
            tokens = tokenizer.encode(f" {choice}")
            each = reference_logprobs(model, tokenizer.encode(row["q"] + ":"), tokens)[range(len(tokens)), tokens]
            logprobs.append(each.sum().item())
            scores.append(logprobs[-1] / {"none": 1, "tokens": len(tokens), "characters": len(choice)}[normalize])
        picked = int(np.argmax(scores))
        hits += picked == row["label"]
        assert row["choice_logprobs"] == pytest.approx(logprobs, abs=1e-3)
        assert (row["choice_index"], row["choice"]) == (picked, row["options"][picked])
        assert row["choice_probability"] == pytest.approx(torch.tensor(scores).softmax(0).max().item(), abs=1e-3)
        assert (row["right_choice"], row["correct"]) == (row["options"][row["label"]], picked == row["label"])
    assert result.metrics["accuracy"] == hits / len(ROWS)
    best = run(ROWS, *RAW, f"classify.normalize={normalize}", "classify.method=best").table
    assert best["choice"] == result.table["choice"]
    assert "choice_probability" not in best.schema.names


def test_a_repeated_choice_has_the_share_of_both_its_places(run):
    table = run([{"q": "?", "options": ["a", "a"]}], *RAW).table
    assert table["choice_probability"].to_pylist() == [1]


@pytest.mark.parametrize("choices", [("Paris", "São Paulo"), ("12", "7"), ("12", "none")])
def test_the_prompts_last_space_is_scored_with_words_and_with_numbers(choices):
    checkpoint = Checkpoint(ModelOptions(REAL_MODEL))
    encode, encoder = (
        checkpoint.tokenizer.encode,
        ChoiceEncoder(checkpoint, Chat(PromptOptions(chat=False), checkpoint), False),
    )
    context = "What is asked here?\nAnswer:"
    replies = encoder.encode(encode(context + " "), choices)
    assert replies.dropped == 1
    assert replies.tokens == tuple(tuple(encode(f"{context} {choice}")[len(encode(context)) :]) for choice in choices)


def test_a_csv_gives_what_lists_do_and_a_bad_row_fails_alone(run, tmp_path):
    cells = [" | ".join(OPTIONS[0]), json.dumps(OPTIONS[1]), str(np.array(OPTIONS[2])), str(OPTIONS[3]), "", "['a'"]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("q", "Options", "label"), *((f"Question {at}", cell, at % 2) for at, cell in enumerate(cells))]
        )
    job = *OWN, "prompt.template={{ q }} {{ choices }}; {{ options[1] }}?", "evaluate.gold=label"
    saved, listed = run(tmp_path / "rows.csv", *job).table, run(ROWS, *job).table
    names = ["choice", "choice_logprobs", "right_choice", "correct", "error"]
    assert saved.select(names)[:4] == listed.select(names)
    assert "'Options' has no choices" in saved["error"][4].as_py()
    assert "cannot be read as a list" in saved["error"][5].as_py()
    typed = run(ROWS[:1], *OWN, "prompt.template=Question 0 Paris, Rome, São Paulo; Rome?").table
    assert typed["choice_logprobs"] == listed["choice_logprobs"][:1]


def test_an_update_answers_again_the_row_whose_choices_changed(run, tmp_path):
    job = *OWN, "prompt.template={{ q }}", "evaluate.gold=label"
    run(ROWS, *job, f"output.path={tmp_path}/kept")
    edited = [ROWS[0] | {"options": ["Bern", "Oslo"]}, ROWS[1] | {"label": 0}, *ROWS[2:]]
    updated = run(edited, *job, f"output.path={tmp_path}/kept", "output.update=true")
    assert updated.metrics["rows_reused"] == 3
    assert steady(updated.table) == steady(run(edited, *job).table)


def test_a_truncated_prompt_keeps_its_choices_and_leaves_room_for_them(run):
    rows = [{"q": "a" * 2000, "choices": json.dumps(["b" * 40, "c"])}]
    job = "classify.choices_column=choices", "prompt.template={{ q }} {{ choices }}", "prompt.overflow=truncate"
    (row,) = run(rows, "dag=classify", *job).table.to_pylist()
    assert (row["error"], row["prompt_truncated"], len(row["choice_logprobs"])) == (None, True, 2)


@settings(max_examples=50)
@given(st.lists(st.text("a1 ,|'\"\\[]\n\xa0é猫", min_size=1).filter(str.strip), min_size=2, max_size=30))
def test_lists_come_back_from_json_python_and_numpy(choices):
    for cell in (choices, json.dumps(choices), str(choices), str(tuple(choices)), str(np.array(choices))):
        assert read_cell(cell, "options") == tuple(choices)


@pytest.mark.parametrize(
    ("cell", "choices"),
    [
        ("a;b ; c", ("a", "b", "c")),
        ("a, b\r\nc; d\r\n", ("a, b", "c; d")),
        ("[New York, Rome]", ("New York", "Rome")),
        ("(a) one|(b) two", ("(a) one", "(b) two")),
        ("[ 1 20  3]", ("1", "20", "3")),
        ("[1.10, 2]", ("1.10", "2")),
        ([1, 2], ("1", "2")),
        ({"text": ["x", "y"], "label": ["A", "B"]}, ("x", "y")),
        ({"A": "x", "B": "y", "C": None}, ("x", "y")),
    ],
)
def test_other_forms_of_a_cell(cell, choices):
    assert read_cell(cell, "options") == choices


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (None, "no choices"),
        (3, "not a list"),
        ("alone", "and has 1"),
        (["a", None], "blank"),
        ("a||b", "blank"),
        ([["a"], ["b"]], "neither text"),
        ("a, b; c, d", "at ';' or at ','"),
        ("1,000,2,000", "commas that may be"),
        ("['a' 'b' ... 'z']", "cannot be read"),
        ("[" * 100_000, "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_cells(cell, message):
    with pytest.raises(RowError, match=message):
        read_cell(cell, "options")


@pytest.mark.parametrize(
    ("golds", "cell", "reading", "meant"),
    [
        (["rome", "Oslo"], "Oslo|Rome|Bern", "text", ["Rome", "Oslo"]),
        (["polish", "Polish"], "Polish|polish", "text", ["polish", "Polish"]),
        (["2", 0.0, 7], "Oslo|Rome|Bern", "index", ["Bern", "Oslo", None]),
        ([1, 3], "Oslo|Rome|Bern", "number", ["Oslo", "Bern"]),
        ([0, 2], "5|2|9", "index", ["5", "9"]),
        ([5, 2], "5|2|9", "text", ["5", "2"]),
        ([0, 1], "0|1", "text", ["0", "1"]),
        (["c", "A"], "Oslo|Rome|Bern", "letter", ["Bern", "Oslo"]),
        (["1", "2"], {"text": ["Oslo", "Rome", "Bern"], "label": ["1", "2", "3"]}, "letter", ["Oslo", "Rome"]),
    ],
)
def test_right_answers_are_read_in_the_way_that_fits_the_column(golds, cell, reading, meant):
    choices = read_cell(cell, "options")
    assert infer_reading([(gold, choices) for gold in golds], "label")[0] == reading
    assert [right_choice(gold, choices, reading) for gold in golds] == meant


def test_right_answers_that_could_be_text_or_positions_need_the_option(run):
    rows = [{"text": "a", "options": ["1", "0"], "label": 0}]
    with pytest.raises(Refusal, match=r"evaluate\.gold_as=text or evaluate\.gold_as=index"):
        run(rows, *OWN, "evaluate.gold=label")
    for choices in (OWN[1], "classify.choices=[1,0]"):
        table = run(rows, "dag=classify", choices, "evaluate.gold=label", "evaluate.gold_as=index").table
        assert table["right_choice"].to_pylist() == ["1"]
    assert "evaluate.gold_as=number" in infer_reading([(1, read_cell("a|b", "options"))], "label")[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*OWN, "classify.choices=[a,b]"], "not both"),
        (["dag=classify", "classify.choices=options"], r"is a column.*classify\.choices_column=options"),
        (["dag=classify", "classify.choices_column=option"], "Did you mean 'options'"),
        ([*OWN, "classify.method=greedy", "classify.normalize=tokens"], "Use classify.method=best"),
        ([OWN[1]], "classify.choices_column is set, and no step"),
        (["evaluate.gold=label", "evaluate.gold_as=index"], "needs an answer that is one of the choices"),
    ],
)
def test_refusals(run, overrides, message):
    with pytest.raises(Refusal, match=message):
        run(ROWS, "prompt.template={{ q }}", *overrides)
