"""What a decode step launches on CUDA at Qwen3-8B's shapes. Its tensors have no memory, and its kernels do not run."""

import shutil
from array import array
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from pipeline.backends.torch.trials import Trials
from pipeline.config.validate import validate
from pipeline.core.masks import packed
from pipeline.core.step import Biases, SamplingMetadata, Step
from pipeline.engine.model_loader import open_model
from pipeline.models.decoder import Decoder
from tests.support.hardware import Hardware
from tests.support.hybrids import edit_config
from tests.support.launches import Launches
from tests.support.triton_kernels import interpreted

QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
ROWS, PAGE, LAYERS = 1024, 16, 3
GREEDY, MASK = SamplingMetadata(0, 0, 1, 0, 1), packed([True] * QWEN3_8B["vocab_size"])


class Shapes:
    """Stands in for a checkpoint's weights."""

    def __contains__(self, name):
        return True

    def get(self, name, *shape):
        return torch.empty(shape, device="meta")

    def matrices(self, module, rows, inputs):
        return [self.get(module, count, inputs) for count in rows]

    matrix = get


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("shapes") / "model")
    edit_config(folder, **QWEN3_8B, architectures=["Qwen3ForCausalLM"], num_hidden_layers=LAYERS)
    options = validate({"model": {"path": str(folder)}, **Hardware("torch").groups("bfloat16")})
    with (
        interpreted(),
        patch("triton.runtime.JITFunction.run", lambda *arguments, **keywords: None),
        patch.object(Trials, "fault", return_value=""),
    ):
        checkpoint, backend = open_model(options)
        backend.ops.xp.device, backend.ops.xp.download = torch.device("meta"), lambda arrays: None
        decoder = Decoder(checkpoint.architecture, Shapes(), backend)
        decoder.allocate_cache(2**26)
        backend.sampler.expect(QWEN3_8B["vocab_size"], None)
        yield decoder


def decode_step(context, shared=0):
    step, pages = Step(PAGE, logits_indexes=array("i", range(ROWS))), context // PAGE + 1
    common = array("i", range(shared // PAGE))
    for row in range(ROWS):
        step.table_starts.append(len(step.pages))
        step.pages += common + array("i", range(row * pages + len(common), (row + 1) * pages))
        step.tokens.append(row)
        step.positions.append(context)
        step.slots.append(step.pages[-1] * PAGE + context % PAGE)
    return step


def forward_pass(model, step):
    with model.backend.active():
        inputs = model.prepare(step, model.backend.sampler.input_tokens(step))
        with (launches := Launches()).watching():
            x = model.forward(inputs)
    return launches, inputs.batch, x


def test_a_layer_is_at_most_12_launches_whatever_the_context_and_none_copies_kv(model):
    passes = [forward_pass(model, decode_step(*sizes))[0] for sizes in [(20, 0), (700, 512), (8000, 0)]]
    embedding, *layers = (call.name for call in passes[0].launched)
    assert embedding == "index"
    assert layers == layers[: len(layers) // LAYERS] * LAYERS
    assert 0 < len(layers) <= 12 * LAYERS

    # Nothing that is made grows with the context, and only our kernels are given the pools.
    made = [[(call.name, [tensor.shape for tensor in call.outputs]) for call in one.calls] for one in passes]
    assert made[0] == made[1] == made[2]
    pools = [cache.rows.untyped_storage() for cache in model._caches]
    readers = [call for call in passes[2].calls if any(tensor.untyped_storage() in pools for tensor in call.inputs)]
    assert [call.result for call in readers] == [None] * 2 * LAYERS


@pytest.mark.parametrize(
    ("metadata", "top_logprobs"),
    [
        (GREEDY, None),
        (SamplingMetadata(0.8, 0, 0.9, 0, 1), None),
        (SamplingMetadata(0.8, 40, 0.9, 0.05, 1.2, [1, 2], MASK, biases=Biases(array("i", [3]), array("d", [1]))), 5),
    ],
    ids=["greedy", "top-p", "everything"],
)
def test_sampling_is_at_most_10_launches_and_sorts_nothing(model, metadata, top_logprobs):
    """With the last norm, the head's product and the uploads."""
    step = replace(decode_step(20), sampling=[metadata] * ROWS, top_logprobs=top_logprobs)
    _, batch, x = forward_pass(model, step)
    with model.backend.active(), (launches := Launches()).watching():
        model._submit(batch, x)
    names = [call.name for call in launches.launched]
    assert "mm" in names
    assert len(names) <= 10, names
    assert not {"sort", "argsort", "topk"} & set(names)
