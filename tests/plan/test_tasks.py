"""Several tasks in one DAG."""

import pytest
from transformers import AutoTokenizer

from pipeline.errors import BrokenRun, Refusal
from tests.support.checkpoints import IM_END, reference_logprobs, reference_model, save_tiny
from tests.support.graphs import ask, node
from tests.support.jobs import break_after, steady
from tests.support.media import picture

ROWS = [{"text": f"Row {index} says a few words.", "kind": "ab"[index % 2]} for index in range(12)]
SAMPLED = {"n": 2, "temperature": 1.0}
DRAFT = ask("{{ text }}", "load", tokens=9)


def column(result, name):
    return result.table[name].to_pylist()


def test_a_later_prompt_shows_an_earlier_answer_on_the_same_weights(run, run_graph, monkeypatch):
    loads = []
    monkeypatch.setattr("pipeline.models.decoder.Decoder.allocate_cache", counting(loads))
    result = run_graph(ROWS, {"draft": DRAFT, "judge": ask("{{ draft_generated_text }}? {{ kind }}", "draft")})
    assert len(loads) == 1
    prompts = [{"text": f"{row['draft_generated_text']}? {row['kind']}"} for row in result.table.to_pylist()]
    assert column(result, "draft_generated_tokens") == column(run(ROWS, "sampling.max_tokens=9"), "generated_tokens")
    assert column(result, "judge_generated_tokens") == column(run(prompts), "generated_tokens")
    generated = column(result, "draft_num_generated_tokens") + column(result, "judge_num_generated_tokens")
    assert result.metrics["generated_tokens"] == sum(generated)


def counting(calls):
    from pipeline.models.decoder import Decoder

    allocate = Decoder.allocate_cache
    return lambda *arguments: calls.append(allocate(*arguments))


def test_a_follow_up_turn_prefills_only_its_new_tokens(run_graph, tiny, hardware):
    rows = [{"text": f"{index} opens a row that is long enough to matter. " * 3} for index in range(24)]
    nodes = {"draft": DRAFT, "judge": ask("Sure?", "draft", follows="draft", sampling={"logprobs": 0})}
    # The pool holds a fifth of the rows, so a follow-up must come while its first turn is still there.
    small = "cache.device_size=1200KiB", "scheduler.max_running=2"
    result = run_graph(rows, nodes, *hardware.overrides(), *small)
    tokenizer, reference = AutoTokenizer.from_pretrained(tiny), reference_model(tiny)
    turn = tokenizer.encode("<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n")
    for row in result.table.to_pylist():
        assert row["judge_num_input_tokens"] - row["judge_num_cached_tokens"] <= len(turn) + 1
    row = result.table.to_pylist()[5]
    first = tokenizer.apply_chat_template([{"role": "user", "content": row["text"]}], add_generation_prompt=True)
    prompt = first["input_ids"] + [token for token in row["draft_generated_tokens"] if token != IM_END] + turn
    expected = reference_logprobs(reference, prompt, row["judge_generated_tokens"])
    assert row["judge_num_input_tokens"] == len(prompt)
    assert row["judge_logprobs"] == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
    assert 0 <= result.metrics["prefill_tokens"] - result.metrics["prefill_tokens_optimal"] <= len(rows)


def test_a_follow_up_keeps_the_picture_and_does_not_encode_it_again(run_graph, multimodal, tmp_path):
    rows = [{"text": "What?", "image": str(tmp_path / f"{seed}.png")} for seed in range(2)]
    for seed, row in enumerate(rows):
        picture(seed).save(row["image"])
    nodes = {"draft": DRAFT, "again": ask("Sure?", "draft", follows="draft", sampling={"logprobs": 0})}
    warm, cold = (
        run_graph(rows, nodes, f"model={multimodal('idefics3')}", f"cache.enabled={cache}")
        for cache in ("true", "false")
    )
    assert steady(warm.table) == steady(cold.table)
    assert column(warm, "again_logprobs")[0] != column(warm, "again_logprobs")[1]
    assert (warm.metrics["media_items"], warm.metrics["media_encoded"]) == (2, 2)


def test_a_condition_skips_a_step_and_its_follow_up(run_graph):
    nodes = {
        "draft": ask("{{ text }}", "load", when="kind == 'a'"),
        "again": ask("More", "draft", follows="draft"),
        "last": ask("{{ again_generated_text | default('nothing') }}", "again"),
    }
    result = run_graph(ROWS, nodes)
    assert result.metrics["rows_failed"] == 0
    for name in ("draft_generated_tokens", "draft_num_input_tokens", "again_generated_tokens", "again_finish_reason"):
        assert [each is None for each in column(result, name)] == [False, True] * 6
    assert None not in column(result, "last_generated_tokens")


def test_a_failure_names_its_step_and_keeps_earlier_answers(run_graph):
    result = run_graph(
        [{"text": "a", "note": None}, {"text": "b", "note": "x"}], {"draft": DRAFT, "judge": ask("{{ note }}", "draft")}
    )
    assert column(result, "error")[0].startswith("judge.tokenize: 'note' is null")
    assert (column(result, "judge_finish_reason")[0], column(result, "error")[1]) == ("error", None)
    assert None not in column(result, "draft_generated_text")


def test_steps_may_use_different_models(run, run_graph, tmp_path):
    other = save_tiny(tmp_path / "other", "qwen3")
    result = run_graph(
        ROWS, {"first": ask("{{ text }}", "load"), "second": ask("{{ text }}", "first", model=str(other))}
    )
    assert column(result, "first_generated_tokens") == column(run(ROWS), "generated_tokens")
    assert column(result, "second_generated_tokens") == column(run(ROWS, f"model={other}"), "generated_tokens")
    assert column(result, "first_generated_tokens") != column(result, "second_generated_tokens")


def test_samples_multiply_along_a_path_and_a_single_one_is_lent_across_a_join(run_graph):
    nodes = {
        "one": ask("{{ text }}", "load", sampling=SAMPLED),
        "two": ask("{{ text }}", "one", sampling={"n": 3, "temperature": 1.0}),
        "aside": ask("{{ kind }}", "load"),
        "both": ask("{{ aside_generated_text }}{{ two_generated_text }}", "two", "aside"),
    }
    result = run_graph(ROWS[:3], nodes)
    assert column(result, "sample_index") == list(range(6)) * 3
    first = result.table.slice(0, 6).to_pydict()
    distinct = [len(set(map(tuple, first[f"{name}_generated_tokens"]))) for name in ("aside", "one", "two")]
    assert distinct == [1, 2, 6]
    assert first["one_generated_tokens"][0] == first["one_generated_tokens"][2]
    assert (result.metrics["rows"], result.metrics["rows_failed"]) == (3, 0)


def test_a_graph_resumes_as_a_whole(run_graph, monkeypatch, tmp_path):
    nodes = {
        "left": ask("{{ text }}", "load", sampling=SAMPLED),
        "right": ask("{{ kind }}{{ text }}", "load", when="kind == 'a'"),
        "last": ask("{{ right_generated_text | default('') }}", "left", "right", follows="left"),
    }
    settings = "prefix_match.window_size=12KiB", "scheduler.max_running=2"
    unbroken, folder = run_graph(ROWS, nodes, *settings), f"output.path={tmp_path}/kept"
    break_after(monkeypatch, 7)
    with pytest.raises(BrokenRun):
        run_graph(ROWS, nodes, *settings, folder)
    with pytest.raises(Refusal, match=r"prompt\.template of last"):
        run_graph(ROWS, nodes, folder, "dag.last.prompt.template=Other")
    resumed = run_graph(ROWS, nodes, folder)
    assert 0 < resumed.metrics["rows_resumed"] < len(ROWS)
    assert steady(resumed.table) == steady(unbroken.table)


def test_a_second_chain_of_four_nodes_is_a_step_too(run, run_graph):
    chain = [
        "+dag.t={_target_:stages.tokenize.Tokenize,inputs:[decode],prefix:second_,sampling:{max_tokens:4}}",
        "dag.t.prompt.template=Again, {{ generated_text }}",
        "+dag.m={_target_:stages.prefix_match.PrefixMatch,inputs:[t]}",
        "+dag.p={_target_:stages.prefill.Prefill,inputs:[m]}",
        "+dag.d={_target_:stages.decode.Decode,inputs:[p]}",
        "dag.write.inputs=[d]",
    ]
    result = run(ROWS, *chain, "prefix_match.window_size=4KiB")
    prompts = [{"text": f"Again, {text}"} for text in column(result, "generated_text")]
    assert column(result, "second_generated_tokens") == column(run(prompts), "generated_tokens")


def test_without_decode_the_job_scores(run, tiny):
    dropped = run(ROWS, "~dag.decode", "dag.write.inputs=[prefill]", "sampling.max_tokens=256")
    assert steady(dropped.table) == steady(run(ROWS, "dag=score").table)


def test_a_dry_run_shows_the_first_step(run_graph, tmp_path):
    result = run_graph(ROWS, {"draft": DRAFT, "judge": ask("{{ draft_generated_text }}", "draft")}, "dry_run=true")
    assert (result.path, result.metrics["rows"]) == (None, len(ROWS))
    assert result.metrics["input_tokens"] > 20 * len(ROWS)


@pytest.mark.parametrize(
    ("nodes", "overrides", "message"),
    [
        ({"a": DRAFT}, ["sampling.temperature=1"], "sampling.temperature is set, and no step"),
        ({"a": DRAFT}, ["prompt.system=Hello"], "prompt.system is set, and no step"),
        ({"a": node("score", "load", sampling={"n": 2})}, [], r"dag\.a\.sampling\.n is set"),
        ({"a": DRAFT, "b": ask("{{ a_generated_txt }}", "a")}, [], "Did you mean 'a_generated_text'"),
        ({"a": DRAFT, "b": ask("x", "a", follows="load")}, [], "must name an earlier node that decodes.*: a"),
        ({"a": DRAFT, "b": ask("x", "a", follows="a", model="other")}, [], "keeps that model"),
        ({"a": DRAFT, "b": ask("x", "a", prefix="a_")}, [], "already there"),
        ({"a": DRAFT, "b": ask("x", "a", when="{{ kind }}")}, [], "without braces"),
        ({"a": DRAFT, "b": ask("x", "a", when="kinds == 1")}, [], "dag.b.when uses 'kinds'"),
        ({"a": DRAFT, "b": ask("x", "load", prefix="a_"), "c": ask("x", "a", "b")}, [], "both add the column"),
        (
            {
                "a": ask("x", "load", sampling=SAMPLED),
                "b": ask("x", "load", sampling={"n": 3}),
                "c": ask("x", "a", "b"),
            },
            [],
            "2 and 3 samples",
        ),
        ({"a": DRAFT, "b": ask("x", "a", follows=["a"])}, [], "must name an earlier node"),
        ({"a": node("classify", "load", classify={"choices": [True, False]})}, [], "put quotes round"),
        ({"a": DRAFT, "b": node("vote", "a")}, [], "needs several samples"),
    ],
)
def test_a_bad_step_is_refused(run_graph, tmp_path, nodes, overrides, message):
    with pytest.raises(Refusal, match=message):
        run_graph(ROWS, nodes, *overrides)
    assert not list(tmp_path.glob("result-*"))


def test_a_follow_up_sees_a_reply_without_its_stop(run_graph):
    whole = run_graph(ROWS[:1], {"draft": ask("{{ text }}", "load", tokens=30)}).table.to_pylist()[0]
    stop = next(each for each in whole["draft_generated_text"][2:] if each.isalnum() and each.isascii())
    nodes = {"draft": ask("{{ text }}", "load", tokens=30, sampling={"stop_column": "stop"})}
    (row,) = run_graph(
        [ROWS[0] | {"stop": stop}], nodes | {"next": ask("?", "draft", follows="draft")}
    ).table.to_pylist()
    turn = len(">\n>user\n?>\n>assistant\n")  # a control token is one
    assert row["draft_finish_reason"] == "stop"
    assert row["next_num_input_tokens"] == row["draft_num_input_tokens"] + row["draft_num_generated_tokens"] - 1 + turn


def test_what_no_step_would_see_is_refused(run_graph, tiny):
    with pytest.raises(Refusal, match="The column 'image' is image"):
        run_graph([{"text": "a", "image": "a.png"}], {"a": DRAFT})
    with pytest.raises(Refusal, match="every step of this DAG names its own"):
        run_graph(ROWS, {"a": DRAFT}, f"dag.a.model={tiny}", "model=/absent")


def test_one_folder_under_two_spellings_is_one_model(run_graph, tiny, monkeypatch):
    monkeypatch.setattr("pipeline.models.decoder.Decoder.allocate_cache", counting(loads := []))
    run_graph(ROWS, {"a": DRAFT, "b": ask("x", "a", model=f"{tiny}/")})
    assert len(loads) == 1


def test_a_retry_may_allow_a_step_more_tokens(run_graph, tmp_path):
    nodes, folder = {"a": ask("{{ text }}", "load", sampling={"regex": "a{6}"})}, f"output.path={tmp_path}/kept"
    assert run_graph(ROWS, nodes, folder).metrics["rows_failed"] == len(ROWS)
    retried = run_graph(ROWS, nodes, folder, "dag.a.sampling.max_tokens=9", "output.retry_failed=true")
    assert column(retried, "a_generated_text") == ["aaaaaa"] * len(ROWS)


def test_a_truncated_prompt_leaves_room_for_the_turns_that_follow(run):
    result = run([{"text": "a" * 2000}], "dag=draft_then_judge", "prompt.overflow=truncate", "dag.revise.when=true")
    assert (column(result, "prompt_truncated"), column(result, "error")) == ([True], [None])
