"""Users' logit processors, in whole jobs."""

import pytest
import torch
from transformers import AutoTokenizer, LogitsProcessorList, NoRepeatNGramLogitsProcessor

from pipeline.errors import Refusal
from tests.support.checkpoints import reference_model
from tests.tasks.support import Asking

HERE = "tests.tasks.decoding.test_processors"


def favour(input_ids, scores, tokens, by=30.0):
    scores[0, tokens] += by
    return scores


class CountUp:
    def __init__(self, start):
        self.next = start

    def __call__(self, input_ids, scores):
        self.next += 1
        return favour(input_ids, scores, self.next - 1, 1000)


def picky(input_ids, scores):
    if input_ids.shape[1] == 1:
        raise ValueError("too short")
    return {2: None, 3: scores[0]}.get(input_ids.shape[1], scores)


def test_processors_match_transformers(run, tiny):
    texts, settings = ["one two", "three"], ["prompt.chat=false", "sampling.max_tokens=12", "cache.dtype=float32"]
    entries = f"{{_target_:{HERE}.favour,tokens:[5,6]}},"
    entries += "{_target_:transformers.NoRepeatNGramLogitsProcessor,ngram_size:2}"
    table = run([{"text": text} for text in texts], *settings, f"sampling.processors=[{entries}]").table
    model, tokenizer = reference_model(tiny), AutoTokenizer.from_pretrained(tiny)
    processors = LogitsProcessorList([lambda ids, scores: favour(ids, scores, [5, 6]), NoRepeatNGramLogitsProcessor(2)])
    for text, found in zip(texts, table["generated_tokens"].to_pylist(), strict=True):
        prompt = tokenizer.encode(text)
        expected = model.generate(torch.tensor([prompt]), logits_processor=processors, max_new_tokens=12)
        assert found == expected[0, len(prompt) :].tolist()
        assert {5, 6} < set(found)


def test_each_sample_has_its_own_instance(run):
    settings = f"sampling.processors=[{{_target_:{HERE}.CountUp,start:10}}]", "sampling.n=2", "sampling.temperature=1"
    table = run([{"text": "a"}, {"text": "b"}], *settings).table
    assert table["generated_tokens"].to_pylist() == [[10, 11, 12, 13]] * 4


def test_a_processor_that_fails_costs_only_its_row(run):
    rows = [{"text": "a" * length} for length in (1, 2, 3, 4)]
    errors = run(rows, "prompt.chat=false", f"sampling.processors=[{HERE}.picky]").table["error"].to_pylist()
    assert "picky raised ValueError: too short" in errors[0]
    assert "must return a tensor of shape [1, 263], and returned NoneType" in errors[1]
    assert "and returned [263]" in errors[2]
    assert errors[3] is None


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"ngram_size": 2}, "needs a _target_"),
        ("absent_module.f", "No module named"),
        (f"{HERE}.HERE", "must be callable"),
        (f"{HERE}.favour", "missing a required argument: 'tokens'"),
        ({"_target_": f"{HERE}.picky", "speed": 1}, "speed"),
        ({"_target_": "transformers.NoRepeatNGramLogitsProcessor", "ngram_size": -1}, "positive integer"),
    ],
)
def test_a_bad_processor_is_refused(checkpoint, entry, message):
    with pytest.raises(Refusal, match=f"sampling.processors .*{message}"):
        Asking(checkpoint, processors=[entry])


def test_a_processors_source_is_part_of_the_job(checkpoint, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name, factor in (("first", 2), ("same", 2), ("edited", 3)):
        (tmp_path / f"scale_{name}.py").write_text(f"def scale(ids, scores):\n    return scores * {factor}\n")
    first, same, edited = (
        Asking(checkpoint, processors=f"scale_{name}.scale").generation.identity for name in ("first", "same", "edited")
    )
    assert first == same != edited
