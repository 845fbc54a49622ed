"""On MLX we compute no more tokens, and wait for the device no more often, than mlx-lm handed the common prefix."""

import json
import random

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.mlx_counts import SHAPES, Waits, count_prefold, fewest_of_mlx_lm
from benchmarks.random_model import random_shaped
from benchmarks.workloads import WORDS, Workload


def test_a_wait_is_a_call_that_blocks_on_unfinished_work():
    waits, one = Waits(), mx.array([1.0])
    with waits.counting():
        one.tolist()
        mx.synchronize()
        assert waits.count == 0
        mx.async_eval(two := one + 1)
        mx.async_eval(three := two + 1)
        for expected, call in [(1, two.item), (1, two.tolist), (2, mx.synchronize), (2, lambda: np.array(three))]:
            call()
            assert waits.count == expected
        np.array(three + 1)
        mx.eval(three + 2)
        assert waits.count == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_tokens_and_waits(name, tiny, tmp_path):
    model, rng = random_shaped(SHAPES[name] | {"vocab_size": 512}, str(tiny), tmp_path / name), random.Random(0)
    shared = rng.choices(WORDS, k=30)
    texts = [" ".join(shared + rng.choices(WORDS, k=rng.randint(2, 8))) for _ in range(8)]
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in texts))
    workload = Workload(path, tokens_to_generate=6)

    ours, theirs = count_prefold(model, workload), fewest_of_mlx_lm(model, workload)
    assert 8 * 6 < ours.tokens <= theirs.tokens
    assert 6 == ours.waits <= theirs.waits  # one for each step
