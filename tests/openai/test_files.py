"""Where request lines come from, and response lines for ordinary datasets."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import pipeline
from pipeline.errors import BrokenRun, Refusal
from tests.openai.batch import bodies_of, chat, completion, embedding, lines_of, named, texts, with_schema
from tests.support.jobs import break_after
from tests.support.media import encoded, picture
from tests.support.media_rows import noise, row_of

OPENAI = "output.format=openai"
REQUESTS = named(
    {
        "a": chat(temperature=1, n=2, logit_bias={"5": 9}),
        "b": completion(["Hello", "Bye"], stop=["x"], logit_bias={"6": 9}),
        "c": embedding(["Hello"]),
        "d": with_schema({"properties": {"a": {"type": "boolean"}}, "required": ["a"]}, max_tokens=20),
        "e": with_schema({"properties": {"b": {"enum": [1]}}, "required": ["b"]}, max_tokens=20),
        "f\u2028": chat(stream=True),
    }
)


def test_every_form_and_a_resumed_job_write_the_same_lines(run, tmp_path, monkeypatch):
    expected = (Path(run(REQUESTS, OPENAI).path) / "data.jsonl").read_bytes()
    as_text = [line | {"body": json.dumps(line["body"])} for line in REQUESTS]
    for table in map(pa.Table.from_pylist, (REQUESTS, as_text)):
        assert (Path(run(table, OPENAI).path) / "data.jsonl").read_bytes() == expected

    options = OPENAI, f"output.path={tmp_path}/resumed", "output.keep=[url]", "output.prefix=m_"
    break_after(monkeypatch, rows=1)
    with pytest.raises(BrokenRun):
        run(REQUESTS, *options, "scheduler.max_running=1")
    resumed = run(REQUESTS, *options)
    assert 0 < resumed.metrics["rows_resumed"] < len(REQUESTS)
    assert (Path(resumed.path) / "data.jsonl").read_bytes() == expected
    assert [line["error"] is None for line in lines_of(resumed)] == [True] * 5 + [False]
    with pytest.raises(Refusal, match="does not keep request lines"):
        run(tmp_path / "result-0")


def test_pictures_are_seen_and_their_files_belong_to_the_job(run, multimodal, tmp_path):
    content = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "What?"}]
    rows = [{"messages": [{"role": "user", "content": content}]}, row_of([picture(2), "What?"])]
    (tmp_path / "a.png").write_bytes(encoded(picture(1)))
    model, requests = f"model={multimodal('idefics3')}", named({"a": chat(**rows[0]), "b": chat(**rows[1])})
    expected = run(rows, model).table["generated_tokens"].to_pylist()
    options = model, f"output.path={tmp_path}/pictures"
    assert run(requests, *options).table["generated_tokens"].to_pylist() == expected
    assert expected[0] != expected[1]
    (tmp_path / "a.png").write_bytes(encoded(picture(3)))
    with pytest.raises(Refusal, match="the media of row 0"):
        run(requests, *options)


def test_sound_is_heard(run, multimodal):
    rows, model = [row_of([noise(0.3, seed), "Who?"]) for seed in range(2)], f"model={multimodal('qwen2_audio')}"
    result = run(named({str(at): chat(**row, logprobs=True) for at, row in enumerate(rows)}), model, OPENAI)
    first, second = (body.choices[0].logprobs for body in bodies_of(result).values())
    assert result.metrics["media_encoded"] == 2 and first != second


def test_samples_of_an_ordinary_row_become_choices(run):
    rows = [{"custom_id": 7, "text": "Hello"}, {"custom_id": 8, "text": None}, {"custom_id": 9, "text": "Bye"}]
    options = "sampling.n=2", "sampling.temperature=1", "sampling.logprobs=2", "output.keep=[text]", "output.prefix=m_"
    result = run(rows, OPENAI, *options)
    bodies, table = bodies_of(result), result.table.to_pylist()
    assert [line["error"] and line["error"]["message"] for line in lines_of(result)] == [
        None,
        table[2]["m_error"],
        None,
    ]
    for body, samples in ((bodies["7"], table[:2]), (bodies["9"], table[4:])):
        assert [each.message.content for each in body.choices] == [each["m_generated_text"] for each in samples]
        assert (body.usage.prompt_tokens, body.usage.completion_tokens) == (samples[0]["m_num_input_tokens"], 8)
        content, sample = body.choices[1].logprobs.content, samples[1]
        assert [each.logprob for each in content] == sample["m_logprobs"]
        assert [each.top_logprobs[1].logprob for each in content] == [
            top[1]["logprob"] for top in sample["m_top_logprobs"]
        ]


def test_json_cut_short_is_still_a_completion(run):
    rows, schema = [{"text": "Hello"}, {"text": "Bye"}], '{"const": "far too long"}'
    bodies = bodies_of(run(rows, OPENAI, "prompt.chat=false", f"sampling.json_schema={schema}"))
    assert {name: (body.object, texts(body), body.choices[0].finish_reason) for name, body in bodies.items()} == {
        name: ("text_completion", ['"far'], "length") for name in "01"
    }


def test_embeddings_of_ordinary_rows(tiny, tmp_path):
    options = [f"model={tiny}", "hardware=cpu", f"output.path={tmp_path}/result", "dag=embed", OPENAI]
    result = pipeline.run({"text": ["Hello", "Bye"]}, options)
    for body, row in zip(bodies_of(result).values(), result.table.to_pylist(), strict=True):
        assert body.data[0].embedding == pytest.approx(row["embedding"] / np.linalg.norm(row["embedding"]), abs=1e-6)
        assert body.usage.prompt_tokens == row["num_input_tokens"]


def test_bodies_from_python_need_not_be_of_one_type(run, tiny, tmp_path):
    lines = named({"ids": completion([1, 2]), "lists": completion([[1], [2]]), "text": completion("Hello")})
    overrides = [f"model={tiny}", "hardware=cpu", "sampling.max_tokens=4", f"output.path={tmp_path}/direct", OPENAI]
    assert lines_of(pipeline.run(lines, overrides)) == lines_of(run(lines, OPENAI))


def test_a_huge_map_in_a_body_does_not_become_a_struct(run):
    table = run(named({"huge": chat(logit_bias=dict.fromkeys(map(str, range(5000)), 1))})).table
    assert table.schema.field("body").type.field("logit_bias").type == pa.string()
