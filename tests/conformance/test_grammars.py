"""Grammars and biases on a device, where a row's step is launched before its mask is known."""

import json

import pytest

from pipeline.engine.biases import LogitAdjustment
from pipeline.engine.constraints import Constraints
from pipeline.models.decoder import Decoder
from pipeline.tasks.constraints import matcher
from tests.support.engines import generate, open_engine
from tests.support.hardware import DEVICES, only, slow_on

FLAG, WORD = {"type": "boolean"}, {"type": "string", "maxLength": 3}
SCHEMAS = [
    {"type": "object", "properties": {"flag": FLAG, "word": WORD}, "required": ["flag", "word"]},
    {"type": "array", "items": {"enum": ["north", "nowhere", 12]}, "minItems": 2, "maxItems": 2},
    None,
]


@slow_on(*(name for name in DEVICES if name != "torch flash"))
@pytest.mark.parametrize("logprobs", [[], ["sampling.logprobs=0"]], ids=["tokens", "logprobs"])
def test_schemas_give_the_tokens_that_they_do_on_the_cpu(hardware, run, logprobs):
    rows = [{"prompt": "ab" * (row + 1), "schema": one and json.dumps(one)} for row, one in enumerate(SCHEMAS)]
    settings = ["sampling.json_schema_column=schema", "sampling.max_tokens=48"]
    settings += ["sampling.temperature=1", "sampling.n=2", "sampling.json_whitespace=compact", *logprobs]
    found, expected = (
        run(rows, *settings, *where.overrides()).table.to_pylist() for where in (hardware, type(hardware)("cpu"))
    )
    assert [row["generated_tokens"] for row in found] == [row["generated_tokens"] for row in expected]
    assert all(row["parsed"] and not row["error"] for row in found if row["schema"])
    for ours, native in zip(found, expected, strict=True):
        assert ours.get("logprobs", []) == pytest.approx(native.get("logprobs", []), abs=1e-3)


@only("torch", "mlx")
def test_each_step_fills_its_masks_at_once_after_its_forward_pass(hardware, run, monkeypatch):
    events, forward, fill = [], Decoder.forward, matcher.fill_next_token_bitmask_par
    monkeypatch.setattr(Decoder, "forward", lambda *given: events.append("forward") or forward(*given))
    monkeypatch.setattr(
        matcher, "fill_next_token_bitmask_par", lambda *given: events.append(len(given[1])) or fill(*given)
    )
    run([{"prompt": text} for text in "abc"], "sampling.regex=[a-z]{9}", *hardware.overrides())
    assert events[-8:] == ["forward", 3] * 4


@only(*DEVICES)
def test_biases_and_penalties_keep_the_logits_on_the_device(hardware, tiny, monkeypatch):
    constraints = Constraints(adjustment=LogitAdjustment(((7, 30.0), (8, 29.0), (9, 28.0)), 1.5, 2.0))

    def tokens(engine):
        samples = generate(engine, [[1, 2], [3]], 8, constraints=constraints, repetition_penalty=1.2)
        return [sample.generated for (sample,) in samples]

    expected = tokens(open_engine(tiny))
    assert all(set(generated) == {7, 8, 9} for generated in expected)
    monkeypatch.setattr("pipeline.backends.host_sampling.process", lambda *_: pytest.fail("it sampled on the host"))
    assert tokens(hardware.engine(tiny)) == expected
