"""MLX's fast paths: the thread that launches steps, views of one gather, compiled kernels, and their trials."""

import io
import random
import re
import threading
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from pipeline.backends.device.queries import Queries
from pipeline.backends.mlx import kernels
from pipeline.backends.mlx.stream import StepStream
from pipeline.backends.mlx.trials import random_array
from pipeline.backends.specs import Attention, KvCacheSpec
from pipeline.core.options import SamplingOptions
from tests.support.engines import NO_STOP, add_generate, generate, random_tokens
from tests.support.hardware import MLX, only, slow_on
from tests.support.hybrids import save_hybrid
from tests.support.parity import PROMPTS, largest_error, logprob_errors, save_named

PAGE_SIZE = 8
PLAIN = Attention(4, KvCacheSpec(2, 8))


def tokens(rows):
    return [sample.generated for (sample,) in rows]


def with_trials(engine, compiled=False):
    """As on a GPU."""
    backend = engine.model.backend
    backend.trials.are_needed = True
    backend.ops.xp.fused.is_on |= compiled
    return engine


@only(*MLX)
def test_the_next_step_is_built_while_async_eval_blocks(hardware, tiny, monkeypatch):
    expected, engine = generate(hardware.engine(tiny), PROMPTS[:1], 3), hardware.engine(tiny)
    generate(engine, [[1]], 1)
    may_go_on, async_eval, ended = threading.Event(), mx.async_eval, []
    monkeypatch.setattr(mx, "async_eval", lambda *arrays: (may_go_on.wait(20), async_eval(*arrays), ended.append(1)))
    run, ended_when_built = engine.model.run, []

    def watched(step):
        outputs = run(step)
        ended_when_built.append(len(ended))
        if len(ended_when_built) == 2:
            may_go_on.set()
        return outputs

    engine.model.run = watched
    assert tokens(generate(engine, PROMPTS[:1], 3)) == tokens(expected)
    assert ended_when_built[:2] == [0, 0]


@only(*MLX)
def test_nothing_else_evaluates_while_a_step_runs(hardware, tmp_path, monkeypatch):
    """The host tier reads keys and states between steps, and each pool's growth is waited for."""
    monkeypatch.setattr("pipeline.backends.mlx.caches.LARGE_POOL_BYTES", 0)
    engine = hardware.engine(save_hybrid("lfm2", tmp_path), cache={"host_size": "8MiB"}, scheduler={"max_running": 2})
    stream, evaluate, were_idle = engine.model.backend._stream, mx.eval, []

    def watched(*arrays):
        were_idle.append(not stream._last or stream._last.done())
        evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", watched)
    generate(engine, [[*random_tokens(70, row // 2), row] for row in range(6)], 3)
    assert len(were_idle) > 2 and all(were_idle)


@only(*MLX)
def test_the_steps_after_a_failed_one_fail_too(hardware, tiny, monkeypatch):
    engine, async_eval = hardware.engine(tiny), mx.async_eval
    generate(engine, [[1]], 1)

    def fail_once(*arrays):
        monkeypatch.setattr(mx, "async_eval", async_eval)
        raise RuntimeError("[metal::malloc] Attempting to allocate too much")

    monkeypatch.setattr(mx, "async_eval", fail_once)
    add_generate(engine, PROMPTS[0], SamplingOptions(), NO_STOP)
    for outputs in [engine.model.run(engine.scheduler.schedule()) for _ in range(2)]:
        with pytest.raises(MemoryError):
            outputs()


def step_of(rows):
    """Each row is its group, the keys that the group shares, its own keys, and how many of those are queries."""
    positions, tables, pages, free = [], [], [], 1200
    for group, shared, own, count in rows:
        common, length = shared // PAGE_SIZE, -(-(shared + own) // PAGE_SIZE)
        positions += range(shared + own - count, shared + own)
        tables += [len(pages)] * count
        pages += [*range(200 * group, 200 * group + common), *range(free, free := free + length - common)]
    return Queries(np.array(positions), np.array(tables), np.array(pages), PAGE_SIZE, np.array(positions))


@pytest.fixture
def arrays(hardware, tiny):
    backend = hardware.engine(tiny).model.backend
    with backend.active():
        yield backend.ops.xp


@only(*MLX)
@pytest.mark.parametrize("reach", [{}, {"window": 50}, {"chunk": 300}], ids=["full", "window", "chunk"])
def test_views_give_the_plain_kernels_answer(arrays, reach):
    attention, numbers, kinds = Attention(4, KvCacheSpec(2, 8), **reach), np.random.default_rng(0), Counter()
    pool, sinks = random_array(numbers, (20_000, 4, 8), mx.float32), random_array(numbers, (4,), mx.float32)
    for seed in range(5):
        rng = random.Random(seed)
        # Prompts that pair, over prefixes of two lengths, with a long one between; and then rows of every kind.
        pairs = [
            (3 + (shared > 128), shared, own, own) for shared in (128, 136) for own in rng.sample(range(64, 76), 2)
        ]
        rows = [*pairs[:2], (5, 0, 290, 290), *pairs[2:]] if seed < 2 else []
        for group in range(rng.randint(1, 3)):
            shared = rng.choice([0, 136, 176])
            for own in rng.choices([3, 60, 75, 280, 500], [2, 4, 4, 2, 1], k=rng.randint(1, 6)):
                rows.append((group, shared, own, rng.choice([1, own, own])))
        step = step_of(rows)
        queries = 2 * random_array(numbers, (len(step.positions), 4, 8), mx.float32)
        views, plain = kernels.ViewKernel(arrays), kernels.PlainKernel(arrays)
        plan = views.plan(step, attention, True)
        kinds.update((len(gather.views) > 1, isinstance(gather.views[0].mask, str)) for gather in plan.gathers)
        expected = plain.attend(pool, queries, plain.plan(step, attention, True), sinks)
        assert np.array(abs(views.attend(pool, queries, plan, sinks) - expected)).max() < 2e-5
    assert len(kinds) == (3 if "window" in reach else 4)  # a window lets no rows share


@only(*MLX)
@pytest.mark.parametrize(
    ("rows", "most"),
    [
        ([(0, 0, 2048, 2048)], 1),
        ([(0, 1344, 62, 62)] * 30, 5),
        ([(0, 1344, 100, 1)] * 64, 2),
        ([(0, 544, 16, 1)] * 64, 1),
    ],
    ids=["long prompt", "prompts", "long answers", "short answers"],
)
def test_how_often_a_prefix_is_gathered(arrays, rows, most):
    plan = kernels.ViewKernel(arrays).plan(step_of(rows), PLAIN, True)
    fifth_slot = (5 if rows[0][1] else 1200 * PAGE_SIZE + 5) * 2 * PLAIN.cache.kv_heads
    assert sum((gather.keys == fifth_slot).sum().item() for gather in plan.gathers) == most


@slow_on(*MLX)
def test_a_long_prompt_has_the_built_in_window_and_sinks(hardware, tmp_path, monkeypatch):
    path, attend, calls = save_named("gpt_oss", tmp_path), mx.fast.scaled_dot_product_attention, []
    monkeypatch.setattr(
        mx.fast, "scaled_dot_product_attention", lambda *given, **named: calls.append(named) or attend(*given, **named)
    )
    assert max(logprob_errors(hardware.engine(path), path, [random_tokens(300, 0)], 2)) < 5e-4
    assert any(call["window_size"] > 0 and call["sinks"] is not None for call in calls)
    assert hardware.name == "metal" or all(isinstance(call["mask"], str) for call in calls)  # its trials have masks


@pytest.mark.parametrize(
    ("hardware", "name"),
    [
        pytest.param("mlx", "qwen3_5_text", marks=pytest.mark.slow),  # on a CPU each kernel takes seconds to compile
        *(pytest.param("metal", name, marks=pytest.mark.metal) for name in ("qwen3_5_text", "gpt_oss", "gemma3_text")),
    ],
    indirect=["hardware"],
)
def test_every_trial_passes_and_nothing_is_traced_twice(hardware, name, tmp_path, monkeypatch):
    path, compile, traced = (save_hybrid if name == "qwen3_5_text" else save_named)(name, tmp_path), mx.compile, []
    monkeypatch.setattr(
        mx, "compile", lambda plain, **named: compile(lambda *given: traced.append(plain) or plain(*given), **named)
    )
    engine = with_trials(hardware.engine(path), compiled=True)
    assert largest_error(engine, path) < 5e-4
    names, _, faults = zip(*engine.model.backend.trials.outcomes, strict=True)
    assert len(set(names)) == 3 and not any(faults)
    assert len(traced) == len(set(traced)) > 1


@slow_on(*MLX)
def test_a_gate_is_one_kernel(hardware, tiny):
    backend = with_trials(hardware.engine(tiny), compiled=True).model.backend
    with backend.active():
        mx.export_to_dot(graph := io.StringIO(), backend.ops.gate(mx.array(np.ones((5, 8), np.float32)), "silu"))
    operations = [name for name in re.findall(r'label ="(\w+)"', graph.getvalue()) if name != "Slice"]
    assert len(operations) == 1 and operations[0].startswith("Compiled")


def break_attention(monkeypatch):
    attend = kernels._attend
    monkeypatch.setattr(kernels, "_attend", lambda *given: attend(*given) * (0.9 if isinstance(given[3], str) else 1))


def break_compiling(monkeypatch):
    monkeypatch.setattr(mx, "compile", lambda plain, **_: lambda *given: plain(*(0 * array for array in given)))


def break_the_thread(monkeypatch):
    def refuse(self):
        raise RuntimeError("There is no Stream(gpu, 0) in current thread.")

    monkeypatch.setattr(StepStream, "_launcher", refuse)


@only(*MLX)
@pytest.mark.parametrize(
    ("break_it", "warning"),
    [
        (break_attention, "causal attention cannot run: its answers differ"),
        (break_compiling, "compiled arithmetic cannot run: its answers differ"),
        (break_the_thread, "from a thread cannot run: There is no Stream"),
    ],
)
def test_a_fast_path_that_fails_its_trial_is_dropped(hardware, tmp_path, break_it, warning, monkeypatch, caplog):
    path = save_named("llama", tmp_path, num_attention_heads=2, num_key_value_heads=1, head_dim=8)
    engine = with_trials(hardware.engine(path), compiled=break_it is break_compiling)
    break_it(monkeypatch)
    assert max(logprob_errors(engine, path, PROMPTS[:1], 3)) < 5e-4
    assert caplog.text.count("Warning") == caplog.text.count(warning) == 1
