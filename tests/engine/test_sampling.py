import hashlib
import json
import shutil
from collections import Counter

import pytest
import torch
import transformers

from pipeline.core.options import SamplingOptions
from pipeline.engine.noise import uniforms
from pipeline.engine.params import Prompt
from pipeline.engine.request import Request
from tests.support.checkpoints import reference_logprobs, reference_model
from tests.support.engines import generate, open_engine, random_tokens

PROMPT = random_tokens(20, 3)
ROWS = [{"text": "Hello there"}]


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.4}, [transformers.TopPLogitsWarper(0.4)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        ({"top_k": 9, "top_p": 0.6}, [transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.6)]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_samples_follow_the_distribution_of_transformers(tiny, settings, processors):
    logprobs = reference_logprobs(reference_model(tiny), PROMPT, [0])
    scores = transformers.LogitsProcessorList(processors)(None, logprobs / 0.7)
    expected = scores.softmax(-1)[0]

    samples = generate(open_engine(tiny), [PROMPT], 1, n=4096, temperature=0.7, **settings)[0]
    counts = Counter(sample.generated[0] for sample in samples)
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 4096 - share) for token, share in enumerate(expected.tolist())) < 0.025
    # The model's own logprobs, before temperature and masks.
    assert samples[0].outputs[0].logprob == pytest.approx(logprobs[0, samples[0].generated[0]].item(), abs=0.03)


@pytest.mark.parametrize("penalty", [1.8, 0.6])
def test_repetition_penalty(tiny, penalty):
    engine = open_engine(tiny, cache={"dtype": "float32"})
    ours = generate(engine, [PROMPT], 40, repetition_penalty=penalty, logprobs=None)[0][0].generated
    theirs = reference_model(tiny).generate(
        torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False, repetition_penalty=penalty, eos_token_id=None
    )
    assert ours == theirs[0, len(PROMPT) :].tolist()
    assert ours != generate(engine, [PROMPT], 40)[0][0].generated


def test_random_numbers_are_those_of_the_first_release():
    def released(position):
        digest = hashlib.blake2b(f"7/décode/3/0/{position + 1}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53

    request = Request(Prompt([1, 2, 3]), SamplingOptions(temperature=1, seed=7), noise_key="décode/3/0")
    assert request.uniform() == released(2)
    assert list(uniforms([b"", request.noise_seed], [5, 999])) == [0, released(999)]


@pytest.mark.parametrize("cache", ["true", "false"])
def test_four_samples_differ_and_repeat(run, cache):
    settings = ("sampling.n=4", "sampling.temperature=1", "sampling.max_tokens=12", "sampling.ignore_eos=true")
    result = run(ROWS, *settings, f"cache.enabled={cache}")
    samples = result.table["generated_tokens"].to_pylist()
    assert result.table["sample_index"].to_pylist() == [0, 1, 2, 3]
    assert len(set(map(tuple, samples))) == 4
    assert result.metrics["prefill_tokens"] == result.metrics["input_tokens"] * (1 if cache == "true" else 4)
    assert run(ROWS, *settings).table["generated_tokens"].to_pylist() == samples
    assert run(ROWS, *settings, "sampling.seed=1").table["generated_tokens"].to_pylist() != samples


def test_identical_rows_get_their_own_noise(run):
    tokens = run(ROWS * 2, "sampling.temperature=1", "sampling.max_tokens=12").table["generated_tokens"]
    assert tokens[0] != tokens[1]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_each_declared_end_of_sequence_stops_the_row(run, tiny, tmp_path, file):
    free = run(ROWS, "sampling.max_tokens=8").table["generated_tokens"][0].as_py()
    end = free[3]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    path = shutil.copytree(tiny, tmp_path / "model") / file
    change = {"eos_token": tokenizer.convert_ids_to_tokens(end)} if "tokenizer" in file else {"eos_token_id": [1, end]}
    path.write_text(json.dumps(json.loads(path.read_text()) | change))

    raw = (f"model={path.parent}", "sampling.max_tokens=8")
    row = run(ROWS, *raw).table.to_pylist()[0]
    assert (row["generated_tokens"], row["finish_reason"]) == (free[: free.index(end) + 1], "stop")
    assert row["generated_text"] == tokenizer.decode(free[: free.index(end)], skip_special_tokens=True)
    assert run(ROWS, *raw, "sampling.ignore_eos=true").table["generated_tokens"][0].as_py() == free


def test_a_stop_string_ends_the_row(run):
    text = run(ROWS, "sampling.max_tokens=60", "sampling.ignore_eos=true").table["generated_text"][0].as_py()
    stop = next(letter for letter in text[5:] if letter.isascii() and letter.isalnum())
    row = run(ROWS, "sampling.max_tokens=60", "sampling.ignore_eos=true", f"sampling.stop=[{stop}]").table.to_pylist()[
        0
    ]
    assert (row["generated_text"], row["finish_reason"]) == (text.partition(stop)[0], "stop")
    assert row["num_generated_tokens"] < 60


def test_generation_ends_at_the_context_length(run):
    rows = [{"text": "x" * length} for length in (1020, 1024)]
    full, over = run(rows, "prompt.chat=false", "sampling.max_tokens=50", "sampling.ignore_eos=true").table.to_pylist()
    assert (full["num_generated_tokens"], full["finish_reason"]) == (4, "length")
    assert over["error"].startswith("tokenize: the prompt has 1024 tokens, and the model's context holds 1024")
