"""Each backend's sampler against plain torch and the native one."""

import random
from array import array

import numpy as np
import pytest
import torch

from pipeline.backends.specs import (
    Attention,
    KvCacheSpec,
    LogitTransform,
    Rope,
)
from pipeline.core.masks import packed, unpacked
from pipeline.core.step import Biases, SamplingMetadata
from tests.support.hardware import DEVICES, only
from tests.support.operations import backend_on, given, noise, one_row


def sampled(hardware, logits, sampling, top, transform=None, uniforms=()):
    """An identity head, so that the rows of `logits` reach the sampler as they are."""
    rows, vocabulary = logits.shape
    attention = Attention(1, KvCacheSpec(1, 16))
    step = one_row(rows, logits_indexes=array("i", range(rows)), sampling=sampling, top_logprobs=top)
    step.uniforms.extend(uniforms)
    backend = backend_on(hardware, [attention])
    backend.sampler.expect(vocabulary, transform)
    with backend.active():
        cache, head = backend.caches.allocate(attention.cache, rows), backend.weights.matrix([torch.eye(vocabulary)])
        batch, sampler = backend.attention.prepare(step), backend.sampler
        rope = backend.attention.rope_table(batch, Rope((1.0,) * 8))
        backend.attention.write_kv(cache, given(hardware, torch.zeros(rows, 48)), batch, rope)
        return sampler.submit(batch, given(hardware, logits), (head, None), None, transform)()


GREEDY = SamplingMetadata(0, 0, 1, 0, 1)


@pytest.mark.parametrize(("scale", "soft_cap"), [(0.25, None), (-2.0, None), (1.0, 4.0), (0.3, 2.0)])
def test_the_logits_are_scaled_and_capped(hardware, scale, soft_cap):
    logits, transform = 3 * noise(5, 90), LogitTransform(scale, soft_cap)
    expected = (soft_cap * torch.tanh(logits * scale / soft_cap) if soft_cap else logits * scale).log_softmax(1)
    for top in (None, 0):
        outputs = sampled(hardware, logits, [GREEDY] * 5, top, transform)
        assert [output.token for output in outputs] == expected.argmax(1).tolist()
    assert [output.logprob for output in outputs] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


def test_a_tie_that_the_soft_cap_makes_is_broken_alike_with_and_without_logprobs(hardware):
    logits, transform = torch.tensor([[0.0, 50, 60]]), LogitTransform(soft_cap=2.0)
    assert [sampled(hardware, logits, [GREEDY], top, transform)[0].token for top in (None, 0)] == [1, 1]


def test_biases_are_added_after_the_processor_and_change_no_raw_logprob(hardware):
    logits, biases = torch.tensor([[0.0, 1, 4]]), Biases(array("i", [1, 0, 1]), array("d", [1, 1.75, 0.5]))
    (output,) = sampled(hardware, logits, [GREEDY._replace(processor=lambda scores: scores / 2, biases=biases)], 0)
    assert (output.token, output.logprob) == (1, pytest.approx(logits.log_softmax(1)[0, 1].item(), abs=1e-5))


def random_biases(rng):
    tokens = rng.sample(range(90), rng.randint(1, 9)) + rng.sample(range(90), rng.randint(0, 40))
    return Biases(array("i", tokens), array("d", [rng.uniform(-4, 4) for _ in tokens]))


def random_metadata(rng):
    penalty = rng.choice([1, 1.7, 0.5])
    return SamplingMetadata(
        temperature=rng.choice([0, 1e-40, 0.6, 1, 5]),
        top_k=rng.choice([0, 0, 1, 7, 1000]),
        top_p=rng.choice([1, 1, 0.8, 1e-50]),
        min_p=rng.choice([0, 0, 0.1, 1]),
        repetition_penalty=penalty,
        penalised=rng.sample(range(90), rng.randint(1, 40)) if penalty != 1 else [],
        allowed=rng.choice([b"", b"", packed(token % 3 == 1 for token in range(90)), packed([False] * 89 + [True])]),
        biases=rng.choice([None, random_biases(rng)]),
        processed=rng.random() < 0.5,
    )


@only(*DEVICES)
@pytest.mark.parametrize("top", [None, 0, 5, 1024])
def test_the_sampler_samples_what_the_native_one_does(hardware, top, monkeypatch):
    monkeypatch.setattr("pipeline.backends.device.sampling.LOGITS_BYTES", 4 * 90 * 70)
    rng, logits = random.Random(top or 0), 3 * noise(300, 90)
    logits[7, 3], logits[100, 0] = torch.nan, torch.inf
    logits = logits[: 104 if hardware.name == "torch triton" else None]  # the interpreter is slow
    sampling, uniforms = [random_metadata(rng) for _ in logits], [rng.random() for _ in logits]
    found, expected = (
        sampled(where, logits, sampling, top, None, uniforms) for where in (hardware, type(hardware)("cpu"))
    )
    assert [output.token for output in found] == [output.token for output in expected]
    assert found[7].token == found[100].token == -1
    assert all(
        unpacked(metadata.allowed, 90)[output.token]
        for metadata, output in zip(sampling, found, strict=True)
        if metadata.allowed and output.token >= 0
    )
    for ours, native in zip(found, expected, strict=True):
        if top is not None and native.token >= 0:
            assert ours.logprob == pytest.approx(native.logprob, abs=1e-4)
            np.testing.assert_allclose(ours.top, native.top, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "tokens"), [({}, [1, 4]), ({"top_k": 2}, [1, 2]), ({"temperature": 0}, [1, 1])], ids=str
)
def test_ties_and_the_ends_of_the_noise(hardware, settings, tokens):
    logits = torch.tensor([[-500.0, 2, 2, -500, 2, -500]] * 2)
    sampling = [SamplingMetadata(1, 0, 1, 0, 1)._replace(**settings)] * 2
    assert [output.token for output in sampled(hardware, logits, sampling, None, None, [0, 1 - 2**-53])] == tokens
