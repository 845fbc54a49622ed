"""Graphs that split a text: dag=map_reduce, dag=embed_chunks and the users' own."""

import json
import random
import re
from itertools import pairwise

import duckdb
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.errors import BrokenRun, Refusal
from pipeline.tasks.generate import Generate
from tests.support.checkpoints import save_tiny
from tests.support.jobs import break_after, steady
from tests.support.long_texts import texts
from tests.support.search_models import MAX_LENGTH, add_modules, pooling, save_model

CONTEXT = 160
FILLER = "Nothing happened on that day. "
ROWS = [{"id": at, "text": f"Text {at}. " + FILLER * (at * 3 % 11)} for at in range(8)]
ROWS[2]["text"], ROWS[5]["text"] = None, " \n"
MAP_REDUCE = "dag=map_reduce", "prompt.template=Codes? {{ text }}"
CHUNKS = "dag=embed_chunks", "prompt.chat=false", "split.tokens=40"
FLAG = '{"type": "object", "properties": {"flag": {"type": "boolean"}}, "required": ["flag"]}'
SPLIT = {"_target_": "stages.split.Split", "inputs": ["load"], "split": {"tokens": 40}}
LABEL = {"_target_": "stages.classify.Classify", "inputs": ["split"], "classify": {"choices": ["a", "b"]}}


def node(target, *inputs, **settings):
    path = f"{__name__}:{target.__name__}" if callable(target) else f"stages.{target.lower()}.{target}"
    return {"_target_": path, "inputs": list(inputs), **settings}


def letters(text) -> int:
    if "!" in text:
        raise ValueError("too loud")
    return len(text)


def total(pieces) -> int:
    return sum(piece["letters"] for piece in pieces)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """With a short context. A byte is a token."""
    return save_tiny(tmp_path_factory.mktemp("short"), max_position_embeddings=CONTEXT, num_hidden_layers=1)


@pytest.fixture
def prompts(monkeypatch):
    """The prompts of the job. In place of the model's noise, an answer lists the codes such as <7> in its prompt."""
    seen, read = [], Generate.read

    def copy_codes(task, output, state):
        seen.append(task.config.checkpoint.tokenizer.decode(list(output.samples[0].prompt.tokens)))
        codes = "".join(re.findall(r"<\d>", seen[-1])) or "no code is there"
        return [sample | {"generated_text": codes} for sample in read(task, output, state)]

    monkeypatch.setattr(Generate, "read", copy_codes)
    return seen


def test_a_fact_anywhere_in_a_text_of_ten_contexts_reaches_the_last_round(run, prompts):
    half = FILLER * (5 * CONTEXT // len(FILLER) + 1)
    rows = [f"<1>{half}{half}", f"{half}<2>{half}", f"{half}{half}<3>", f"<4>{half}<5>{half}<6>"]
    result = run([{"text": text} for text in rows], *MAP_REDUCE)
    table = result.table.to_pydict()
    assert table["generated_text"] == ["<1>", "<2>", "<3>", "<4><5><6>"] and table["text"] == rows
    assert min(table["num_rounds"]) > 1 and result.metrics["rows"] == 4
    for text, pieces in zip(rows, table["pieces"], strict=True):
        assert "".join(text[piece["piece_start"] : piece["piece_end"]] for piece in pieces) == text
    # The rows' pieces share the engine's steps: alone, each would need one for each token of its answer.
    assert result.metrics["steps"] < len(prompts)


def test_a_text_that_fits_costs_one_call_and_gets_the_plain_answer(run):
    room = CONTEXT - 4 - len("_user\nCodes? _\n_assistant\n")
    rows = [{"text": "Short."}, {"text": "x" * room}]
    plain, split = run(rows, *MAP_REDUCE[1:]), run(rows, *MAP_REDUCE)
    for name in ("generated_tokens", "generated_text", "finish_reason"):
        assert split.table[name] == plain.table[name]
    assert split.metrics["input_tokens"] == plain.metrics["input_tokens"]
    assert split.table["num_rounds"].to_pylist() == [0, 0]
    assert len(run([{"text": "x" * (room + 1)}], *MAP_REDUCE).table["pieces"][0]) == 2


def test_the_combining_step_takes_its_own_prompt_and_schema(run, prompts):
    own = "dag.combine.prompt.template={{ id }}: {{ piece_answers | join('|') }}"
    rows = [{"id": "A", "text": "<1>"}, {"id": "B", "text": f"<2>{FILLER * 5}<3>"}]
    table = run(
        rows, *MAP_REDUCE, own, f"dag.combine.sampling.json_schema={FLAG}", "dag.combine.sampling.max_tokens=40"
    )
    assert [set(parsed) for parsed in table.table["parsed"].to_pylist()] == [{"flag"}] * 2
    assert {"A: <1>", "B: <2>|<3>"} < {re.search("user\n(.*)<.im_end", prompt, re.DOTALL)[1] for prompt in prompts}


def test_the_schema_of_the_pieces_is_that_of_the_answer(run):
    rows = [{"text": "Short."}, {"text": FILLER * 4}]
    shape = f"sampling.json_schema={FLAG}", "sampling.max_tokens=20", "sampling.json_whitespace=compact"
    one, several = run(rows, *MAP_REDUCE, *shape, "split.tokens=70").table.to_pylist()
    assert one["parsed"] == one["pieces"][0]["map_parsed"] and (one["num_rounds"], several["num_rounds"]) == (0, 1)
    assert several["parsed"] == json.loads(several["generated_text"]) and several["error"] is None


def test_answers_that_cannot_be_paired_fail_their_row_alone(run, prompts):
    rows = [{"text": "<1>" * 200}, {"text": f"<1>{FILLER * 5}"}]
    endless, fine = run(rows, *MAP_REDUCE).table.to_pylist()
    assert "even two at a time" in endless["error"] and endless["generated_text"] is None
    assert (fine["error"], fine["generated_text"]) == (None, "<1>")


def test_a_template_that_lengthens_the_text_gets_shorter_pieces(run):
    table = run([{"text": '"\n' * 200}], "dag=map_reduce", "prompt.template={{ text | tojson }}{{ text }}").table
    assert table["error"].to_pylist() == [None]


def test_chunks_have_their_text_its_offsets_and_its_own_embedding(run):
    rows = [*ROWS, {"id": 8, "text": "漢字😀<|im_end|>" * 9}]
    result = run(rows, *CHUNKS)
    table = result.table.to_pylist()
    assert "text" not in result.table.column_names and (result.metrics["rows"], result.metrics["rows_failed"]) == (9, 2)
    assert [(row["id"], row["error"], row["piece_text"]) for row in table if row["error"]] == [
        (2, "split: 'text' is null", None),
        (5, "split: 'text' is empty", None),
    ]
    pieces = [row for row in table if not row["error"]]
    for at in {row["id"] for row in pieces}:
        own = [row for row in pieces if row["id"] == at]
        assert "".join(row["piece_text"] for row in own) == rows[at]["text"]
        assert [(row["piece_index"], row["num_pieces"]) for row in own] == [(n, len(own)) for n in range(len(own))]
    alone = run([{"text": row["piece_text"]} for row in pieces], "dag=embed", "prompt.chat=false").table
    assert [row["embedding"] for row in pieces] == alone["embedding"].to_pylist()

    kept = run(rows, *CHUNKS, "output.keep=[text]", "output.prefix=m_", "split.overlap=12")
    query = "select bool_and(text[m_piece_start + 1 : m_piece_end] = m_piece_text) from '{}/data.parquet'"
    assert duckdb.sql(query.format(kept.path)).fetchall() == [(True,)]
    spans = [row for row in kept.table.to_pylist() if row["m_row_index"] == 1]
    assert len(spans) > 1 and all(b["m_piece_start"] < a["m_piece_end"] for a, b in pairwise(spans))


@pytest.mark.slow
@pytest.mark.parametrize("job", [MAP_REDUCE, CHUNKS], ids=["map_reduce", "embed_chunks"])
def test_a_job_resumes_and_updates(run, job, monkeypatch, tmp_path):
    small, folder = ("prefix_match.window_size=6000", "scheduler.max_running=2"), f"output.path={tmp_path}/kept"
    whole = steady(run(ROWS, *job).table)
    break_after(monkeypatch, 6)
    with pytest.raises(BrokenRun, match="broken off"):
        run(ROWS, *job, *small, folder)
    so_far = steady(pipeline.read(tmp_path / "kept").table).to_pylist()
    done = {row["id"] for row in so_far}
    assert 0 < len(done) < len(ROWS) and so_far == [row for row in whole.to_pylist() if row["id"] in done]
    resumed = run(ROWS, *job, *small, folder)
    assert steady(resumed.table) == whole and resumed.metrics["rows_resumed"] == len(done)
    retried = run(ROWS, *job, folder, "output.retry_failed=true")
    assert steady(retried.table) == whole and retried.metrics["rows_resumed"] == 6

    changed = [{"id": 9, "text": FILLER * 6}, *ROWS[3:7], ROWS[1] | {"text": "Shorter."}]
    updated = run(changed, *job, folder, "output.update=true")
    assert steady(updated.table) == steady(run(changed, *job).table) and updated.metrics["rows_reused"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("job", [(*MAP_REDUCE, "split.tokens=60"), CHUNKS], ids=["map_reduce", "embed_chunks"])
def test_an_estimate_and_a_dry_run_count_the_pieces(run, job):
    draw = random.Random(0)
    rows = [{"text": " ".join(f"{draw.random():.9f}" for _ in range(draw.randint(10, 30)))} for _ in range(32)]
    real, estimate = run(rows, *job), run(rows, *job, "estimate=true").metrics["estimate"]
    assert estimate["rows_sampled"] == 8
    assert estimate["prefill_tokens"] == pytest.approx(real.metrics["prefill_tokens"], rel=0.1)
    pieces = len(real.table["pieces"].combine_chunks().flatten() if job != CHUNKS else real.table)
    assert run(rows, *job, "dry_run=true").metrics["rows"] == pieces


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("embedder"), "bert")
    return add_modules(folder, pooling("mean_tokens"), prompts={"passage": "passage: "})


@pytest.mark.slow
@settings(max_examples=3, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(st.lists(texts.filter(str.strip), min_size=12, max_size=12), st.sampled_from([0, 5]))
def test_an_embedding_model_truncates_no_piece(run, embedder, documents, overlap):
    options = "dag=embed_chunks", f"model={embedder}", f"split.overlap={overlap}"
    table = run([{"text": text} for text in [*documents, "a " * 99]], *options).table.to_pylist()
    assert {(row["error"], row["prompt_truncated"]) for row in table} == {(None, False)}
    assert max(row["num_input_tokens"] for row in table) == MAX_LENGTH
    for at, text in enumerate(documents):
        own = [row for row in table if row["row_index"] == at]
        ends = [0, *(row["piece_end"] for row in own)]
        new = (row["piece_text"][end - row["piece_start"] :] for row, end in zip(own, ends, strict=False))
        assert "".join(new) == text


@pytest.mark.slow
def test_pieces_pass_through_functions_joins_and_samples(run_graph):
    sampled = {"n": 3, "temperature": 1, "max_tokens": 2, "regex": "[ab]"}
    nodes = {
        "split": SPLIT,
        "label": LABEL,
        "letters": node(letters, "split"),
        "ask": node("Decode", "label", "letters", sampling=sampled, when="letters > 9"),
        "vote": node("Vote", "ask", column="ask_generated_text"),
    }
    table = run_graph([ROWS[1], ROWS[0]], nodes).table.to_pylist()
    count = table[0]["num_pieces"]
    assert [row["piece_index"] for row in table] == [*(at for at in range(count) for _ in range(3)), 0, 0, 0]
    assert all(row["letters"] == len(row["piece_text"]) and row["label_choice"] for row in table)
    assert [row["vote"] is None for row in table] == [False] * 3 * count + [True] * 3


def test_gathered_pieces_are_a_list_and_a_failed_one_fails_its_row(run_graph):
    nodes = {
        "split": SPLIT,
        "label": LABEL,
        "letters": node(letters, "label"),
        "pieces": node("Gather", "letters"),
        "size": node(letters, "load", when="id == 1"),
        "total": node(total, "pieces", "size"),
    }
    rows = [ROWS[1], {"id": 2, "text": FILLER * 2 + "Look out now! " + FILLER}, ROWS[2]]
    fine, loud, null = run_graph(rows, nodes).table.to_pylist()
    assert fine["total"] == fine["size"] == len(rows[0]["text"])
    assert set(fine["pieces"][0]) == {"piece_start", "piece_end", "label_choice", "letters"}
    assert loud["error"] == "letters: ValueError: too loud (in piece 2, characters 60 to 74)"
    assert null["pieces"] is None


@pytest.mark.slow
def test_an_earlier_answer_can_be_split(run_graph):
    long = {"max_tokens": 60, "regex": "[a-z ]{50}", "n": 2, "temperature": 1}
    nodes = {
        "write_up": node("Decode", "load", sampling=long),
        "split": node("Split", "write_up", split={"column": "write_up_generated_text", "tokens": 20}),
        "label": LABEL,
        "pieces": node("Gather", "label", columns=["piece_text"]),
    }
    table = run_graph(ROWS[:1], nodes).table.to_pylist()
    assert [row["sample_index"] for row in table] == [0, 1]
    for row in table:
        assert "".join(piece["piece_text"] for piece in row["pieces"]) == row["write_up_generated_text"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["split.tokens=20"], "split.tokens is set, and no step"),
        ([*MAP_REDUCE, "split.column=txet"], "no column 'txet' to split. Did you mean 'text'"),
        ([*MAP_REDUCE, "split.column=id"], "holds int64 and not text"),
        (["dag=map_reduce", "prompt.template={{ id }}"], "no prompt after it has the piece"),
        ([*MAP_REDUCE, "split.tokens=500"], "has room for 156 tokens"),
        ([*CHUNKS, "split.overlap=21"], "at most half"),
        ([*MAP_REDUCE, "dag.combine.prompt.template=Well?"], "does not have the answers"),
        ([*MAP_REDUCE, "sampling.n=2", "sampling.temperature=1"], "Leave sampling.n out"),
        ([*MAP_REDUCE, "dag.combine.inputs=[map]", "~dag.pieces"], "after a split node, a decode node and a gather"),
        ([*MAP_REDUCE, "dag.pieces.inputs=[map,load]"], "joins the pieces of 'split' with 'load'"),
        ([*MAP_REDUCE, "dag.combine.prefix=map_"], "the same `prefix`"),
        ([*CHUNKS, "evaluate.gold=id"], "one right answer for each row"),
        ([*CHUNKS, "output.format=openai"], "has no place"),
    ],
)
def test_refusals(run, options, message):
    with pytest.raises(Refusal, match=message):
        run(ROWS, *options)
