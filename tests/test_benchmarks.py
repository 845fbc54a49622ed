"""The benchmarks run. No test looks at a time."""

import importlib
import io
import re
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import pipeline
from benchmarks.random_model import random_llama, random_shaped
from benchmarks.speech import word_error_rate
from benchmarks.workloads import MODEL, Workload, chosen_workloads
from tests.support.gguf_files import gguf_contents, save_gguf, write_gguf
from tests.support.hybrids import DELTA
from tests.support.media import picture
from tests.support.tools import tool

pytestmark = pytest.mark.slow


def as_command(name, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.PIPE, text=True).stdout


def benchmark(name, *arguments):
    """In this process, and so are its jobs, which would each spend seconds on imports."""

    def measure(workload, *overrides, hardware="cpu"):
        with tempfile.TemporaryDirectory() as folder:
            return pipeline.run(overrides=[*workload.overrides(hardware), *overrides, f"output.path={folder}"]).metrics

    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as printed:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr(Workload, "measure", measure)
        importlib.import_module(f"benchmarks.{name}").main()
    return printed.getvalue()


@pytest.fixture
def small(tiny, write_rows):
    path = write_rows([{"messages": [{"role": "user", "content": text}]} for text in ("one", "only two")])
    return "--workloads", path.parent, "--only", "rows:6", "--model", tiny


def test_generated_workloads_have_the_sharing_of_their_shape():
    (docqa,) = chosen_workloads(Namespace(workloads=None, only=["docqa"], rows=None))
    metrics = pipeline.run(overrides=[*docqa.overrides(), "model=smollm2_135m", "dry_run=true"]).metrics
    assert metrics["input_tokens"] == pytest.approx(38_000, rel=0.05)
    assert metrics["prefill_tokens_optimal"] == pytest.approx(9_100, rel=0.05)


def test_compare(small, tmp_path):
    contenders = ["--contenders", "prefold:int8", "transformers:float32"]
    printed = as_command("compare", *small, *contenders, "--rounds", 1, "--chart", tmp_path / "chart.svg")
    assert re.search(r"\| prefold:int8 against transformers:float32 \| [\d.]+ \| [\d.]+ \|", printed)
    assert "prefold:int8" in (tmp_path / "chart.svg").read_text()


def test_report_memory(run):
    result = run([{"text": "x", "label": "a"}], "dag=classify", "classify.choices=[a,b]", "evaluate.gold=label")
    assert "2 jobs of 100 rows" in benchmark("report_memory", result.path, "--rows", 100)


def test_long_texts(tiny, monkeypatch):
    monkeypatch.setattr("benchmarks.long_texts.run_command", lambda arguments: pipeline.run(overrides=arguments))
    printed = benchmark("long_texts", "--documents", 2, "--paragraphs", 2, "--model", tiny)
    assert re.findall(r"^\| (\w+) \| 2 \|", printed, re.MULTILINE) == ["map_reduce", "embed_chunks"]


def test_compare_with_mlx_lm(small):
    contenders = ["--contenders", "prefold:full", "mlx_lm:shared-prefix"]
    printed = benchmark("compare", *small, *contenders, "--hardware", "mlx", "--rounds", 1)
    assert re.search(r"\| prefold:full against mlx_lm:shared-prefix \| [\d.]+ \| [\d.]+ \|", printed)


def test_a_random_model_runs_the_same_first_rows_as_the_peers(tmp_path):
    model = random_llama("1x64", MODEL, tmp_path)
    (math,) = chosen_workloads(Namespace(workloads=None, only=["math:1"], rows=3))
    metrics = pipeline.run(overrides=[*math.overrides(), f"model={model}", f"output.path={tmp_path / 'out'}"]).metrics
    prompts = math.prompts(AutoTokenizer.from_pretrained(model))
    assert metrics["rows"] == len(prompts) == 3
    assert metrics["input_tokens"] == sum(map(len, prompts))


def test_quality_ranks_the_precisions(small):
    printed = benchmark("quality", *small)
    assert "| rows | identical |" in printed
    full, _, int8, int4 = map(float, re.findall(r"\| (?:full|int\d+) \| (\S+) \|", printed))
    assert full < 1e-4 < int8 < int4


def test_attention():
    table = benchmark("attention", "--models", "SmolLM2-135M", "--layers", 1, "--rounds", 1)
    assert len(re.findall(r"\| SmolLM2-135M, [\w, ]+ (?:\| [\d.]+ ){3}\|", table)) == 4


def test_kernels_and_resources(small, monkeypatch):
    monkeypatch.setattr("benchmarks.kernels.MIN_WEIGHTS", 1)
    monkeypatch.setattr("benchmarks.kernels.MIXTURES", {"tiny": (64, 32, 4, 2)})
    monkeypatch.setattr("benchmarks.kernels.rate", lambda work: work())
    assert benchmark("kernels", "--models", "135M", "--precisions", "int8", "--layouts", "Q4_K").count("%") == 13
    printed = benchmark("resources", *small, "--rounds", 1)
    share, speedup, projected = map(float, printed.splitlines()[2].split("|")[4:7])
    assert 0 < share < 100 and 1 <= speedup < 16 and projected >= int(share)
    assert "One row of rows decodes at" in printed


def test_the_estimate_is_held_against_a_run(small):
    printed = benchmark("estimate", *small, "--rounds", 1)
    assert re.search(r"^\| rows \| \d+ of \d+ \|.* [+-]\d+% \| ([\d,]+), \1 \|", printed, re.MULTILINE)


def test_media_makes_every_picture_distinct(multimodal, write_rows, tmp_path, capsys):
    picture().save(tmp_path / "one.png")
    path = write_rows([{"image": "one.png", "prompt": text} for text in ("What?", "And where?", "Why?", "How?")])
    cases = ["--only", "distinct", "memory", "--rounds", 1, "--rows", 3, "--pictures", 5]
    printed = benchmark("media", "--workload", path, "--model", multimodal("idefics3"), *cases)
    assert "prefold:int8 encoded 3 pictures" in capsys.readouterr().err
    assert "| prefold:full against transformers:float32 |" in printed
    assert re.findall(r"\| (\d+) \| (\d+) \|", printed) == [("5", "5")]  # media_encoded


def test_preprocessing(multimodal, monkeypatch):
    monkeypatch.setattr("benchmarks.preprocessing.SIZES", [(80, 60)])
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    printed = benchmark("preprocessing", "--model", multimodal("idefics3"), "--rounds", 1)
    assert re.findall(r"^\| 80 x 60 \| (\d) (?:\| [\d.]+ ){3}\| Not run \|$", printed, re.MULTILINE) == ["1", "5"]


def test_speech():
    printed = benchmark("speech", "--model", "openai/whisper-tiny", "--clips", 1, "--precisions", "int8", "--rounds", 1)
    tokens, errors = re.search(r"\| prefold:int8 \| [\d.]+ \| 1.00 \| (\d+) \| ([\d.]+)% \|", printed).groups()
    assert int(tokens) > 50 and float(errors) < 40


def test_the_word_error_rate_counts_words_that_are_changed_lost_and_added():
    heard = ["one, Two three four.", "one too three four", "two three", "one two three four five", ""]
    assert [word_error_rate("One two three four", text) for text in heard] == [0, 0.25, 0.5, 0.25, 1]


def test_cache_and_classify(small, tiny, tmp_path):
    printed = benchmark("cache", *small, "--rounds", 1, "--documents", 1, "--words", 100)
    assert len(re.findall(r"^\| (?:From storage|Storage) \| \d", printed, re.MULTILINE)) == 3
    (tmp_path / "labels.txt").write_text("yes\nno")
    printed = benchmark("classify", tmp_path / "rows.jsonl", tmp_path / "labels.txt", "--model", tiny, "--rounds", 1)
    assert re.search(r"\| exact \| [\d.]+ \| (\d+) \| \1 \|", printed)
    assert re.search(r"\| best \| [\d.]+ \| (\d+) \| \1 \| 100.0%", printed)


def test_the_latent_write():
    assert (
        len(re.findall(r"^\| b?float\d+ \| 4,096 \|", benchmark("latent_write", "--tokens", 4096, "--rounds", 1), re.M))
        == 2
    )


def test_the_general_route_takes_far_less_than_float32_would(tiny, monkeypatch):
    from benchmarks.general_route import LEAST, SHAPES, measure

    monkeypatch.setattr("benchmarks.general_route.TOKENIZER", tiny)
    short = ["dataset.limit=1", "sampling.max_tokens=1", "hardware.threads=1"]
    (_, least), (size, metrics) = (measure(*shape, short) for shape in (LEAST, SHAPES["MoE"]))
    assert metrics["route"] == "general"
    assert metrics["peak_memory_bytes"] - least["peak_memory_bytes"] < 1.5 * size


def test_update(tiny, monkeypatch):
    monkeypatch.setattr("benchmarks.update.run_command", lambda arguments: pipeline.run(overrides=arguments))
    computed = re.search(r"^\| 500 \| (\d+) \|", benchmark("update", "--rows", 500, "--model", tiny), re.MULTILINE)
    assert 0 < int(computed[1]) < 15


def test_samples():
    assert len(re.findall(r"^\| \d+ \|", benchmark("samples", "--shrink", 100), re.MULTILINE)) == 2


def test_draft_heads():
    printed = benchmark("speculation", "--heads", "mtp", "eagle", "--small")
    rows = [line for line in printed.splitlines() if "| small |" in line]
    assert len(rows) == 2
    assert all(row.endswith("| 0 |") for row in rows)  # the steps were full


def test_speculation(small):
    printed = benchmark("speculation", *small, "--rounds", 1, "--methods", "ngram")
    assert re.search(r"\| rows \| ngram \| [\d.]+ \|", printed)


def test_large_rows(tiny):
    printed = benchmark("large_rows", "--rows", 2, "--model", tiny)
    assert len(re.findall(r"\| [\w.-]+ \| [\d,]+ \|", printed)) == 5


def favour_quotes(input_ids, scores):
    scores[0, [1, 25, 90, 92]] += 100  # the bytes of ":{}
    return scores


def test_schemas_counts_the_replies_that_hold_the_answer(tiny, write_rows):
    question = [{"role": "user", "content": "What?"}]
    path = write_rows([{"messages": question, "answer": answer} for answer in ("answer", "never written")])
    closing = f"sampling.processors=[{__name__}.favour_quotes]"
    assert benchmark("schemas", path, f"model={tiny}", closing).count("| 1 of 2 | 0 |") == 3


def test_masks_are_timed_beside_llguidance(tiny, write_rows):
    path = write_rows([{"schema": schema} for schema in ('{"type": "object"}', '{"type": "number"}', "false")])
    assert re.search(r"\| 2 (\| [\d.]+ ){3}\|$", benchmark("masks", path, tiny, "--rows", 8, "--steps", 6).strip())


def test_hybrid(small, tiny, tmp_path):
    shape = DELTA | {"model_type": "qwen3_5_text", "num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 32}
    models = "--dense", tiny, "--hybrid", random_shaped(shape | {"vocab_size": 49152}, MODEL, tmp_path / "hybrid")
    printed = benchmark("hybrid", *small[:-2], *models, "--rounds", 1)
    assert re.findall(r"\| rows \| (\w+) (?:\| [\d.]+ ){3}\| 1\.\d+ \|", printed) == ["full", "int8"]


def test_compare_with_llama_cpp(small, tmp_path):
    metadata, arrays = gguf_contents(random_llama("1x64", MODEL, tmp_path))
    arrays["output_norm.weight"][:] = 0  # or it writes stray bytes, on which some versions of the server fail
    quantised = write_gguf(tmp_path / "Q8_0.gguf", metadata, arrays, "Q8_0")
    peer = "--llama-server", tool("llama-server"), "--contenders", "prefold:int8", "llama_cpp:server"
    printed = benchmark("compare", *small[:-2], "--model", quantised, *peer, "--rounds", 1)
    assert re.search(r"\| prefold:int8 against llama_cpp:server \| [\d.]+ \| [\d.]+ \|", printed)


def test_the_memory_and_quality_of_a_quantised_file(small, tiny, tmp_path):
    quantised = save_gguf(tiny, tmp_path / "Q8_0.gguf", "Q8_0")
    printed = benchmark("quantised_memory", quantised, *small[:-2])
    assert re.findall(r"\| rows \| (\w+) (?:\| [\d,.]+ ){4}\|", printed) == ["full", "int8"]
    printed = benchmark("quality", *small, "--quantised", quantised)
    unrounded, rounded = map(float, re.findall(r"\.gguf, \w+ \| (\S+) \|", printed))
    assert 0 < unrounded < rounded < 1


def test_search_finds_each_question_s_passage(write_rows):
    texts = {"Cats purr when they are content.": "Why does a cat purr?", "Paris lies on the Seine.": "Where is Paris?"}
    rows = [{"messages": [{"role": "user", "content": f"{text}\n\nQuestion: {texts[text]}"}]} for text in texts]
    assert benchmark("search", write_rows(rows)).count("first for 2 of 2") == 3


def test_embed():
    table = benchmark("embed", "--rows", 2, "--only", "math", "--rounds", 1, "--precisions", "full", "int8")
    assert re.search(r"\| Prefold, `int8` \|.*\| 0\.999\d+ \|", table)


def test_host(monkeypatch):
    monkeypatch.setattr("benchmarks.host.TIERS", {"None": {"host_size": 0}, "Default": {}})
    monkeypatch.setattr("benchmarks.host.DOCUMENT_TOKENS", 100)
    printed = benchmark("host", "--rows", 5, "--steps", 3, "--documents", 48, "--rounds", 1, "--gpu", "L4")
    assert len(re.findall(r"^\| (Greedy|Top-p) \|", printed, re.MULTILINE)) == 4
    unused, returning = re.findall(r"^\| Default \|.* ([\d,]+) \|$", printed, re.MULTILINE)
    assert (unused, returning != "0") == ("0", True)
