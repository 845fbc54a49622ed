"""A bad line fails alone and names its key. A job that cannot honour the lines is refused."""

import json

import pytest

from pipeline.errors import Refusal
from tests.openai.batch import (
    HELLO,
    bodies_of,
    chat,
    completion,
    embedding,
    lines_of,
    named,
    response,
    run_lines,
    with_schema,
)


def saying(*parts):
    return chat(messages=[{"role": "user", "content": list(parts)}])


def as_text(line):
    return line | {"body": json.dumps(line["body"])}


# By what the error says.
BAD = {
    "custom_id should be a string, but is missing": chat() | {"custom_id": None},
    "method should be POST, but is 'GET'": chat() | {"method": "GET"},
    "but is '/v1/moderations'": chat() | {"url": "/v1/moderations"},
    "url should be one of": chat() | {"url": ["/v1/completions"]},
    "body should be an object, but is missing": chat() | {"body": None},
    "body is not valid JSON": chat() | {"body": "{"},
    "body is nested too deeply": chat() | {"body": "[" * 100_000},
    "body.temprature is not supported. Did you mean 'temperature'?": chat(temprature=1),
    "body.\\ud800 is not supported": as_text(chat(**{"\ud800": 1})),
    "item 0 needs a name": chat(tools=[{"type": "function"}]),
    "item 0 is not a function": response(tools=[{"type": "web_search"}]),
    "has no place for tools": chat(tools=[{"name": "a"}]),
    "body.tool_choice needs body.tools": chat(tool_choice="required"),
    "body.tool_choice: there is no tool named 'b'": response(
        tools=[{"name": "a"}], tool_choice={"type": "function", "name": "b"}
    ),
    "body.chat_template_kwargs may not set 'chat_template'": chat(chat_template_kwargs={"chat_template": "a"}),
    "body.continue_final_message needs a last message": chat(continue_final_message=True),
    "body.add_generation_prompt should be": chat(add_generation_prompt=False),
    "body.previous_response_id is not supported": response(previous_response_id="a"),
    "body.input[0].type should be one of": response([{"type": "item_reference"}]),
    "body.text.format.schema is missing": response(text={"format": {"type": "json_schema"}}),
    "body.stream should be false": chat(stream=True),
    "body.echo should be false": completion(echo=True),
    "body.max_tokens is not supported": embedding(max_tokens=3),
    "body.messages is missing": chat(messages=None),
    "body.messages[1].role should be": chat(messages=[*HELLO, {"role": "function", "content": "1"}]),
    "body.messages[0].content is missing": chat(messages=[{"role": "user"}]),
    "needs the type json_schema": chat(response_format={"type": "text", "json_schema": {"schema": {}}}),
    "body.messages[0] should be an object": chat(messages=["Hello"]),
    "image_url.detail should be": saying({"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}),
    "a part that is not text": saying({"type": "image_url", "image_url": {"url": "a.png"}}),
    "body.temperature should be a number from 0 to 2, but is nan": chat(temperature=float("nan")),
    "body.top_p should be a number": chat(top_p="0.5"),
    "body.n should be a whole number from 1 to 128": chat(n=10**30),
    "body.seed should be a whole number": chat(seed=True),
    "body.max_tokens should be a whole number": chat(max_tokens=2.5),
    "body.max_tokens and body.max_completion_tokens differ": chat(max_tokens=2, max_completion_tokens=3),
    "body.top_logprobs needs body.logprobs": chat(top_logprobs=2),
    "body.stop should be": chat(stop=["a"] * 10_000),
    "body.stop is not valid Unicode": as_text(chat(stop="\ud800")),
    "body.stop has 'a<|im_end|>'": chat(stop="a<|im_end|>"),
    "body.logit_bias should be": chat(logit_bias={"-1": 1}),
    "body.logit_bias has the token 263": chat(logit_bias={"263": 1}),
    "body.response_format.json_schema is missing": chat(response_format={"type": "json_schema"}),
    "body.response_format.json_schema.schema should be an object": with_schema("schema.json"),
    "Nothing is fetched": with_schema({"$ref": "other.json"}),
    "body.response_format cannot be combined with body.stop": with_schema({"type": "integer"}, stop="a"),
    "body.prompt should be": completion([1, "a"]),
    "body.prompt has the token -1": completion([1, -1]),
    "body.prompt[1]: the prompt has 5000 tokens": completion([[1], [1] * 5000]),
    "ask for 12800 choices": completion(["a"] * 100, n=128),
    "body.input should be": embedding([]),
    "body.input[1]: the prompt is empty": embedding(["a", ""]),
    "body.input has over 300,000 tokens": embedding([[1] * 1000] * 301),
    "body.dimensions should be 72": embedding(dimensions=8),
    "body.encoding_format should be": embedding(encoding_format="int8"),
}
VOTING = ["+dag.vote={_target_: stages.vote.Vote, inputs: [decode]}", "dag.write.inputs=[vote]", "sampling.n=2"]


def test_a_bad_line_fails_alone(tiny, tmp_path):
    result = run_lines(tiny, tmp_path, {"first": chat(), **BAD, "last": embedding(["a", "b"])})
    assert list(bodies_of(result)) == ["first", "last"]
    assert result.metrics["rows_failed"] == len(BAD)
    errors = result.table["error"].to_pylist()
    for cause, line, error in zip(BAD, lines_of(result)[1:-1], errors[1:-1], strict=True):
        assert cause in error and len(error) < 300
        assert line["custom_id"] == BAD[cause].get("custom_id", cause)
        assert (line["response"], line["error"]) == (None, {"code": "invalid_request", "message": error})


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["prompt.system=Hi"], "prompt.system does not apply"),
        (["prompt.chat=false"], "prompt.chat=false does not apply"),
        (["sampling.stop_column=url"], "sampling.stop_column does not apply"),
        (["dag=classify", "classify.choices=[a,b]"], "would ignore what they ask"),
        (VOTING, "'vote' cannot go on"),
        (["dag=draft_then_judge"], "'judge' cannot go on"),
        ([*VOTING, "prompt.template={{ url }}", "output.format=openai"], "has no place for"),
        (["dag=draft_then_judge", "prompt.template={{ url }}", "output.format=openai"], "has no place for"),
        (["dag=score", "prompt.template={{ url }}", "output.format=openai"], "has no place for"),
    ],
)
def test_refused_jobs(run, overrides, cause):
    with pytest.raises(Refusal, match=cause):
        run(named({"a": chat()}), *overrides)
