"""A user's function as a stage."""

from typing import TypedDict

import pyarrow as pa
import pytest

from pipeline.errors import Refusal
from tests.support.graphs import ask, node

ROWS = [{"Text": "one two"}, {"Text": "three"}, {"Text": "four five six"}]
DRAFT = ask("{{ text }}", "load")


class Counts(TypedDict):
    words: list[str]
    tokens: int | None


def counts(text, a_generated_tokens, times=1) -> Counts:
    return {"words": text.split(), "tokens": len(a_generated_tokens) * times}


def shout(row) -> str:
    return row["Text"].upper()


def second_word(text) -> str:
    return text.split()[1]


def half(text) -> int:
    return len(text.split()) / 2


def unannotated(text):
    return text


def test_its_parameters_are_columns_or_settings(run_graph):
    table = run_graph(ROWS, {"a": DRAFT, "mine": node(counts, "a", times=10)}).table
    assert table.schema.field("mine").type == pa.struct({"words": pa.list_(pa.string()), "tokens": pa.int64()})
    assert table["mine"][0].as_py() == {
        "words": ["one", "two"],
        "tokens": 10 * table["a_num_generated_tokens"][0].as_py(),
    }


def test_it_may_feed_a_prompt_and_be_skipped(run, run_graph):
    nodes = {"loud": node(shout, "load", when="text != 'three'"), "a": ask("{{ loud | default(text) }}", "loud")}
    expected = run([{"text": text} for text in ("ONE TWO", "three", "FOUR FIVE SIX")]).table["generated_tokens"]
    assert run_graph(ROWS, nodes).table["a_generated_tokens"].to_pylist() == expected.to_pylist()


@pytest.mark.parametrize(
    ("function", "values", "error"),
    [(second_word, ["two", None, "five"], "mine: IndexError"), (half, [1, None, None], "mine: it returned 0.5, which")],
)
def test_a_fault_fails_only_its_row(run_graph, function, values, error):
    table = run_graph(ROWS, {"a": DRAFT, "mine": node(function, "a")}).table
    assert table["mine"].to_pylist() == values
    assert table["error"][1].as_py().startswith(error)


def test_other_code_is_another_job(run_graph, monkeypatch, tmp_path):
    nodes, folder = {"a": DRAFT, "mine": node(shout, "a")}, f"output.path={tmp_path}/kept"
    run_graph(ROWS, nodes, folder)
    monkeypatch.setitem(globals(), "shout", second_word)
    with pytest.raises(Refusal, match=r"the code of dag\.mine"):
        run_graph(ROWS, nodes, folder)


@pytest.mark.parametrize(
    ("mine", "message"),
    [
        (node(unannotated, "a"), "must be annotated"),
        (node(counts, "load"), "takes 'a_generated_tokens', which is neither"),
        (node(shout, "a", volume=11), "unexpected keyword argument 'volume'"),
    ],
)
def test_a_bad_function_is_refused(run_graph, mine, message):
    with pytest.raises(Refusal, match=message):
        run_graph(ROWS, {"a": DRAFT, "mine": mine, "b": ask("x", "a", "mine")})
