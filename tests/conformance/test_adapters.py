"""LoRA against PEFT, on each backend."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from pipeline.errors import Refusal
from tests.support.checkpoints import reference_logprobs, reference_model, save_tiny
from tests.support.jobs import steady

EVERY = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CONFIGS = {
    "whole/lora": {"target_modules": EVERY, "r": 4, "lora_alpha": 6, "use_rslora": True},
    "part/lora": {
        "target_modules": ["v_proj", "up_proj"],
        "r": 3,
        "rank_pattern": {"up_proj": 5},
        "alpha_pattern": {r"1\.self_attn\.v_proj": 20},
    },
}
TEXT = "Every row starts with these words, and is long enough to be stored. "
ROWS = [{"text": TEXT + end, "lora": name} for end in ("One", "Two") for name in (*CONFIGS, None)]
SETTINGS = "sampling.logprobs=0", "scheduler.chunk_tokens=150"
BY_ROW = *SETTINGS, "model.adapter_column=lora"


def save_adapter(tiny, folder, seed=0, **config):
    from peft import LoraConfig, get_peft_model  # here, so that the files that import this one run without it

    torch.manual_seed(seed)
    get_peft_model(reference_model(tiny), LoraConfig(init_lora_weights=False, **config)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    from peft import PeftModel

    folder = tmp_path_factory.mktemp("adapters")
    models = {None: reference_model(tiny)}
    for name, config in CONFIGS.items():
        models[name] = PeftModel.from_pretrained(reference_model(tiny), save_adapter(tiny, folder / name, **config))
    return folder, models


@pytest.fixture(autouse=True)
def beside_the_dataset(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)


def test_rows_of_different_adapters_share_steps_and_match_peft(run, hardware, tiny, saved):
    result, tokenizer = run(ROWS, *BY_ROW, *hardware.overrides()), AutoTokenizer.from_pretrained(tiny)
    for row in result.table.to_pylist():
        chat = tokenizer.apply_chat_template([{"role": "user", "content": row["text"]}], add_generation_prompt=True)
        expected = reference_logprobs(saved[1][row["lora"]], chat["input_ids"], row["generated_tokens"]).max(-1)
        assert row["generated_tokens"] == expected.indices.tolist()
        assert row["logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-3)
    assert len({round(logprobs[0], 2) for logprobs in result.table["logprobs"].to_pylist()[:3]}) == 3
    assert result.metrics["prefill_tokens"] == result.metrics["prefill_tokens_optimal"] < result.metrics["input_tokens"]
    assert result.metrics["steps"] <= 7


@pytest.mark.parametrize(
    "job", [["model.precision=int8", *SETTINGS], ["dag=classify", "classify.choices=[ab,ac,b]"], ["dag=score"]]
)
def test_a_row_has_the_same_bits_alone_and_under_the_jobs_adapter(run, tmp_path, job):
    together = steady(run(ROWS, *job, "model.adapter_column=lora").table)
    alone = run(ROWS[:1], *job, f"model.adapter={tmp_path}/whole/lora", "cache.enabled=false", "hardware.threads=2")
    assert steady(alone.table).to_pylist()[0] == together.to_pylist()[0]


def test_speculation_and_a_follow_up_keep_the_adapter(run, tiny):
    job = *BY_ROW, "dag=draft_then_judge", "sampling.max_tokens=12"
    guessed = run(ROWS[:3], *job, "speculation=draft", f"speculation.model={tiny}")
    assert steady(guessed.table) == steady(run(ROWS[:3], *job, "cache.enabled=false").table)
    assert guessed.metrics["draft_tokens"] > 0
    assert min(guessed.table["judge_num_cached_tokens"].to_pylist()) > len(TEXT)


def test_c3_an_adapter_is_known_by_its_content(run, tiny, tmp_path):
    storage, kept = f"cache.storage={tmp_path}/store", f"output.path={tmp_path}/kept"
    before = run(ROWS, *BY_ROW, storage, kept)
    save_adapter(tiny, tmp_path / "part/lora", seed=1, **CONFIGS["part/lora"])
    after = run(ROWS, *BY_ROW, storage)
    assert steady(after.table) == steady(run(ROWS, *BY_ROW, "cache.enabled=false").table) != steady(before.table)
    assert [count > 0 for count in after.table["num_cached_tokens"].to_pylist()[:3]] == [True, False, True]
    with pytest.raises(Refusal, match="row 1, or its adapter"):
        run(ROWS, *BY_ROW, kept)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tiny, folder: shutil.rmtree(folder), "has no adapter_config.json"),
        (lambda tiny, folder: (folder / "adapter_model.safetensors").write_bytes(b"cut"), "cannot use the adapter"),
        (lambda tiny, folder: edit_config(folder, alpha_pattern=["q"]), "cannot use the adapter"),
        (lambda tiny, folder: edit_config(folder, target_modules=["v_proj"]), "target_modules leave out"),
        (lambda tiny, folder: edit_config(folder, use_dora=True), "use_dora is not supported"),
        (lambda tiny, folder: edit_config(folder, init_lora_weights="pissa"), "changes the base model"),
        (
            lambda tiny, folder: save_adapter(tiny, folder, target_modules=["q_proj"], modules_to_save=["norm"]),
            "it changes",
        ),
    ],
)
def test_a_bad_adapter_fails_its_rows_or_refuses_the_job(run, tiny, tmp_path, spoil, message):
    spoil(tiny, tmp_path / "part/lora")
    errors = run(ROWS[:3], *BY_ROW).table["error"].to_pylist()
    assert (errors[0], message in errors[1], errors[2]) == (None, True, None)
    with pytest.raises(Refusal, match=message):
        run(ROWS, f"model.adapter={tmp_path}/part/lora")


def test_an_adapter_of_another_model_is_refused(run, tmp_path):
    other = save_adapter(save_tiny(tmp_path / "wide", hidden_size=96), tmp_path / "other", target_modules=["q_proj"])
    with pytest.raises(Refusal, match="does not fit this model"):
        run(ROWS, f"model.adapter={other}")


def test_a_cell_starts_at_the_folder_of_its_own_table(run, tmp_path, write_rows):
    for shard in ("part", "whole"):
        write_rows([{"text": ROWS[0]["text"], "lora": "lora"}], f"{shard}/rows.jsonl")
    found = run(f"{tmp_path}/*/rows.jsonl", *BY_ROW).table["logprobs"].to_pylist()
    assert found == run(ROWS[1::-1], *BY_ROW).table["logprobs"].to_pylist()
