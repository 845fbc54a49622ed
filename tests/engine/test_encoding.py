"""The engine of a text encoder, and the checkpoints that it takes."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM

from pipeline.core.options import ModelOptions
from pipeline.engine.params import Prompt
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.checkpoints import byte_tokenizer
from tests.support.encoders import CONTEXT, embed, reference_states, save_encoder, texts_of
from tests.support.engines import open_engine

ROWS = [{"text": "one"}, {"text": "two"}]
EMBED = "dag=embed", "prompt.template={{ text }}"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"), "bert")


def with_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("name", "precision", "least_cosine"),
    [
        ("mpnet", "full", 0.99999),
        ("modernbert", "int16", 0.9999),
        ("bert", "int8", 0.999),
        ("gemma3_text", "int4", 0.9),
    ],
)
def test_a_texts_bits_depend_on_no_batch_order_or_thread_count(tmp_path, name, precision, least_cosine):
    rng, path, model = random.Random(0), save_encoder(tmp_path, name), {"precision": precision}
    prompts = texts_of(*rng.choices(range(1, 70), k=20), 530)
    alone = embed(open_engine(path, model=model, hardware={"threads": 1}, scheduler={"max_running": 1}), prompts)
    for threads, chunk_tokens in (2, 100), (3, 4096):
        order = rng.sample(range(len(prompts)), len(prompts))
        engine = open_engine(path, model=model, hardware={"threads": threads}, scheduler={"chunk_tokens": chunk_tokens})
        assert embed(engine, [prompts[at] for at in order]) == [alone[at] for at in order]
    expected = torch.stack([states.mean(0) for states in reference_states(path, prompts[:5])])
    assert torch.cosine_similarity(torch.tensor(alone[:5]), expected).min() > least_cosine


def test_duplicates_are_computed_once_and_prefixes_every_time(bert):
    engine = open_engine(bert, scheduler={"chunk_tokens": 25})
    vectors = embed(engine, [Prompt(range(length)) for length in (10, 12, 10, 30, 4, 10)])
    assert vectors[0] == vectors[2] == vectors[5] != vectors[1]
    assert (engine.prefill_tokens, engine.steps) == (10 + 12 + 30 + 4, 3)
    assert not engine.model.row_bytes and not engine.cache.pool.ref_counts


@pytest.mark.parametrize(
    ("prompt", "error"),
    [
        (Prompt([5] * (CONTEXT + 1)), "has 601 tokens, and the model takes 600"),
        (Prompt([5, 263]), "gave the token 263"),
        (Prompt([5, 6], token_types=[0, 2]), "type_vocab_size is 2"),
        (Prompt([5, 6], token_types=[0]), "2 tokens and 1 token types"),
    ],
)
def test_a_text_that_the_tables_lack_fails_alone(bert, prompt, error):
    engine, good = open_engine(bert), texts_of(4)
    failed, vector = embed(engine, [prompt, *good])
    assert error in failed and [vector] == embed(engine, good)


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "mpnet", "modernbert"])
def test_the_backbone_may_be_within_a_model_with_a_head(tmp_path, name):
    path, prompts = save_encoder(tmp_path, name, AutoModelForMaskedLM), texts_of(7)
    [vector], [states] = embed(open_engine(path), prompts), reference_states(path, prompts)
    torch.testing.assert_close(torch.tensor(vector), states.mean(0), atol=5e-5, rtol=0)


def test_norms_may_have_the_names_of_tensorflow(bert, tmp_path):
    file = save_encoder(tmp_path, "bert") / "model.safetensors"
    weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
        for name, weight in load_file(file).items()
    }
    save_file(weights, file)
    assert embed(open_engine(tmp_path), texts_of(7)) == embed(open_engine(bert), texts_of(7))


def test_a_vocabulary_file_is_a_tokenizer_and_counts_in_the_fingerprint(tmp_path):
    for file in save_encoder(tmp_path, "bert").glob("tokenizer*"):
        file.unlink()
    found = []
    for words in ("red\nfox", "fox\nred"):
        (tmp_path / "vocab.txt").write_text(f"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{words}\n")
        checkpoint = Checkpoint(ModelOptions(str(tmp_path)))
        found.append((checkpoint.tokenizer("Red fox").input_ids, checkpoint.fingerprint))
    assert [tokens for tokens, _ in found] == [[2, 5, 6, 3], [2, 6, 5, 3]]
    assert found[0][1] != found[1][1]


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type is relative_key"),
        ("roberta", {"hidden_act": "mish"}, "activation is mish"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("mpnet", {"relative_attention_num_buckets": 8}, "relative_attention_num_buckets is 8"),
        ("gemma3_text", {"use_bidirectional_attention": True, "attn_logit_softcapping": 9.0}, "attn_logit_softcapping"),
        ("deberta-v2", {}, "deberta-v2 model: an encoder of a type that is not built in"),
        ("electra", {}, "electra model: an encoder of a type that is not built in"),
    ],
)
def test_a_variant_that_is_not_built_in_is_refused_by_name(tmp_path, model_type, settings, message):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=message):
        Checkpoint(ModelOptions(str(with_config(tmp_path, **settings))))


@pytest.mark.parametrize("model_type", ["bert", "roberta", "electra"])
def test_a_decoder_of_an_encoders_type_takes_the_general_route(tmp_path, model_type):
    AutoConfig.for_model(model_type, is_decoder=True).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    architecture = Checkpoint(ModelOptions(str(tmp_path))).architecture
    assert architecture.is_fallback and not architecture.is_bidirectional


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["cache.storage={folder}"], "keeps no KV cache, so cache.storage"),
        (["cache.host_size=1GB"], "keeps no KV cache, so cache.host_size"),
        (["cache.device_size=1GB"], "keeps no KV cache, so cache.device_size"),
        (["cache.dtype=float16"], "keeps no KV cache, so cache.dtype"),
        (["speculation=ngram"], "speculation"),
        (["model.adapter={folder}"], "Adapters cannot be applied"),
        (["hardware=cuda", "hardware.device=cpu", "hardware.tensor_parallel=3"], "does not work with a text encoder"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(run, bert, tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        run(ROWS, f"model={bert}", *EMBED, *(option.format(folder=tmp_path) for option in options))


def test_an_estimate_counts_every_distinct_text_whole(run, bert):
    rows = [{"text": f"a long shared start {number % 40:02}"} for number in range(60)]
    estimate = run(rows, f"model={bert}", *EMBED, "estimate=true").metrics["estimate"]
    assert run(rows, f"model={bert}", *EMBED).metrics["prefill_tokens"] == 40 * 22
    assert estimate["prefill_tokens"] == pytest.approx(40 * 22, rel=0.1)
