"""Tool calls in each family's own format: read when the model chooses one, and held to the schema when forced."""

import json

import jsonschema
import pytest
from transformers import AutoTokenizer

from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from tests.openai.batch import bodies_of
from tests.support.checkpoints import REAL_MODEL
from tests.support.templates import save_with_template, saying
from tests.tasks.support import Asking, Forbidden

FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder_v2", "nemotron_3_nano", "glm4moe", "glm4_7", "gemma4"),
    *("llama3_1", "mistral_medium_3_5", "lfm2_2_5", "olmo3_instruct_v2", "deepseekv4_1_flash", "gptoss"),
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "from": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
        "hot": {"type": "boolean"},
        "on": {"type": "string", "pattern": "^[a-c]{2}$"},
        "tags": {"type": "array", "items": {"enum": ["a, b)", 2]}, "maxItems": 2},
    },
    "required": ["days", "hot"],
    "$defs": {"Unit": {"type": "string", "enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get-weather", "description": "Look", "parameters": PARAMETERS}},
    {
        "type": "function",
        "function": {"name": "clock", "description": "Tell", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {"code": "007", "days": 3, "from": "C", "hot": True, "tags": ["a, b)", 2]}
QUESTION = [{"role": "user", "content": "Is it warm?"}]


def as_the_template_writes(tokenizer, *calls):
    """The prompt, and the reply that makes these calls."""
    listed = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    settings = {"tools": TOOLS, "tokenize": False, "enable_thinking": False}
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **settings)
    whole = tokenizer.apply_chat_template(
        [*QUESTION, {"role": "assistant", "content": "", "tool_calls": listed}], **settings
    )
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt)
    for end in (tokenizer.eos_token, "<|call|>", "<|tool_response>", "<\uff5cend"):
        reply = reply.partition(end)[0]
    return prompt, reply


def calls_of(values):
    assert values["error"] is None
    return [(call["name"], json.loads(call["arguments"])) for call in values["tool_calls"]]


def asking(checkpoint, choice="auto", **sampling):
    return Asking(
        checkpoint, prompt={"tools": TOOLS, "tool_choice": choice, "thinking": False}, **{"max_tokens": 600} | sampling
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_as_the_template_writes_it_is_read_back(templated, name):
    checkpoint, calls = templated(name), [("get-weather", ARGUMENTS), ("clock", {})]
    calls = calls[:1] if name in ("llama3_1", "gptoss") else calls  # their templates write only one
    prompt, reply = as_the_template_writes(checkpoint.tokenizer, *calls)
    values = asking(checkpoint).saying(reply, prompt)
    assert (calls_of(values), values["generated_text"]) == (calls, "")
    assert asking(checkpoint).saying("It is.", prompt)["tool_calls"] == []


@pytest.mark.parametrize("name", [*FAMILIES, "deepseekv3_v5", "smollm2"])
@pytest.mark.parametrize("choice", ["get-weather", "required"])
def test_a_forced_call_obeys_its_schema_whatever_the_model_wants(templated, name, choice):
    checkpoint = templated(name)
    forced, seen = asking(checkpoint, choice), set()
    prompt = forced.chat.prompt(QUESTION, forced.chat.defaults, lambda value: value)
    for seed in range(10):
        ((tool, arguments),) = calls_of(forced.at_random(seed, prompt))
        jsonschema.validate(arguments, PARAMETERS if tool == "get-weather" else {"maxProperties": 0})
        seen |= {tool, *arguments}
    assert seen > {"get-weather", "days", "hot"} and ("clock" in seen) == (choice == "required")


@pytest.fixture(scope="module")
def with_real_words(tmp_path_factory):
    def checkpoint(name):
        folder = save_with_template(tmp_path_factory.mktemp(name), name, AutoTokenizer.from_pretrained(REAL_MODEL))
        return Checkpoint(ModelOptions(str(folder)))

    return checkpoint


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7", "gemma4", "llama3_1", "mistral_medium_3_5"])
def test_a_forced_call_has_the_tokens_that_the_model_would_write(with_real_words, name):
    checkpoint, arguments = with_real_words(name), {"code": "New York", "days": 3, "from": "C", "hot": True}
    prompt, reply = as_the_template_writes(checkpoint.tokenizer, ("get-weather", arguments))
    forced = asking(checkpoint, "get-weather")
    assert calls_of(forced.saying(reply, prompt)) == [("get-weather", arguments)]
    with pytest.raises(Forbidden):
        forced.saying(reply.replace("3", "0"), prompt)


def test_gpt_oss_calls_in_the_commentary_channel_after_its_reasoning(templated):
    thought = "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"
    for choice in ("auto", "clock"):
        model = Asking(templated("gptoss"), prompt={"tools": TOOLS, "tool_choice": choice})
        values = model.saying(thought + call, "<|start|>assistant")
        assert (calls_of(values), values["reasoning"], values["generated_text"]) == ([("clock", {})], "Look.", "")


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ('{"name": "clok", "arguments": {}}', "not a tool. Did you mean 'clock'?"),
        ('{"name": "get-weather", "arguments": {"days": 30, "hot": true}}', "'maximum' at $.days"),
        ('{"name": "clock", "arguments": {', "a tool call cannot be read"),
        ('{"name": "clock", "arguments": {"a": "\\ud800"}}', "a tool call cannot be read"),
        ("[1]", "a tool call cannot be read"),
    ],
)
def test_a_bad_call_is_a_row_error_and_is_not_lost(templated, call, error):
    values = asking(templated("qwen2_5")).saying(f"<tool_call>\n{call}\n</tool_call>")
    assert error in values["error"]
    assert values["tool_calls"] or call in values["generated_text"]


@pytest.mark.parametrize(
    ("name", "reply", "error"),
    [
        ("gptoss", "<|channel|>analysis to=python code<|message|>{}", "'python', which is not a tool"),
        ("gptoss", "<|channel|>final<|message|>Send it to=functions.clock", None),
        ("llama3_1", '<|python_tag|>clock.call(at="noon")', "cannot be read"),
        ("llama3_1", '{"name": "clock", "parameters": {}} Then I will see.', "cannot be read"),
    ],
)
def test_what_is_a_call_and_what_is_an_answer(templated, name, reply, error):
    values = Asking(templated(name), prompt={"tools": TOOLS}).saying(reply, "assistant")
    assert error in values["error"] if error else (values["tool_calls"], values["error"]) == ([], None)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1", 1),
        ({"enum": ["1", "null", 2]}, "1", "1"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "dict"}, "{'a': True}", {"a": True}),  # no JSON schema, and so not checked
    ],
)
def test_bare_text_takes_the_type_that_its_schema_allows(templated, schema, text, value):
    model = Asking(
        templated("qwen3_coder"), prompt={"tools": [{"name": "f", "parameters": {"properties": {"a": schema}}}]}
    )
    values = model.saying(f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>")
    assert calls_of(values) == [("f", {"a": value})]


def test_a_call_cut_short_is_a_row_error(templated):
    values = asking(templated("qwen2_5"), max_tokens=9).saying('<tool_call>\n{"name": "clock"}')
    assert values["error"] == "decode: the tool call was cut short after 9 tokens: raise sampling.max_tokens"


def test_a_job_has_the_calls_in_a_column_and_in_its_response_lines(run, templated, caplog):
    checkpoint = templated("qwen3")
    text = '<think>\nHm\n</think>\n\nOne moment.\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    settings = f"model={checkpoint.name}", "sampling.max_tokens=99", saying(checkpoint.tokenizer, text)
    result = run([{"messages": QUESTION, "tools": TOOLS}, {"messages": QUESTION}], *settings, "output.format=openai")
    row, without_tools = result.table.to_pylist()
    assert (row["reasoning"], row["generated_text"]) == ("Hm", "One moment.")
    assert (row["tool_calls"], without_tools["tool_calls"]) == ([{"name": "clock", "arguments": "{}"}], None)
    (choice,) = bodies_of(result)["0"].choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "clock")

    (row,) = run([{"messages": QUESTION, "tools": TOOLS, "tool_calls": "gold"}], *settings).table.to_pylist()
    assert (row["tool_calls"], "<tool_call>" in row["generated_text"]) == ("gold", True)
    assert "The input has a column 'tool_calls'" in caplog.text
