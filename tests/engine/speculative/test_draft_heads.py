"""Trained heads in whole engines and jobs. `tests/conformance` holds their logits to a reference."""

import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import pipeline
from pipeline.errors import Refusal
from pipeline.estimate import job as estimate_job
from tests.support.checkpoints import VOCABULARY, save_tiny
from tests.support.draft_heads import save_eagle, save_eagle_target, save_mtp
from tests.support.engines import bits, branching_prompts, generate, held_pages, open_engine, random_tokens
from tests.support.hardware import Hardware, slow_on
from tests.support.hub import serving
from tests.support.hybrids import FULL, LINEAR, edit_config, edit_weights, save_hybrid
from tests.support.jobs import steady

ROWS = [{"text": "abab" * 9}, {"text": "Another row"}]
SMALL_CACHE = {"device_size": "4MiB"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder and the speculation options of its head, by the method and the model."""

    @cache
    def save(method, name):
        folder = tmp_path_factory.mktemp(method)
        if method == "mtp":
            return save_mtp(name, folder), {"method": method}
        head = save_eagle("whole vocabulary", tmp_path_factory.mktemp("head"))
        return save_eagle_target(name, folder), {"method": method, "model": str(head)}

    return save


@pytest.fixture
def eagle(saved, tmp_path):
    """A copy of a head that a test may spoil, and the overrides of a job that uses it."""
    model, speculation = saved("eagle", "qwen3")
    head = shutil.copytree(speculation["model"], tmp_path / "head")
    return head, (f"model={model}", "speculation=eagle", f"speculation.model={head}")


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize(
    ("method", "name", "precision"),
    [
        ("mtp", "qwen3_5_text tied", "full"),
        ("eagle", "qwen3", "full"),
        pytest.param("mtp", "deepseek_v3", "full", marks=pytest.mark.slow),
        pytest.param("eagle", "qwen3_5_text", "full", marks=pytest.mark.slow),
        pytest.param("mtp", "qwen3_5_moe_text", "int8", marks=pytest.mark.slow),
        pytest.param("eagle", "qwen3", "int8", marks=pytest.mark.slow),
    ],
)
def test_a_head_changes_no_bit(saved, method, name, precision, temperature):
    (model, speculation), prompts = saved(method, name), branching_prompts(5, 0)
    groups = {"model": {"precision": precision}, "cache": SMALL_CACHE | {"page_size": 4}}
    groups["scheduler"] = {"max_running": 3, "chunk_tokens": 24}
    plain, drafting = open_engine(model, **groups), open_engine(model, speculation=speculation, **groups)
    expected, found = (generate(engine, prompts, 12, temperature=temperature, n=2) for engine in (plain, drafting))
    assert bits(found) == bits(expected)
    assert 0 < drafting.speculator.num_accepted < drafting.speculator.num_drafted
    assert held_pages(drafting) == 0


def without_layers(tensors):
    """No layer adds anything, and no norm weighs anything, so a token's state is its embedding, of length one."""
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor.zero_()
        elif "norm" in name:
            tensor.fill_(1)
        elif "embed_tokens" in name:
            tensor /= tensor.norm(dim=1, keepdim=True)
    return tensors


def counting(tensors):
    """A model that follows each token with the next of the vocabulary."""
    return without_layers(tensors) | {"lm_head.weight": tensors["model.embed_tokens.weight"].roll(1, 0)}


@slow_on("torch", "mlx", "cuda", "metal", default=["cpu"])
def test_an_mtp_head_that_is_right_has_every_draft_accepted(hardware, tmp_path):
    """It passes on the next token's embedding, and so counts as its model does."""
    model = save_mtp("qwen3_5_text", tmp_path)
    edit_weights(
        model, lambda tensors: counting(tensors) | {"mtp.fc.weight": torch.eye(*tensors["mtp.fc.weight"].shape)}
    )
    engine = hardware.engine(model, speculation={"method": "mtp"})
    ((sample,),) = generate(engine, [[9, 3, 20]], 35)
    assert sample.generated == list(range(21, 56))
    assert engine.speculator.num_accepted == engine.speculator.num_drafted > 25
    assert hardware.name != "cpu" or engine.steps == 5  # the prompt, and then drafts of 2, 4, 8 and 16


def test_an_eagle_head_that_is_right_halves_a_jobs_steps(run, tmp_path):
    """It finds the token that a state stands for, and `d2t` leads to the token two after that."""
    model, head = save_eagle_target("qwen3", tmp_path / "model"), save_eagle("whole vocabulary", tmp_path / "head")
    edit_weights(model, counting)
    table, tokens = load_file(model / "model.safetensors")["model.embed_tokens.weight"], torch.arange(VOCABULARY)
    own = {"lm_head.weight": table, "d2t": (tokens + 2) % VOCABULARY - tokens}
    edit_weights(head, lambda tensors: without_layers(tensors) | own | {"fc.weight": torch.eye(72, 3 * 72)})
    job = f"model={model}", "hardware=cpu", "sampling.max_tokens=21"
    plain = run(ROWS[:1], *job)
    drafted = run(ROWS[:1], *job, "speculation=eagle", f"speculation.model={head}", "speculation.max_tokens=1")
    assert steady(drafted.table) == steady(plain.table)
    assert (plain.metrics["steps"], drafted.metrics["steps"], drafted.metrics["draft_tokens_accepted"]) == (21, 11, 10)


def count_entries(engine, monkeypatch):
    """The number of entries in each pass that the head makes over the model's states."""
    head, counts = engine.speculator.drafter.head, []
    follow = head.follow
    monkeypatch.setattr(head, "follow", lambda step, source: counts.append(len(step.tokens)) or follow(step, source))
    return counts


def test_the_head_runs_only_in_the_tail_and_once_over_a_shared_prefix(saved, monkeypatch):
    model, speculation = saved("eagle", "qwen3")
    engine = open_engine(model, speculation=speculation, cache=SMALL_CACHE, scheduler={"chunk_tokens": 64})
    counts, prompts = count_entries(engine, monkeypatch), [[*random_tokens(100, 0), row] for row in range(8)]
    generate(engine, prompts, 6)
    assert not counts
    generate(engine, prompts, [6] * 6 + [12] * 2)
    assert 100 + 2 * 6 <= sum(counts) <= 100 + 2 * 12
    assert max(counts) <= 64


def test_a_long_context_is_not_caught_up_for_a_few_tokens(saved, monkeypatch):
    model, speculation = saved("eagle", "qwen3")
    engine = open_engine(model, speculation=speculation, cache={"device_size": "8MiB"})
    counts = count_entries(engine, monkeypatch)
    generate(engine, [random_tokens(300, 0)], 3)
    assert not counts
    generate(engine, [random_tokens(300, 0)], 8)
    assert sum(counts) >= 300


def test_the_states_and_the_heads_cache_count_in_the_caches_size(saved):
    model, speculation = saved("eagle", "qwen3")
    groups = {"cache": SMALL_CACHE | {"page_size": 1, "dtype": "float32"}}
    plain, drafting = open_engine(model, **groups), open_engine(model, speculation=speculation, **groups)
    states, keys_and_values = 3 * 72 * 4, 2 * 16 * 4
    assert drafting.cache.capacity_tokens == 4 * 2**20 // (sum(plain.model.row_bytes) + states + keys_and_values)


@pytest.mark.slow
def test_stored_prompts_serve_only_jobs_that_keep_the_same_states(run, eagle, tmp_path):
    (head, (model, *speculation)), job = eagle, (f"cache.storage={tmp_path / 'kv'}", "hardware=cpu")

    def stored_hits(*overrides):
        return run([{"text": "abc" * 30}], model, *job, "sampling.max_tokens=4", *overrides).metrics[
            "cached_tokens_storage"
        ]

    assert [bool(stored_hits(*each)) for each in ([], speculation, speculation, [])] == [False, False, True, True]
    edit_config(head, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    assert not stored_hits(*speculation)


@pytest.mark.slow
def test_an_estimate_of_a_gpus_memory_counts_the_heads_weights(run, eagle, monkeypatch):
    """The CPU stands in for a GPU, once the model is loaded. A weight counts as two bytes."""
    (head, overrides), scalings_of = eagle, estimate_job.scalings_of

    def on_a_gpu(job, *rest):
        for model in job.models.values():
            monkeypatch.setattr(model.backend, "has_own_memory", True)
        return scalings_of(job, *rest)

    monkeypatch.setattr(estimate_job, "scalings_of", on_a_gpu)
    plain, drafting = (
        run(ROWS, *job, "estimate=true", "cache.device_size=4MiB").metrics["estimate"]["device_memory_bytes"]
        for job in (overrides[:1], overrides)
    )
    weights = sum(tensor.numel() for tensor in load_file(head / "model.safetensors").values())
    assert drafting - plain == pytest.approx(2 * weights, rel=0.25)  # the two caches round to different pages


def test_a_kept_model_takes_and_drops_a_head(saved, write_rows, tmp_path):
    (model, _), found = saved("mtp", "qwen3_5_text tied"), []
    with pipeline.open_engine([f"model={model}", "hardware=cpu", "cache.device_size=4MiB"]) as kept:
        for index, method in enumerate(["none", "mtp", "mtp", "none"]):
            job = [f"speculation={method}", "sampling.max_tokens=12", f"output.path={tmp_path / str(index)}"]
            found.append(kept.run(write_rows(ROWS), job))
    assert len({str(result.table["generated_tokens"]) for result in found}) == 1
    accepted = [result.metrics["draft_tokens_accepted"] for result in found]
    assert accepted[1] == accepted[2] > accepted[0] == accepted[3] == 0


def test_models_that_cannot_have_a_head_are_refused(run, saved, tmp_path):
    headless = save_hybrid("qwen3_5_text", tmp_path / "headless", num_hidden_layers=2, layer_types=[LINEAR, FULL])
    recurrent = save_hybrid("qwen3_5_text", tmp_path / "recurrent", num_hidden_layers=2, layer_types=[FULL, LINEAR])
    dedicated = shutil.copytree(headless, tmp_path / "dedicated")
    edit_config(dedicated, mtp_use_dedicated_embeddings=True)
    for overrides, message in [
        (["dry_run=true"], "does not support llama models"),
        ([f"model={headless}"], "lacks mtp.fc.weight"),
        ([f"model={recurrent}", "dry_run=true"], "needs full attention in the last layer"),
        ([f"model={save_tiny(tmp_path / 'general', 'olmo2')}", "dry_run=true"], "needs the built-in decoder"),
        ([f"speculation.model={headless}"], "speculation=mtp takes no speculation.model"),
        ([f"model={dedicated}", "dry_run=true"], "sets mtp_use_dedicated_embeddings"),
    ]:
        with pytest.raises(Refusal, match=message):
            run(ROWS, "speculation=mtp", *overrides)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("qwen3_5_text tied", "mtp.layers.0.", "mtp.layers.1."),
        pytest.param("deepseek_v3", "model.layers.{0}.", "model.layers.{1}.", marks=pytest.mark.slow),
    ],
)
def test_a_second_mtp_layer_is_noted_as_unused(saved, tmp_path, caplog, name, first, second):
    model, speculation = saved("mtp", name)
    layers = len(open_engine(model, speculation=speculation, cache=SMALL_CACHE).model.architecture.layers)
    assert "MTP layers" not in caplog.text
    first, second = (f"{prefix.format(layers, layers + 1)}input_layernorm.weight" for prefix in (first, second))
    model = shutil.copytree(model, tmp_path / "model")
    edit_weights(model, lambda tensors: tensors | {second: tensors[first].clone()})
    open_engine(model, speculation=speculation, cache=SMALL_CACHE)
    assert "has several MTP layers. Only the first is used" in caplog.text


@pytest.mark.parametrize("layout", ["original", "speculators"])
@pytest.mark.parametrize("option", ["model", "speculation.model"])
def test_a_head_given_as_a_whole_model_is_refused(run, tmp_path, layout, option):
    head, method = save_eagle(layout, tmp_path / "head"), "none" if option == "model" else "draft"
    with pytest.raises(Refusal, match=f"^{option}=.* is an EAGLE-3 head, not a whole model. Use speculation=eagle"):
        run(ROWS, f"speculation={method}", f"{option}={head}", "dry_run=true")


@pytest.mark.parametrize("missing", ["lm_head.weight", "midlayer.self_attn.o_proj.weight"])
def test_a_missing_weight_is_named_as_the_file_would_name_it(run, eagle, missing):
    head, job = eagle
    edit_weights(head, lambda tensors: {name: tensor for name, tensor in tensors.items() if name != missing})
    with pytest.raises(Refusal, match=f"has no weight {missing},"):
        run(ROWS, *job)


def test_a_config_that_transformers_rejects_is_refused_with_the_reason(run, tmp_path):
    model = save_tiny(tmp_path / "model")
    edit_config(model, num_attention_heads=7)
    with pytest.raises(Refusal, match="not a multiple of the number of attention heads"):
        run(ROWS, f"model={model}", "dry_run=true")


def test_a_pickle_is_refused_with_the_way_to_convert_it(run, eagle):
    head, job = eagle
    (head / "model.safetensors").rename(head / "pytorch_model.bin")
    with pytest.raises(Refusal, match=r"pytorch_model\.bin is not read.*save_file\(torch\.load"):
        run(ROWS, *job, "dry_run=true")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 64}, "not trained for .* hidden size of 64, and the model's is 72"),
        ({"vocab_size": 999}, "not trained for .* vocabulary of 999"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}, r"layers \[1, 2, 8\].* layers 0 to 7"),
        ({"num_hidden_layers": 2}, "It has 2 layers"),
        ({"model_type": "deepseek_v3"}, "of the type deepseek_v3"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"num_attention_heads": 5}, "not a multiple of the number of attention heads"),
        ({"eagle_config": "yes"}, "Cannot read the config of speculation.model"),
        ({"architectures": ["LlamaForCausalLM"], "without": ["draft_vocab_size"]}, "use speculation=draft"),
    ],
)
def test_an_unsuited_config_is_refused_in_a_dry_run(run, eagle, settings, message):
    head, job = eagle
    edit_config(head, **settings)
    with pytest.raises(Refusal, match=message):
        run(ROWS, *job, "dry_run=true")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"mask_hidden": torch.zeros(3)}, "a weight mask_hidden, so it is a variant"),
        ({"d2t": torch.full((VOCABULARY,), 5)}, "d2t leads to tokens outside"),
        ({"d2t": torch.zeros(3)}, "needs a weight d2t"),
        ({"fc.weight": torch.zeros(72, 144)}, r"Cannot load speculation\.model.*fc\.weight has shape \(72, 144\)"),
    ],
)
def test_unsuited_weights_are_refused(run, eagle, weights, message):
    head, job = eagle
    edit_weights(head, lambda tensors: tensors | weights)
    with pytest.raises(Refusal, match=message):
        run(ROWS, *job)


@slow_on("torch", "mlx", default=["cpu"])
def test_a_head_that_overflows_fails_no_row(hardware, saved, eagle):
    (model, _), (head, _) = saved("eagle", "qwen3"), eagle
    edit_weights(head, lambda tensors: tensors | {"fc.weight": tensors["fc.weight"] * torch.nan})
    engines = hardware.engine(model), hardware.engine(model, speculation={"method": "eagle", "model": str(head)})
    expected, found = ([row[0].generated for row in generate(engine, [[1, 2, 3], [4]], 8)] for engine in engines)
    assert found == expected
    assert engines[1].speculator.num_drafted


@pytest.mark.slow
def test_a_head_on_the_hub_is_fetched_only_to_run(run, eagle, tmp_path, monkeypatch):
    head, (model, *_) = eagle
    job = model, "speculation=eagle", "speculation.model=owner/name", "sampling.max_tokens=4"
    with serving(head, tmp_path / "hub", monkeypatch) as hub:
        run(ROWS, *job, "dry_run=true")
        assert hub.downloads == ["config.json"]
        assert run(ROWS, *job).metrics["draft_tokens"]


def test_a_divided_model_is_refused(run, eagle):
    with pytest.raises(Refusal, match=r"speculation=eagle runs on one device, and hardware\.tensor_parallel"):
        run(ROWS, *eagle[1], *Hardware("torch").overrides(), "hardware.tensor_parallel=2", "dry_run=true")
