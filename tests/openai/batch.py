"""Request lines to write, and response lines as the official package reads them."""

import base64
import json
from pathlib import Path

import numpy as np
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import pipeline

TYPES = {"chat.completion": ChatCompletion, "text_completion": Completion, "list": CreateEmbeddingResponse}
TYPES["response"] = Response
HELLO = [{"role": "user", "content": "Hello"}]


def chat(**body):
    return {"method": "POST", "url": "/v1/chat/completions", "body": {"messages": HELLO, **body}}


def completion(prompt="Hello", **body):
    return {"method": "POST", "url": "/v1/completions", "body": {"prompt": prompt, **body}}


def embedding(input="Hello", **body):
    return {"method": "POST", "url": "/v1/embeddings", "body": {"input": input, **body}}


def response(input="Hello", **body):
    return {"method": "POST", "url": "/v1/responses", "body": {"input": input, **body}}


def with_schema(schema, **body):
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}, **body)


def named(cases):
    return [{"custom_id": name, **line} for name, line in cases.items()]


def run_lines(model, folder, cases, *overrides):
    (folder / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in named(cases)))
    usual = [f"model={model}", "hardware=cpu", f"output.path={folder}/result", "sampling.max_tokens=4"]
    return pipeline.run(folder / "requests.jsonl", [*usual, "output.format=openai", *overrides])


def lines_of(result):
    return list(map(json.loads, (Path(result.path) / "data.jsonl").read_text(encoding="utf-8").splitlines()))


def bodies_of(result):
    """By custom_id, for the lines that have one."""
    return {line["custom_id"]: parsed(line["response"]["body"]) for line in lines_of(result) if line["response"]}


def parsed(body):
    for item in body.get("data", ()):
        if isinstance(item["embedding"], str):  # the client decodes these before it builds its types
            item |= {"embedding": np.frombuffer(base64.b64decode(item["embedding"]), "<f4").tolist(), "base64": True}
    return TYPES[body["object"]].model_validate(body, strict=True)


def texts(body):
    return [each.message.content if body.object == "chat.completion" else each.text for each in body.choices]
