"""Whole jobs, from a file to a table, on each backend."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from pipeline.errors import Refusal
from tests.support.hardware import DEVICES, only

ROWS = [
    {"text": f"Read this long instruction with care. Passage {passage}, of some length. Question {question}?"}
    for question in range(4)
    for passage in ("one", "two", "three")
]
ANSWERS = ["generated_tokens", "generated_text", "finish_reason", "error"]


@pytest.fixture
def spoilt(tiny, tmp_path):
    """A model whose embedding of # is NaN."""
    path = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(path / "model.safetensors")
    weights["model.embed_tokens.weight"][AutoTokenizer.from_pretrained(tiny).encode("#")] = float("nan")
    save_file(weights, path / "model.safetensors")
    return path


@pytest.mark.parametrize("chunk_tokens", [16, 2048])
def test_the_table_is_the_same_everywhere_and_prefill_is_optimal(run, hardware, chunk_tokens):
    settings = "sampling.max_tokens=9", "sampling.logprobs=0", "cache.dtype=float32"
    result = run(ROWS, *settings, *hardware.overrides(), f"scheduler.chunk_tokens={chunk_tokens}")
    expected = run(ROWS, *settings).table
    assert result.table.select(ANSWERS) == expected.select(ANSWERS)
    for found, wanted in zip(result.table["logprobs"].to_pylist(), expected["logprobs"].to_pylist(), strict=True):
        assert found == pytest.approx(wanted, abs=1e-3)
    assert result.metrics["prefill_tokens"] == result.metrics["prefill_tokens_optimal"]


def test_a_row_that_stops_keeps_no_token_of_the_step_that_was_already_running(run, hardware):
    settings = "sampling.max_tokens=40", "sampling.stop=[a,e,i,o,u,1,2,3]", "cache.dtype=float32"
    table = run(ROWS, *settings, *hardware.overrides(), "scheduler.max_running=5").table
    assert table.select(ANSWERS) == run(ROWS, *settings).table.select(ANSWERS)
    assert len(set(table["num_generated_tokens"].to_pylist())) > 3


@only(*DEVICES)
def test_the_same_command_gives_the_same_bits(run, hardware):
    settings = *hardware.overrides("bfloat16"), "sampling.temperature=1", "sampling.logprobs=0", "sampling.n=2"
    first, second = (run(ROWS, *settings).table.select([*ANSWERS, "logprobs"]) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    "settings", [[], ["sampling.temperature=1"], ["scheduler.max_running=1", "cache.page_size=64"]]
)
def test_non_finite_numbers_fail_the_rows_that_read_them_and_no_other(run, hardware, spoilt, settings):
    rows = [{"text": f"They all have the same start: {end}"} for end in ("a", "# one", "# two", "b")]
    for cache in ("true", "false"):  # without it, later rows take the spoilt pages
        table = run(rows, *hardware.overrides(), f"model={spoilt}", *settings, f"cache.enabled={cache}").table
        assert table["finish_reason"].to_pylist() == ["length", "error", "error", "length"]
        assert "prefill: the model's logits are not finite" in table["error"][1].as_py()
    sound = run(rows, *hardware.overrides(), *settings).table
    assert table["generated_tokens"].take([0, 3]) == sound["generated_tokens"].take([0, 3])


@only("cpu", "mlx", "metal")
def test_rounding_hides_no_non_finite_number(run, hardware, spoilt):
    table = run([{"text": "a"}, {"text": "#"}], *hardware.overrides(), f"model={spoilt}", "model.precision=int8").table
    assert table["finish_reason"].to_pylist() == ["length", "error"]


@only(*DEVICES)
def test_the_backend_and_its_number_type_are_part_of_the_job(run, hardware, tmp_path):
    folder = f"output.path={tmp_path}/kept"
    result = run(ROWS, *hardware.overrides("float16"), folder)
    assert json.loads(Path(result.path, "job.json").read_text())["config"]["hardware"]["dtype"] == "float16"
    assert result.metrics["backend"] in ("mlx", "torch")
    assert "float16" in result.metrics["device"]
    with pytest.raises(Refusal, match=r"hardware\.dtype"):
        run(ROWS, *hardware.overrides("float32"), folder)
    with pytest.raises(Refusal, match="hardware"):
        run(ROWS, folder)
