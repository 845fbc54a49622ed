"""Decode steps that are replayed give what eager ones do. With no GPU, a recording stands in for each graph."""

import gc
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from pipeline.backends.torch import backend as torch_backend
from pipeline.backends.torch.arrays import EagerStep, TorchArrays
from pipeline.backends.torch.graphs import buffers, runner, trial
from pipeline.backends.torch.graphs.capture import CudaCapture
from pipeline.backends.torch.graphs.padding import MAX_ROWS, bucket_of, only_decodes
from pipeline.backends.torch.trials import Trials
from pipeline.core.step import InputEmbeddings, Step
from pipeline.engine import cache_setup
from tests.conformance.test_adapters import save_adapter
from tests.support.checkpoints import save_tiny
from tests.support.draft_heads import save_mtp
from tests.support.engines import generate, random_tokens
from tests.support.hardware import Hardware, only, slow_on
from tests.support.hybrids import HYBRIDS, edit_weights, save_hybrid
from tests.support.launches import RecordedGraph
from tests.support.parity import save_named
from tests.support.triton_kernels import require_triton

# They reach new pages at different steps. One stops early, so the others move up and a padding row takes its place.
PROMPTS, LENGTHS = [random_tokens(length, length) for length in (3, 6, 22, 9)], [3, 5, 5, 5]
SMALL = {"num_hidden_layers": 1, "num_key_value_heads": 1}  # the interpreter is slow
GROUPS = {"scheduler": {"max_running": 4, "chunk_tokens": 40}, "cache": {"page_size": 4, "device_size": "1MiB"}}


@pytest.fixture(autouse=True)
def recordings(monkeypatch, request):
    """The kernels' own trials take long in the interpreter, and have their own tests."""
    if not request.node.get_closest_marker("cuda"):
        require_triton()
        fault = Trials.fault
        monkeypatch.setattr(Trials, "fault", lambda *given: fault(*given) if given[1] == runner.NAME else "")
        monkeypatch.setattr(torch_backend, "capture_on", lambda device: RecordedGraph.capture)
        monkeypatch.setattr(runner, "EAGER_STEPS", 0)
        monkeypatch.setattr("pipeline.backends.torch.triton_attention.PROCESSORS_OF_A_CPU", 1)  # fewer programs


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("one"), "qwen3", **SMALL)


def answers(engine, prompts=PROMPTS, lengths=LENGTHS):
    return [(output.token, output.logprob) for (row,) in generate(engine, prompts, lengths) for output in row.outputs]


def eager_engine(path):
    return Hardware("torch").engine(
        path, hardware={"cuda_graphs": False, "triton": False, "attention": "stock"}, **GROUPS
    )


def eager_answers(path, *given):
    return answers(eager_engine(path), *given)


def assert_replays_give_eager_answers(hardware, path):
    engine = hardware.engine(path, **GROUPS)
    graphs, lengths = engine.model.backend.graphs, [length + runner.EAGER_STEPS for length in LENGTHS]
    graphs.captures = graphs.replays = 0
    np.testing.assert_allclose(answers(engine, PROMPTS, lengths), eager_answers(path, PROMPTS, lengths), atol=2e-4)
    assert (graphs.captures, graphs.replays) == (1, 4)
    return engine


@only("torch triton", "cuda")
def test_a_step_is_recorded_and_replayed_on_the_next_steps_buffers(hardware, one_layer):
    assert_replays_give_eager_answers(hardware, one_layer)


@slow_on("torch triton", "cuda")
def test_experts_are_replayed(hardware, tmp_path):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": []}
    assert_replays_give_eager_answers(hardware, save_named("qwen3_moe", tmp_path, **SMALL, **experts))


@slow_on("torch triton", "cuda")
def test_recurrent_layers_are_replayed(hardware, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    assert_replays_give_eager_answers(hardware, save_hybrid("qwen3_5_text", tmp_path, **SMALL | layers | heads))


@slow_on("torch triton", "cuda")
def test_a_replayed_step_keeps_the_states_for_a_draft_head(hardware, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    path = save_mtp("qwen3_5_text", tmp_path, **SMALL | layers, linear_num_key_heads=1, linear_num_value_heads=2)
    kept = []
    for settings in ({}, {"cuda_graphs": False, "triton": False, "attention": "stock"}):
        on = Hardware("torch") if settings else hardware
        engine = on.engine(path, speculation={"method": "mtp"}, hardware=settings, **GROUPS)
        engine.speculator.propose = lambda *_: {}  # as in full steps
        generate(engine, PROMPTS[:3], 3 + runner.EAGER_STEPS)  # a padding row joins these
        slots = array("i", sorted(slot for node in engine.cache.tree.root.descendants() for slot in node.slots))
        kept.append(engine.model.tapped(Step(4, slots=slots)).cpu())
        assert settings or engine.model.backend.graphs.replays > 2
    np.testing.assert_allclose(*kept, atol=2e-3)


@slow_on("torch triton", "cuda")
def test_windows_with_pages_of_their_own_are_replayed(hardware, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_setup, "_window_pages", lambda *_: 40)
    path = save_named("qwen3 windows", tmp_path, **SMALL | {"num_hidden_layers": 2, "sliding_window": 7})
    assert assert_replays_give_eager_answers(hardware, path).cache.windows


@pytest.mark.parametrize(
    "hardware",
    [pytest.param("torch triton", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text small", "gpt_oss", "lfm2", "granitemoehybrid moe"])
def test_the_other_kinds_of_layer_are_replayed(hardware, name, tmp_path):
    assert_replays_give_eager_answers(hardware, (save_hybrid if name in HYBRIDS else save_named)(name, tmp_path))


@slow_on("torch triton", "cuda")
def test_graphs_do_not_outlive_their_caches(hardware, one_layer):
    engine, length = hardware.engine(one_layer, **GROUPS), 2 + runner.EAGER_STEPS
    answers(engine, PROMPTS[:1], length)
    engine.cache.evict_all()
    engine.model.allocate_cache(engine.cache.pool.capacity_tokens)
    given = PROMPTS[1:2], length
    np.testing.assert_allclose(answers(engine, *given), eager_answers(one_layer, *given), atol=2e-4)


@slow_on("torch triton", "cuda")
def test_a_replayed_row_whose_kv_is_not_finite_fails_alone(hardware, one_layer, tmp_path):
    lengths = [4 + runner.EAGER_STEPS] * 3
    rows = [row.generated for (row,) in generate(eager_engine(one_layer), PROMPTS[:3], lengths)]
    spoilt = rows[1][-2]
    assert [*chain(*PROMPTS[:3], *rows)].count(spoilt) == 1

    def overflowing(tensors):
        tensors["model.embed_tokens.weight"][spoilt] = torch.inf
        return tensors

    edit_weights(save_tiny(tmp_path, "qwen3", **SMALL), overflowing)
    found = generate(hardware.engine(tmp_path, **GROUPS), PROMPTS[:3], lengths)
    assert [bool(row.error) for (row,) in found] == [False, True, False]
    assert [found[0][0].generated, found[2][0].generated] == rows[::2]


@slow_on("torch triton", "cuda")
def test_a_job_with_an_adapter_is_replayed(run, hardware, one_layer, tmp_path, monkeypatch):
    adapter, replayed, seen = save_adapter(one_layer, tmp_path / "lora"), runner.DecodeGraphs._replayed, []
    monkeypatch.setattr(runner.DecodeGraphs, "_replayed", lambda *given: seen.append(given[1]) or replayed(*given))
    rows = [{"text": text} for text in ("a", "bc", "def")]
    given = f"model={one_layer}", f"model.adapter={adapter}", "prompt.chat=false", "sampling.max_tokens=6"
    found, expected = run(rows, *given, *hardware.overrides()), run(rows, *given, "cache.dtype=float32")
    assert found.table["generated_tokens"] == expected.table["generated_tokens"]
    assert any(graph.inputs.batch.step.adapters for graph in seen)


@only("cuda")
def test_a_graph_is_captured_while_another_thread_copies_to_the_gpu(hardware, one_layer):
    backend, x = hardware.engine(one_layer, **GROUPS).model.backend, torch.zeros(4, device="cuda")
    with ThreadPoolExecutor(1) as other:

        def work():
            x.add_(1)
            other.submit(lambda: backend.caches.stage((2, 2**22), lambda rows: rows.fill(1))[1].synchronize()).result()

        replay = torch_backend.capture_on(x.device)(work)
    replay()
    assert x.tolist() == [1] * 4


def test_two_models_capture_in_turn_and_with_no_garbage_collection(monkeypatch):
    for name in ("Stream", "stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    first, second = (CudaCapture(torch.device("cuda")) for _ in range(2))
    has_begun, seen = threading.Event(), []

    def later():
        has_begun.set()
        seen.append(gc.isenabled())

    with ThreadPoolExecutor(1) as other:

        def earlier():
            other.submit(second, later)
            seen.extend([has_begun.wait(0.05), gc.isenabled()])

        first(earlier)
    assert seen == [False] * 3 and gc.isenabled()


def replays_the_first_result(work):
    work()
    return lambda: None


def fails(work):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


@slow_on("torch triton")
@pytest.mark.parametrize(("capture", "fault"), [(fails, "not permitted"), (replays_the_first_result, "answers differ")])
def test_graphs_that_fail_their_trial_are_dropped(hardware, one_layer, capture, fault, monkeypatch, caplog):
    monkeypatch.setattr(torch_backend, "capture_on", lambda device: capture)
    engine = hardware.engine(one_layer, **GROUPS)
    assert "a CUDA graph cannot run" in caplog.text
    assert fault in engine.model.backend.trials.dropped[0].fault
    given = PROMPTS[:1], 3
    np.testing.assert_allclose(answers(engine, *given), eager_answers(one_layer, *given), atol=2e-4)


@slow_on("torch triton")
def test_a_capture_waits_for_its_size_to_recur_and_may_fail_then(hardware, one_layer, monkeypatch, caplog):
    monkeypatch.setattr(runner, "EAGER_STEPS", 2)
    engine = hardware.engine(one_layer, **GROUPS)
    engine.model.backend.graphs._capture = fails
    answers(engine, PROMPTS[:1], 3)
    assert not caplog.text
    given = PROMPTS[1:2], 4
    np.testing.assert_allclose(answers(engine, *given), eager_answers(one_layer, *given), atol=2e-4)
    assert caplog.text.count("a CUDA graph cannot run: CUDA error") == 1
    assert [outcome.name for outcome in engine.model.backend.trials.dropped] == [runner.NAME]


@only("torch")
def test_the_user_is_told_why_there_are_no_graphs(hardware, one_layer, multimodal, caplog):
    assert hardware.engine(one_layer, hardware={"cuda_graphs": False}).model.backend.graphs is None
    assert not caplog.text
    assert len(answers(hardware.engine(one_layer))) == sum(LENGTHS)
    assert f"hardware.cuda_graphs has no effect on {one_layer}, since its attention is not Triton's" in caplog.text
    hardware.engine(multimodal("whisper"))
    assert "only the built-in decoder" in caplog.text


@only("torch")
def test_a_job_that_does_not_decode_has_no_graphs_and_no_note(run, hardware, caplog):
    assert run([{"text": "Hello"}], "dag=score", *hardware.overrides()).table["perplexity"].null_count == 0
    assert "graph" not in caplog.text


def test_buckets_are_few_and_waste_little():
    buckets = {rows: bucket_of(rows) for rows in range(1, MAX_ROWS + 1)}
    assert len(set(buckets.values())) == 36
    assert all(rows <= bucket == buckets[bucket] < max(rows + 16, rows * 1.125) for rows, bucket in buckets.items())


def test_a_step_with_any_other_work_runs_eagerly():
    script, one = trial.script(3, 4), array("i", [0])
    step = script.decodes[0]
    assert only_decodes(step)
    assert only_decodes(replace(step, adapters={"a": [0, 1, 2]}))
    assert not only_decodes(script.prefill)
    for change in (
        {"copy_from": one, "copy_to": one},
        {"load_slots": one},
        {"embeddings": [InputEmbeddings(0, None, 0, 1)]},
        {"state_indexes": one},
        {"logits_indexes": array("i", [0, 1, 1])},  # two samples of one prompt
        {"table_starts": array("i", [0, 0, 2])},  # a draft token
        {"adapters": {"a": [0, 2]}},
    ):
        assert not only_decodes(replace(step, **change)), change


def test_uploads_keep_their_places_while_the_ragged_ones_change_length():
    xp = TorchArrays(torch.device("cpu"))
    static = buffers.StaticBuffers(xp)

    def sent(pages, *others):
        static.begin()
        with xp.uploading_to(static):
            tensors = [xp.upload_ragged(pages), *map(xp.upload, others)]
        return static.send(), tensors

    flags, grid = np.array([True, False, True]), np.arange(6.0).reshape(2, 3)
    layout, (pages, *captured) = sent(np.arange(3), flags, grid)
    assert sent(np.arange(5, 9), ~flags, grid[::-1])[0] == layout
    assert [pages[:4].tolist(), *map(torch.Tensor.tolist, captured)] == [
        [5, 6, 7, 8],
        [0, 1, 0],
        [[3, 4, 5], [0, 1, 2]],
    ]
    assert sent(np.arange(3), flags, grid.T)[0] != layout
    with pytest.raises(EagerStep):
        sent(np.arange(buffers.BUFFER_BYTES))
    assert xp.upload(grid).data_ptr() == grid.ctypes.data
