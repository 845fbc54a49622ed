"""SmolLM2, quantised by llama.cpp, against transformers on the same file."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support import tools
from tests.support.checkpoints import REAL_MODEL, reference_logprobs
from tests.support.gguf_files import gguf_contents, write_gguf

pytestmark = pytest.mark.slow
QUESTIONS = {
    "What is the capital of France?": "Paris",
    "Which planet is the largest? It's not Mars (4th; 6,779 km) 🪐\n\n\tAnswer briefly.": "Jupiter",
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    AutoModelForCausalLM.from_pretrained(REAL_MODEL).save_pretrained(folder)
    AutoTokenizer.from_pretrained(REAL_MODEL).save_pretrained(folder)
    metadata, arrays = gguf_contents(folder)
    return write_gguf(folder / "F16.gguf", metadata | {"tokenizer.ggml.pre": "smollm"}, arrays, "F16")


def test_prompt_ids_and_end_tokens_are_those_of_transformers(converted):
    ours = Checkpoint(ModelOptions(str(converted)))
    theirs = AutoTokenizer.from_pretrained(REAL_MODEL)
    for text in [*QUESTIONS, "<|im_start|>Steps:\n\n1.  2nd ½<|im_end|>", Path(__file__).read_text()]:
        assert ours.tokenizer.encode(text) == theirs.encode(text)
    assert ours.end_tokens >= Checkpoint(ModelOptions(REAL_MODEL)).end_tokens


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_answers(run, converted, tmp_path, kind):
    path = tmp_path / f"{kind}.gguf"
    tools.run(tools.tool("llama-quantize"), converted, path, kind, "2")
    rows = [{"text": question} for question in QUESTIONS]
    table = run(rows, f"model={path}", "sampling.max_tokens=16", "sampling.logprobs=0").table.to_pylist()

    reference = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    ours, theirs = Checkpoint(ModelOptions(str(path))).tokenizer, AutoTokenizer.from_pretrained(REAL_MODEL)
    for row in table:
        chat = [{"role": "user", "content": row["text"]}]
        prompt, ids = (one.apply_chat_template(chat, add_generation_prompt=True).input_ids for one in (theirs, ours))
        assert (ids, row["num_input_tokens"]) == (prompt, len(prompt))
        tokens = row["generated_tokens"]
        expected = reference_logprobs(reference, prompt, tokens)[range(len(tokens)), tokens]
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=0.05)
        assert QUESTIONS[row["text"]] in row["generated_text"]
