"""Azure's lines, /v1/responses, tools and the chat controls."""

import json

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline.errors import Refusal
from tests.openai.batch import HELLO, bodies_of, chat, completion, embedding, named, response, run_lines, texts
from tests.support.templates import saying

PARAMETERS = {
    "type": "object",
    "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 2, "default": None}},
    "required": ["days"],
}
FUNCTION = {"name": "weather", "description": "Look", "parameters": PARAMETERS}
TOOLS, FLAT_TOOLS = [{"type": "function", "function": FUNCTION}], [{"type": "function", **FUNCTION}]
FORCED = {"type": "function", "function": {"name": "weather"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 1}'}}
HISTORY = [*HELLO, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c1", "content": "3"}]
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
    {"type": "function_call", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "3"},
]


def test_azures_urls(tiny, tmp_path):
    lines = {"chat": chat(), "text": completion(), "vector": embedding(), "response": response()}
    azure = {f"azure {name}": line | {"url": line["url"].removeprefix("/v1")} for name, line in lines.items()}
    azure["deployed"] = chat() | {"url": "/openai/deployments/mine/chat/completions?api-version=2024-10-21"}
    bodies = bodies_of(run_lines(tiny, tmp_path, lines | azure))
    assert all(bodies[name].object == bodies[f"azure {name}"].object for name in lines)
    assert texts(bodies["chat"]) == texts(bodies["azure chat"]) == texts(bodies["deployed"])
    assert [bodies["response"].output_text] == texts(bodies["chat"])


def test_the_prompts_are_those_of_transformers(templated, tmp_path):
    checkpoint, begun = templated("gptoss"), [*HELLO, {"role": "assistant", "content": "Well,"}]
    briefed, called = [{"role": "system", "content": "Be brief."}, *HELLO], json.loads(json.dumps(HISTORY))
    called[1] |= {"tool_calls": [CALL | {"function": {"name": "weather", "arguments": {"days": 1}}}]}
    cases = {
        "effort": (chat(reasoning_effort="low"), HELLO, {"reasoning_effort": "low"}),
        "variables": (chat(chat_template_kwargs={"model_identity": "Me"}), HELLO, {"model_identity": "Me"}),
        "begun": (chat(messages=begun, continue_final_message=True), begun, {"continue_final_message": True}),
        "history": (chat(messages=HISTORY, tools=TOOLS), called, {"tools": TOOLS}),
        "unwanted": (chat(tools=TOOLS, tool_choice="none"), HELLO, {}),
        "items": (response(ITEMS, tools=FLAT_TOOLS), called, {"tools": TOOLS}),
        "briefed": (
            response(instructions="Be brief.", reasoning={"effort": "high"}),
            briefed,
            {"reasoning_effort": "high"},
        ),
    }
    table = run_lines(checkpoint.name, tmp_path, {name: case[0] for name, case in cases.items()}).table
    for count, (_, messages, given) in zip(table["num_input_tokens"].to_pylist(), cases.values(), strict=True):
        opens = "continue_final_message" not in given
        assert count == len(
            checkpoint.tokenizer.apply_chat_template(messages, add_generation_prompt=opens, **given)["input_ids"]
        )


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "smollm2"])
@pytest.mark.parametrize("as_parquet", [False, True])
def test_a_forced_tool_is_called(run, templated, tmp_path, name, as_parquet):
    other = [
        {
            "type": "function",
            "function": {"name": "clock", "description": "Tell", "parameters": {"properties": {"at": {"const": 1}}}},
        }
    ]
    lines = [
        chat(tools=TOOLS, tool_choice=FORCED, reasoning_effort="none", n=2, temperature=1),
        chat(tools=other, tool_choice={"type": "function", "function": {"name": "clock"}}, reasoning_effort="none"),
        response(tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "weather"}, reasoning={"effort": "none"}),
    ]
    dataset = named(dict(zip(("chat", "other", "response"), lines, strict=True)))
    if as_parquet:
        pq.write_table(pa.Table.from_pylist(dataset), dataset := tmp_path / "lines.parquet")
    result = run(dataset, f"model={templated(name).name}", "sampling.max_tokens=200", "output.format=openai")
    bodies = bodies_of(result)
    calls = [choice.message.tool_calls[0] for choice in bodies["chat"].choices]
    assert {(choice.finish_reason, choice.message.content) for choice in bodies["chat"].choices} == {
        ("tool_calls", None)
    }
    for call in (*(call.function for call in calls), *bodies["response"].output):
        assert call.name == "weather"
        jsonschema.validate(json.loads(call.arguments), PARAMETERS)
    assert [calls[0]["name"] for calls in result.table["tool_calls"].to_pylist()] == ["weather", "clock", "weather"]


def test_a_response_has_the_thought_the_text_and_the_calls(templated, tmp_path):
    checkpoint, call = templated("qwen3"), '<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call>'
    script = saying(checkpoint.tokenizer, f"<think>\nHm\n</think>\n\nWait.\n{call}\n{call}")
    lines = {
        "whole": response(tools=FLAT_TOOLS, include=["message.output_text.logprobs"]),
        "one": response(tools=FLAT_TOOLS, parallel_tool_calls=False),
        "cut": response(max_output_tokens=3),
    }
    result = run_lines(checkpoint.name, tmp_path, lines, script, "sampling.max_tokens=200")
    whole, one, cut = bodies_of(result).values()
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.output[0].content[0].text, whole.output_text, whole.status) == ("Hm", "Wait.", "completed")
    assert whole.output[2].call_id != whole.output[3].call_id and whole.output[1].content[0].logprobs
    assert (whole.usage.output_tokens_details.reasoning_tokens, len(one.output)) == (8, 3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "raise body.max_output_tokens" in result.table["error"][2].as_py()


def test_a_response_follows_its_schema(tiny, tmp_path):
    line = response(text={"format": {"type": "json_schema", "name": "x", "schema": PARAMETERS}}, max_output_tokens=60)
    (body,) = bodies_of(run_lines(tiny, tmp_path, {"typed": line})).values()
    jsonschema.validate(json.loads(body.output_text), PARAMETERS)


def test_a_picture_in_a_response_is_seen_and_belongs_to_the_job(multimodal, tmp_path):
    parts = [{"type": "input_image", "image_url": "a.png"}, {"type": "input_text", "text": "What?"}]
    lines = {"seen": response([{"role": "user", "content": parts}])}
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    assert run_lines(multimodal("idefics3"), tmp_path, lines).metrics["media_encoded"] == 1
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "a.png")
    with pytest.raises(Refusal, match="the media of row 0"):
        run_lines(multimodal("idefics3"), tmp_path, lines)


def test_a_completion_still_has_its_thought_apart(templated, tmp_path):
    checkpoint = templated("qwen3")
    script = saying(checkpoint.tokenizer, "<think>Hm</think>\n\nHi"), "sampling.max_tokens=20"
    (row,) = run_lines(checkpoint.name, tmp_path, {"raw": completion()}, *script).table.to_pylist()
    assert (row["reasoning"], row["generated_text"]) == ("Hm", "Hi")


def test_a_line_overrides_the_jobs_thinking_and_keeps_its_tool_choice(templated, tmp_path):
    checkpoint, job = templated("gptoss"), ("prompt.thinking=false", "sampling.max_tokens=200")
    lines = {"effort": chat(reasoning_effort="medium", tool_choice="none", max_tokens=1), "tools": chat(tools=TOOLS)}
    tools = 'prompt.tools=[{"name": "clock", "description": "Tell"}]', "prompt.tool_choice=required"
    effort, called = run_lines(checkpoint.name, tmp_path, lines, *job, *tools).table.to_pylist()
    expected = checkpoint.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert (effort["num_input_tokens"], called["tool_calls"][0]["name"]) == (len(expected), "weather")
