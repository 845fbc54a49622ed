"""One file with every honoured key, against ordinary jobs and transformers."""

import json
from collections import Counter

import jsonschema
import pytest
import torch

from tests.openai.batch import (
    HELLO,
    bodies_of,
    chat,
    completion,
    embedding,
    lines_of,
    run_lines,
    texts,
    with_schema,
)
from tests.support.checkpoints import IM_END, byte_tokenizer, reference_logprobs, reference_model

TOKENIZER = byte_tokenizer()
ids = TOKENIZER.encode
CHAT_IDS = ids(TOKENIZER.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True))
(A,) = ids("a")
SAMPLED = {"temperature": 1.8, "top_p": 0.9, "top_k": 12, "min_p": 0.2, "repetition_penalty": 1.5, "seed": 7}
SAMPLED |= {"n": 3, "max_tokens": 24}
PENALTIES = {"presence": {"presence_penalty": 2}, "frequency": {"frequency_penalty": 0.7}}
BIASES = {str(token): 30 + at / 4 for at, token in enumerate(ids("abcdef"))}
SCHEMA = {"properties": {"ok": {"type": "boolean"}, "none": {"const": None}}, "required": ["ok", "none"]}
OTHER_SCHEMA = {"type": ["integer", "null"], "minimum": 10, "maximum": 99}
DEFAULTS = {"stream": False, "tools": [], "tool_choice": "none", "stop": None, "n": 1.0, "top_k": -1, "logit_bias": {}}
LABELS = {"model": "gpt-4o", "user": "me", "metadata": {"a": "b"}, "store": True}
CASES = {
    "plain": chat(),
    "defaults": chat(**DEFAULTS, **LABELS, response_format={"type": "text"}),
    "parts": chat(messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]),
    "developer": chat(messages=[{"role": "developer", "content": "Be brief"}, *HELLO]),
    "system": chat(messages=[{"role": "system", "content": "Be brief"}, *HELLO]),
    "sampled": chat(**SAMPLED),
    **{f"without {key}": chat(**SAMPLED | {key: None}) for key in SAMPLED},
    "unseeded": chat(temperature=2, max_tokens=12),
    "longer": chat(max_completion_tokens=7),
    "narrowest": chat(temperature=2, top_p=0),
    "logprobs": chat(logprobs=True, top_logprobs=3, max_tokens=8),
    "ended": chat(logit_bias={str(IM_END): 100}, logprobs=True),
    "endless": chat(logit_bias={str(IM_END): 100}, ignore_eos=True),
    "stop": completion(logit_bias={str(A): 100}, stop="aa"),
    "stops": completion(logit_bias={str(A): 100}, stop=["b", "aaa"]),
    "biased": completion("abab", logit_bias=BIASES, max_tokens=24),
    **{name: completion("abab", logit_bias=BIASES, max_tokens=24, **body) for name, body in PENALTIES.items()},
    "schema": with_schema(SCHEMA, max_tokens=120),
    "other schema": with_schema(OTHER_SCHEMA, max_tokens=40),
    "object": chat(response_format={"type": "json_object"}, logit_bias={str(ids("}")[0]): 100}),
    "cut": with_schema(SCHEMA, max_completion_tokens=3),
    "text": completion(logprobs=2, max_tokens=8),
    "ids": completion(ids("Hello"), max_tokens=8),
    "bye": completion("Bye", max_tokens=8),
    "texts": completion(["Hello", "Bye"], n=2, max_tokens=8),
    "lists of ids": completion([ids("Bye"), ids("Hello")], max_tokens=8),
    "input": embedding(dimensions=72),
    "inputs": embedding(["Bye", "Hello", "Bye"], encoding_format="float"),
    "base64": embedding([ids("Bye"), ids("Hello")], encoding_format="base64"),
    "sampled again": chat(**SAMPLED),
    "unseeded again": chat(temperature=2, max_tokens=12),
}


@pytest.fixture(scope="module")
def result(tiny, tmp_path_factory):
    return run_lines(tiny, tmp_path_factory.mktemp("settings"), CASES)


@pytest.fixture(scope="module")
def bodies(result):
    return bodies_of(result)


@pytest.fixture(scope="module")
def rows(result):
    return {row["custom_id"]: row for row in result.table.to_pylist()}


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny)


def test_each_line_has_a_row_and_a_response_in_order(result, rows, tiny):
    lines = lines_of(result)
    assert [line["custom_id"] for line in lines] == list(CASES) == result.table["custom_id"].to_pylist()
    assert len({line["id"] for line in lines}) == len({line["response"]["request_id"] for line in lines}) == len(CASES)
    for line in lines:
        assert (line["error"], line["response"]["status_code"]) == (None, 200)
        assert line["response"]["body"] == json.loads(rows[line["custom_id"]]["response"])
        assert line["response"]["body"]["model"] == str(tiny)


def test_spellings_of_one_request_agree(bodies):
    assert texts(bodies["plain"]) == texts(bodies["defaults"]) == texts(bodies["parts"]) == texts(bodies["narrowest"])
    assert texts(bodies["developer"]) == texts(bodies["system"]) != texts(bodies["plain"])
    assert bodies["developer"].usage == bodies["system"].usage
    (hello,), (bye,) = texts(bodies["text"]), texts(bodies["bye"])
    assert texts(bodies["ids"]) == [hello] != [bye]
    assert texts(bodies["texts"]) == [hello, hello, bye, bye]
    assert texts(bodies["lists of ids"]) == [bye, hello]
    assert [choice.index for choice in bodies["texts"].choices] == [0, 1, 2, 3]


def test_a_body_samples_as_the_same_options_do(run, bodies, rows):
    table = run([{"messages": HELLO}], *(f"sampling.{key}={value}" for key, value in SAMPLED.items())).table
    expected = table["generated_text"].to_pylist()
    assert texts(bodies["sampled"]) == texts(bodies["sampled again"]) == expected
    assert rows["sampled"]["generated_tokens"] == table["generated_tokens"][0].as_py()
    assert [key for key in SAMPLED if texts(bodies[f"without {key}"]) == expected] == []
    assert texts(bodies["unseeded"]) != texts(bodies["unseeded again"])


def test_what_ends_an_answer(bodies):
    expected = {"plain": ("length", 4), "longer": ("length", 7), "ended": ("stop", 1), "endless": ("length", 4)}
    expected |= {"stop": ("stop", 2), "stops": ("stop", 3), "cut": ("length", 3)}
    found = {name: (bodies[name].choices[0].finish_reason, bodies[name].usage.completion_tokens) for name in expected}
    assert found == expected
    assert texts(bodies["stop"]) == [""]


def test_biases_and_penalties_follow_openais_formula(rows, reference):
    answers = set()
    for name in ("biased", *PENALTIES):
        body, tokens = CASES[name]["body"], rows[name]["generated_tokens"]
        for at, scores in enumerate(reference_logprobs(reference, ids("abab"), tokens).tolist()):
            for token, bias in BIASES.items():
                scores[int(token)] += bias
            for token, count in Counter(tokens[:at]).items():
                scores[token] -= body.get("presence_penalty", 0) + count * body.get("frequency_penalty", 0)
            assert scores.index(max(scores)) == tokens[at]
        answers.add(tuple(tokens))
    assert len(answers) == 3


def test_response_formats(bodies, rows):
    jsonschema.validate(json.loads(texts(bodies["schema"])[0]), SCHEMA)
    jsonschema.validate(json.loads(texts(bodies["other schema"])[0]), OTHER_SCHEMA)
    assert texts(bodies["object"]) == ["{}"]
    assert texts(bodies["cut"]) == ['{ "']
    assert "raise body.max_completion_tokens" in rows["cut"]["error"]


def test_logprobs(bodies, rows, reference):
    tokens, (choice,) = rows["logprobs"]["generated_tokens"], bodies["logprobs"].choices
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode(errors="replace") == (
        choice.message.content
    )
    for entry, expected in zip(choice.logprobs.content, reference_logprobs(reference, CHAT_IDS, tokens), strict=True):
        assert entry.token == bytes(entry.bytes).decode(errors="backslashreplace") == entry.top_logprobs[0].token
        found = [entry.logprob, *(each.logprob for each in entry.top_logprobs)]
        assert found == pytest.approx([expected.max().item(), *expected.topk(3).values.tolist()], abs=0.02)
    assert bodies["ended"].choices[0].logprobs.content == []
    assert bodies["plain"].choices[0].logprobs is None

    (choice,) = bodies["text"].choices
    expected = reference_logprobs(reference, ids("Hello"), rows["text"]["generated_tokens"]).topk(2).values
    assert choice.logprobs.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=0.02)
    assert [min(top.values()) for top in choice.logprobs.top_logprobs] == pytest.approx(expected[:, 1], abs=0.02)
    assert len(choice.logprobs.text_offset) == 8 and choice.logprobs.text_offset[-1] in range(4, len(choice.text))


def test_embeddings_are_unit_states_without_a_template(bodies, rows, reference):
    with torch.inference_mode():
        states = [reference.model(torch.tensor([ids(text)])).last_hidden_state[0, -1] for text in ("Bye", "Hello")]
    bye, hello = (pytest.approx((state / state.norm()).tolist(), abs=2e-3) for state in states)
    assert [each.embedding for each in bodies["input"].data] == [hello]
    assert [(each.index, each.embedding) for each in bodies["inputs"].data] == [(0, bye), (1, hello), (2, bye)]
    assert [(each.embedding, each.base64) for each in bodies["base64"].data] == [(bye, True), (hello, True)]
    assert (rows["inputs"]["embedding"], rows["inputs"]["generated_text"], rows["plain"]["embedding"]) == (
        bye,
        None,
        None,
    )


def test_usage(result, bodies):
    assert bodies["plain"].usage.prompt_tokens == len(CHAT_IDS)
    usage = bodies["texts"].usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 32, 40)
    assert (bodies["inputs"].usage.prompt_tokens, bodies["inputs"].usage.total_tokens) == (11, 11)
    assert result.metrics["input_tokens"] == sum(body.usage.prompt_tokens for body in bodies.values())
    total = sum(body.usage.total_tokens for body in bodies.values())
    assert result.metrics["generated_tokens"] == total - result.metrics["input_tokens"]


def test_a_key_left_out_takes_the_jobs_option(tiny, tmp_path, reference):
    cases = {"left out": chat(), "given": chat(n=1, logprobs=False, response_format={"type": "text"})}
    cases |= {"loop": completion(logit_bias={str(A): 100}, max_tokens=900, n=1, response_format={"type": "text"})}
    options = "sampling.n=2", "sampling.logprobs=1", "sampling.regex=yes", "sampling.stop_repetition=true"
    result = run_lines(tiny, tmp_path, cases | {"mean": embedding()}, *options, "embed.pooling=mean")
    bodies = bodies_of(result)
    assert texts(bodies["left out"]) == ["yes", "yes"]
    assert [len(each.top_logprobs) for each in bodies["left out"].choices[1].logprobs.content] == [1, 1, 1]
    (given,) = bodies["given"].choices
    assert given.message.content != "yes" and given.logprobs is None
    assert result.table["finish_reason"].to_pylist() == ["stop", "length", "repetition", None]
    assert bodies["loop"].choices[0].finish_reason == "length"
    with torch.inference_mode():
        mean = reference.model(torch.tensor([ids("Hello")])).last_hidden_state[0].mean(0)
    assert bodies["mean"].data[0].embedding == pytest.approx((mean / mean.norm()).tolist(), abs=2e-3)
