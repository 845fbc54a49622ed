"""Text encoders against transformers, on every backend."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Gemma3TextConfig

from pipeline.engine.params import EmbedParams, Prompt
from pipeline.models.families.encoders.embedding_gemma import EmbeddingGemma
from tests.support.encoders import CONTEXT, ENCODERS, embed, reference_states, save_encoder, texts_of
from tests.support.hardware import only, slow_on

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BACKENDS = "cpu", "torch", "mlx", "metal", "cuda"
BOUND = 5e-5
POOLINGS = {
    EmbedParams("first"): lambda states: states[0],
    EmbedParams("last"): lambda states: states[-1],
    EmbedParams("mean"): lambda states: states.mean(0),
    EmbedParams("mean", skip=3): lambda states: states[3:].mean(0),
    EmbedParams("mean", skip=99): lambda states: states[-1],
    EmbedParams("max"): lambda states: states.amax(0),
    EmbedParams("mean_sqrt_length"): lambda states: states.sum(0) / 3,
    EmbedParams("weighted_mean", skip=1): lambda states: torch.arange(2.0, 10) @ states[1:] / 44,
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return cache(lambda name: save_encoder(tmp_path_factory.mktemp("encoder"), name))


def assert_pools_alike(engine, path, prompts, bound=BOUND):
    """The mean sees every token, and the maximum does not average their errors away."""
    states = reference_states(path, prompts)
    for params in (EmbedParams("mean"), EmbedParams("max"), EmbedParams("first")):
        expected = torch.stack([POOLINGS[params](of_text) for of_text in states])
        found = torch.tensor(embed(engine, prompts, [params] * len(prompts)))
        torch.testing.assert_close(found, expected, atol=bound, rtol=bound)


@slow_on("torch", "mlx", "metal", "cuda", default=["cpu"])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_family_matches_transformers(hardware, encoder, name):
    assert_pools_alike(hardware.engine(encoder(name)), encoder(name), texts_of(1, 2, 17, 30, 5, 140))


@slow_on("torch", "mlx", "metal", "cuda", default=["cpu"])
@pytest.mark.parametrize("name", ["mpnet", "modernbert", "gemma3_text"])
def test_a_text_may_fill_the_context_and_be_longer_than_a_step(hardware, encoder, name):
    engine = hardware.engine(encoder(name), scheduler={"chunk_tokens": 64})
    assert engine.model.architecture.context_length == CONTEXT
    assert_pools_alike(engine, encoder(name), texts_of(9, CONTEXT, 3))


@only(*BACKENDS)
def test_pairs_have_token_types(hardware, encoder):
    tokens = texts_of(12)[0].tokens
    pairs = [Prompt(tokens, token_types=[0] * first + [1] * (12 - first)) for first in (4, 9)]
    assert_pools_alike(hardware.engine(encoder("bert")), encoder("bert"), [*pairs, Prompt(tokens)])


@only(*BACKENDS)
@pytest.mark.parametrize("model", ["encoder", "decoder"])
def test_every_pooling_in_one_step(hardware, encoder, tiny, model):
    path, prompts = encoder("bert") if model == "encoder" else tiny, texts_of(9) * len(POOLINGS)
    [states] = reference_states(path, prompts[:1])
    found = torch.tensor(embed(hardware.engine(path), prompts, list(POOLINGS)))
    torch.testing.assert_close(found, torch.stack([pool(states) for pool in POOLINGS.values()]), atol=2e-4, rtol=0)


@only(*BACKENDS)
def test_a_text_that_is_not_finite_fails_alone(hardware, tmp_path):
    weights = load_file(file := save_encoder(tmp_path, "modernbert") / "model.safetensors")
    weights["embeddings.tok_embeddings.weight"][255] = torch.nan
    save_file(weights, file, {"format": "pt"})
    before, after = texts_of(5, 7)
    first, error, last = embed(hardware.engine(tmp_path), [before, Prompt([255] * 6), after])
    assert "not finite" in error
    expected = torch.stack([states.mean(0) for states in reference_states(tmp_path, [before, after])])
    torch.testing.assert_close(torch.tensor([first, last]), expected, atol=BOUND, rtol=0)


@slow_on("torch", "mlx", "metal", "cuda")
@pytest.mark.parametrize("name", ["mpnet", "gemma3_text"])
@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "full"), ("float16", "full"), ("float32", "int8")])
def test_narrow_numbers_stay_close(hardware, encoder, name, dtype, precision):
    prompts = texts_of(3, 40, 33)
    found = torch.tensor(embed(hardware.engine(encoder(name), dtype, model={"precision": precision}), prompts))
    expected = torch.stack([states.mean(0) for states in reference_states(encoder(name), prompts)])
    assert torch.cosine_similarity(found, expected).min() > 0.995


@slow_on("torch", "mlx", "metal", "cuda", default=["cpu"])
def test_the_real_minilm_matches_transformers(hardware):
    texts = ["How do I reset my password?", "Ça va très bien, merci.", "The river rose in the night. " * 6]
    prompts = [Prompt(tokens) for tokens in AutoTokenizer.from_pretrained(MINILM)(texts).input_ids]
    assert_pools_alike(hardware.engine(MINILM), MINILM, prompts)


@only("cpu")
def test_the_real_minilm_stays_close_at_int8(hardware):
    texts = ["Where is my card?", "Why was I charged twice?", "Top up", "Can I change my PIN abroad?", "Help!"]
    prompts = [Prompt(tokens) for tokens in AutoTokenizer.from_pretrained(MINILM)(texts).input_ids]
    full, int8 = (embed(hardware.engine(MINILM, model={"precision": name}), prompts) for name in ("full", "int8"))
    cosines = torch.cosine_similarity(torch.tensor(full), torch.tensor(int8))
    assert 0.999 < cosines[:-1].min() < 0.99999
    assert cosines[-1] > 0.997  # one word has few tokens to average the rounding over


def test_embedding_gemmas_window_is_the_same_under_earlier_versions_of_transformers(monkeypatch):
    def radius():
        config = Gemma3TextConfig(use_bidirectional_attention=True, sliding_window=512)
        return EmbeddingGemma(config).attention(0).attention.radius

    def with_exclusive_bound(config, **settings):
        post_init(config, **settings)
        config.sliding_window += 1

    assert radius() == 256
    post_init = Gemma3TextConfig.__post_init__
    monkeypatch.setattr(Gemma3TextConfig, "__post_init__", with_exclusive_bound)
    assert radius() == 256
