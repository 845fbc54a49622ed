"""Whole models with quantised weights on the torch backend."""

import os
import subprocess
import sys
from contextlib import closing

import gguf
import pyarrow.parquet as pq
import pytest
import torch

from pipeline.errors import Refusal
from tests.support.engines import generate
from tests.support.gguf_files import TYPES, WIDTHS, save_gguf
from tests.support.hardware import only, slow_on
from tests.support.hybrids import edit_weights
from tests.support.parity import PROMPTS, logprob_errors, save_named
from tests.support.torch_operations import WAITING, TorchOperations
from tests.support.triton_kernels import require_triton


def kind_of(name):
    """The values of attention, and the MLP's gate, differ from the matrices that they are fused with."""
    return "Q8_0" if "attn_v" in name or "v_proj" in name else "Q5_1" if "gate" in name else "Q4_0"


def dequantised(name, tensor):
    if tensor.dim() < 2:
        return tensor
    kind = TYPES[kind_of(name)]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A GGUF file, and a checkpoint of the same numbers."""
    settings = WIDTHS | {"tie_word_embeddings": True, "num_hidden_layers": 2}
    folder = save_named("llama biases", tmp_path_factory.mktemp("llama"), **settings)
    file = save_gguf(folder, tmp_path_factory.mktemp("gguf") / "model.gguf", kind_of)
    edit_weights(folder, lambda tensors: {name: dequantised(name, tensor) for name, tensor in tensors.items()})
    return file, folder


@only("torch", "cuda")
def test_a_file_of_mixed_types_matches_transformers(hardware, files, caplog):
    engine = hardware.engine(files[0])
    assert logprob_errors(engine, files[1], tokens=3).max() < 1e-3
    assert engine.model.embedding is engine.model.head.parts[0]
    assert "Triton" not in caplog.text


@slow_on("torch", "cuda")
def test_two_ranks_each_hold_half_of_the_codes(hardware, files):
    if hardware.name == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with closing(hardware.engine(files[0], hardware={"tensor_parallel": 2})) as engine:
        assert logprob_errors(engine, files[1], tokens=3).max() < 1e-3
        assert engine.model.layers[0].mixer.output.parts[0].products.blocks.codes.shape == (96, 6 * 32 // 2 // 2)


@only("torch", "cuda")
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantised_checkpoint_is_not_rounded_again(hardware, files, precision):
    with pytest.raises(Refusal, match=r"already quantised\. Leave model\.precision out\.$"):
        hardware.engine(files[0], model={"precision": precision})


@only("torch")
def test_a_step_with_rounded_experts_reads_nothing_back(hardware, tmp_path):
    path = save_named("qwen3_moe", tmp_path)
    engine = hardware.engine(path, model={"precision": "int8"})
    assert 1e-3 < logprob_errors(engine, path, PROMPTS[:2], tokens=2).mean() < 0.1
    with TorchOperations() as recorder:
        generate(engine, [[1, 2, 3]], 2)
    assert recorder.counts["searchsorted"] and not WAITING & set(recorder.counts)


@pytest.mark.slow
@only("torch")
def test_a_job_runs_in_tritons_interpreter(hardware, run, write_rows, tmp_path):
    require_triton()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    model, rows = (
        save_named("llama tied", tmp_path / "model", num_hidden_layers=1, **sizes),
        write_rows([{"text": "a"}]),
    )
    job = [f"model={model}", "model.precision=int4", "sampling.max_tokens=2", "sampling.logprobs=0"]
    job += hardware.overrides("float16")
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", f"dataset={rows}", f"output.path={tmp_path}/out"]
    done = subprocess.run([*command, *job], env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "torch.kernels.products" in done.stderr and "cannot run" not in done.stderr
    found, expected = pq.read_table(tmp_path / "out" / "data.parquet"), run(rows, *job).table
    assert found["logprobs"][0].as_py() == pytest.approx(expected["logprobs"][0].as_py(), abs=0.02)
