"""The chat settings, on real templates."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.app.runner import run_job
from pipeline.config.compose import load_options
from pipeline.core.options import PromptOptions
from pipeline.errors import Refusal, RowError
from pipeline.prompts.builder import PromptBuilder
from pipeline.report.terminal import plain_console

QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it warm in Oslo?"}]
CITY = {"type": "string", "description": "Where"}
DAYS = {"type": "integer", "description": "How long", "default": None}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The forecast",
            "parameters": {"type": "object", "properties": {"city": CITY, "days": DAYS}, "required": ["city"]},
        },
    }
]
SWITCHED = [
    *("qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8", "gemma4", "gemma4_v10", "glm4moe", "glm4_7"),
    *("nemotron_3_nano", "deepseekv4_1_flash", "laguna"),
]
UNSWITCHED = ["qwen2_5", "qwen3_coder", "qwen3_instruct_2507", "llama3_1", "llama3_2", "lfm2_2_5", "olmo3_instruct_v2"]
WITHOUT_TOOLS = ["gemma3", "phi4", "smollm2", "mistral", "cohere2"]
ALWAYS_THINKING = {
    "deepseek_r1_distill": "<think>\n\n</think>\n\n",
    "qwen3_thinking_2507": "assistant\n<think>\n\n</think>\n\n",
    "olmo3_think": "assistant\n<think>\n\n</think>\n\n",
    "glm5_3": "<think></think>",
    "gptoss": "<|start|>assistant<|channel|>final<|message|>",
}


def build(checkpoint, messages=QUESTION, **options):
    row = {"messages": messages, "name": "Oslo"}
    return PromptBuilder(PromptOptions(**options), checkpoint, list(row)).build(row).ids


def reference(checkpoint, messages=QUESTION, **given):
    given = {"add_generation_prompt": "continue_final_message" not in given} | given
    return checkpoint.tokenizer.apply_chat_template(messages, **given)["input_ids"]


def prompts(run, checkpoint, rows, *overrides):
    table = run(rows, f"model={checkpoint.name}", "dag=score", *overrides).table
    assert table["error"].null_count == len(table), table["error"]
    return table["prompt_token_ids"].to_pylist()


def calling(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "3 degrees"}
    return [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, answer]


@pytest.mark.parametrize("name", [*SWITCHED, *UNSWITCHED, *WITHOUT_TOOLS, *ALWAYS_THINKING])
def test_prompt_ids_equal_transformers(templated, name):
    checkpoint = templated(name)
    assert build(checkpoint) == reference(checkpoint)
    begun = [*QUESTION, {"role": "assistant", "content": "In Oslo it is"}]
    for thinking in (True, False):
        switch, options = {"enable_thinking": thinking}, {"thinking": thinking}
        prefilled = build(checkpoint, prefill="In {{ name }} it is", **options)
        assert prefilled == reference(checkpoint, begun, continue_final_message=True, **switch)
        if name in ALWAYS_THINKING and not thinking:
            continue
        assert build(checkpoint, **options) == reference(checkpoint, **switch)
        if name not in (*WITHOUT_TOOLS, "deepseek_r1_distill", "olmo3_think"):
            for messages in (QUESTION, calling({"city": "Oslo"})):
                ours = build(checkpoint, messages, tools=TOOLS, **options)
                assert ours == reference(checkpoint, messages, tools=TOOLS, **switch) != reference(checkpoint, messages)
    if name in SWITCHED:
        assert build(checkpoint, thinking=True) != build(checkpoint, thinking=False)


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("deepseekv3_v5", {"thinking": True}, {"thinking": False}),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    ],
)
def test_a_switch_of_another_name(templated, name, on, off):
    checkpoint = templated(name)
    assert build(checkpoint, thinking=True) == reference(checkpoint, **on)
    assert build(checkpoint, thinking=False) == reference(checkpoint, **off) != reference(checkpoint, **on)


@pytest.mark.parametrize(("name", "ending"), ALWAYS_THINKING.items())
def test_with_no_switch_thinking_off_ends_the_prompt_at_the_answer(templated, name, ending):
    checkpoint = templated(name)
    text = checkpoint.tokenizer.decode(ids := build(checkpoint, thinking=False))
    assert text.endswith(ending) and text.startswith(checkpoint.tokenizer.decode(reference(checkpoint)))
    assert ids == checkpoint.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "gemma4", "gptoss"])
def test_past_arguments_as_json_text_are_shown_as_the_mapping_would_be(templated, name):
    checkpoint = templated(name)
    expected = reference(checkpoint, calling({"city": "Oslo"}), tools=TOOLS)
    assert build(checkpoint, calling('{"city": "Oslo"}'), tools=TOOLS) == expected


def test_variables_come_from_the_option_and_from_a_column(run, templated, caplog):
    checkpoint = templated("gptoss")
    cells = [None, {"reasoning_effort": "high"}, '{"model_identity": "<|end|>"}', {"efort": 1}]
    rows = [{"messages": QUESTION, "chat_template_kwargs": cell} for cell in cells]
    low, high, spelled, mistyped = prompts(run, checkpoint, rows, "prompt.chat_template_kwargs={reasoning_effort:low}")
    assert low == mistyped == reference(checkpoint, reasoning_effort="low")
    assert high == reference(checkpoint, reasoning_effort="high")
    end = checkpoint.tokenizer.convert_tokens_to_ids("<|end|>")
    assert spelled.count(end) == low.count(end) and "<|message|><|end|>" in checkpoint.tokenizer.decode(spelled)
    assert caplog.text.count("'efort', which the model's chat template never reads") == 1


def test_a_cell_cannot_bring_a_template_of_its_own(run, templated):
    rows = [{"text": "a", "chat_template_kwargs": cell} for cell in ({"chat_template": "{{ 7 * 7 }}"}, [1], {})]
    errors = run(rows, f"model={templated('qwen3').name}", "dag=score").table["error"].to_pylist()
    assert "may not set 'chat_template'" in errors[0] and "not a mapping" in errors[1] and errors[2] is None


def test_a_template_file_replaces_the_checkpoints_and_belongs_to_the_job(run, checkpoint, tmp_path):
    file, rows = tmp_path / "mine.jinja", [{"messages": QUESTION}]
    file.write_text("{% for message in messages %}<s>{{ message.content }}{% endfor %}A:")
    given = f"prompt.chat_template={file}", f"output.path={tmp_path}/kept"
    assert prompts(run, checkpoint, rows, *given) == [reference(checkpoint, chat_template=file.read_text())]
    file.write_text("{{ messages[0].content }}")
    with pytest.raises(Refusal, match=r"differs in: prompt\.chat_template\."):
        prompts(run, checkpoint, rows, *given)


def test_tools_come_from_a_file_or_from_a_column(run, templated, tmp_path):
    checkpoint, other = templated("qwen3"), [{"name": "clock"}]
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    rows = [{"messages": QUESTION, "tools": cell} for cell in (None, json.dumps(other), "[]")]
    wrapped = [{"type": "function", "function": other[0]}]
    expected = [reference(checkpoint, tools=tools) for tools in (TOOLS, wrapped, None)]
    assert prompts(run, checkpoint, rows, f"prompt.tools={tmp_path}/tools.json") == expected
    kept = f"output.path={tmp_path}/kept"
    assert prompts(run, checkpoint, rows, "prompt.tools=false", kept) == [reference(checkpoint)] * 3
    with pytest.raises(Refusal, match=r"differs in: prompt\.tools\."):
        prompts(run, checkpoint, rows, kept)


def test_a_tools_column_of_something_else_gets_a_warning(run, templated, caplog):
    checkpoint = templated("qwen3")
    assert prompts(run, checkpoint, [{"messages": QUESTION, "tools": ["hammer", "saw"]}]) == [reference(checkpoint)]
    assert "not lists of functions" in caplog.text


def test_a_required_call_needs_the_rows_tools_under_any_name_for_their_schema(run, templated):
    tools = [{"name": "weather", "input_schema": {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}}]
    rows = [{"messages": QUESTION, "tools": cell} for cell in (tools, None)]
    settings = f"model={templated('qwen2_5').name}", "prompt.tool_choice=required", "sampling.max_tokens=150"
    called, without = run(rows, *settings).table.to_pylist()
    assert called["tool_calls"] == [{"name": "weather", "arguments": '{"city": "Oslo"}'}]
    assert "the row has no tools" in without["error"]


def test_only_a_task_that_generates_can_be_made_to_call(run, templated):
    with pytest.raises(Refusal, match=r"prompt\.tool_choice is set, and no step"):
        prompts(run, templated("qwen3"), [{"messages": QUESTION, "tools": TOOLS}], "prompt.tool_choice=required")


def test_a_template_without_tools_is_not_passed_over_in_silence(run, checkpoint, caplog):
    with pytest.raises(Refusal, match="no place for tools"):
        build(checkpoint, tools=TOOLS)
    assert run([{"messages": QUESTION, "tools": TOOLS}] * 2, "sampling.regex=a").metrics["rows_failed"] == 0
    assert caplog.text.count("does not see the column 'tools'") == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4"])
def test_rows_of_a_parquet_file_gain_no_keys_from_each_other(run, templated, tmp_path, name):
    checkpoint = templated(name)
    chats = [calling({"city": "Oslo"}), calling({"days": 2, "where": [{"a": 1}, {"b": 2}]})]
    schemas = [{"type": "object", "properties": {key: CITY}} for key in ("city", "days")]
    tools = [[{"type": "function", "function": TOOLS[0]["function"] | {"parameters": schema}}] for schema in schemas]
    pq.write_table(pa.table({"messages": chats, "tools": tools}), tmp_path / "chats.parquet")
    expected = [reference(checkpoint, chat, tools=listed) for chat, listed in zip(chats, tools, strict=True)]
    assert prompts(run, checkpoint, tmp_path / "chats.parquet") == expected


def test_a_null_that_json_spells_is_kept(run, templated):
    checkpoint, chat = templated("qwen3"), calling({"city": None})
    assert prompts(run, checkpoint, [{"messages": chat, "tools": TOOLS}]) == [reference(checkpoint, chat, tools=TOOLS)]


def test_a_prefill_may_type_a_control_token_and_its_cells_may_not(checkpoint):
    builder = PromptBuilder(PromptOptions(template="Hi", prefill="<image>{{ a }}"), checkpoint, ["a"])
    assert builder.build({"a": "<image>"}).ids.count(checkpoint.tokenizer.convert_tokens_to_ids("<image>")) == 1
    with pytest.raises(RowError, match="'a' is null"):
        builder.build({"a": None})


@pytest.mark.parametrize(
    ("name", "overrides", "sentence"),
    [
        ("qwen3", [], "will think"),
        ("qwen3", ["prompt.thinking=false"], "will not think"),
        ("qwen3", ['prompt.chat_template_kwargs={"enable_thinking": false}'], "will not think"),
        ("qwen3", ["dag=classify", "classify.choices=[a,b]"], "will not think"),
        ("qwen3_5_nothink", [], "will not think"),
        ("gemma4", [], "will not think"),
        ("gemma4", ["prompt.thinking=true"], "will think"),
        ("gptoss", [], "will think"),
        ("deepseek_r1_distill", [], "will think"),
        ("deepseek_r1_distill_v2", [], "may think"),
        ("llama3_2", [], "will not think"),
    ],
)
def test_a_dry_run_says_whether_the_model_will_think(templated, write_rows, capsys, name, overrides, sentence):
    arguments = [f"model={templated(name).name}", f"dataset={write_rows([{'text': 'Hi'}])}", "dry_run=true"]
    run_job(load_options([*arguments, "hardware=cpu", *overrides]), plain_console(), 0)
    assert f"The model {sentence}" in capsys.readouterr().out


def test_thinking_that_cannot_happen_gets_a_note(run, templated, caplog):
    result = run([{"text": "a"}], "prompt.thinking=true")
    assert "no thinking mode" in caplog.text and "no thinking mode" in Path(result.path, "prefold.log").read_text()
    run([{"text": "a"}], f"model={templated('qwen3').name}", "prompt.thinking=true", "prompt.prefill=So")
    assert "cannot reason before a label" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["prompt.thinking=off"], "should be auto, true or false"),
        (["prompt.chat=false", "prompt.thinking=false"], "prompt.thinking needs prompt.chat=true"),
        (["prompt.chat=false", "prompt.prefill=a"], "prompt.prefill needs prompt.chat=true"),
        (["prompt.thinking=false", "prompt.chat_template_kwargs={enable_thinking:true}"], "disagree"),
        (["prompt.chat_template_kwargs=low"], "should map names to JSON values"),
        (["prompt.chat_template=absent.jinja"], "Cannot read prompt.chat_template"),
        (["prompt.tools=absent.json"], "Cannot read prompt.tools"),
        (['prompt.tools=[{"type": "web_search"}]'], "item 0 is not a function"),
        (["prompt.tool_choice=required"], "needs prompt.tools"),
        (['prompt.tools=[{"name": "clock"}]', "prompt.tool_choice=clok"], "Did you mean 'clock'"),
        (['prompt.tools=[{"name": "clock"}]', "sampling.regex=a"], "cannot be combined with tools"),
        (["sampling.max_reasoning_tokens=4"], "leaves no room for an answer"),
        (["sampling.max_reasoning_tokens=1", "sampling.reasoning=false"], "does not look for reasoning"),
        (["sampling.json_whitespace=compact"], "needs sampling.json_schema"),
    ],
)
def test_refusals(run, templated, overrides, message):
    with pytest.raises(Refusal, match=message):
        run([{"text": "a"}], f"model={templated('qwen3').name}", *overrides)


def test_variables_that_the_template_refuses_stop_a_classify_job_with_its_reason(run, templated):
    settings = f"model={templated('mistral_large_4').name}", "prompt.chat_template_kwargs={reasoning_effort:most}"
    with pytest.raises(Refusal, match="reasoning_effort must be one of"):
        run([{"text": "a"}], *settings, "dag=classify", "classify.choices=[a,b]")
