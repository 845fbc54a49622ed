import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.core.lru_cache import LruCache


@pytest.mark.parametrize("budget", [0, 20])
def test_it_keeps_the_latest_values_that_fit_and_always_the_last(budget):
    rng, cache, recent = random.Random(0), LruCache(budget, len), []
    for key in (rng.randint(1, 25) for _ in range(500)):
        made = []
        assert cache.get(key, lambda key=key, made=made: made.append(key) or "x" * key) == "x" * key
        assert bool(made) == (key not in recent)
        recent = [other for other in recent if other != key] + [key]
        while sum(recent) > budget and len(recent) > 1:
            del recent[0]


def test_threads_that_want_one_key_make_it_once():
    cache, made = LruCache(20, len), []

    def make():
        made.append(1)
        time.sleep(0.02)
        return "value"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cache.get("key", make), range(4))) == ["value"] * 4
    assert made == [1]


def test_a_failure_is_not_cached():
    cache = LruCache(20, len)
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)
    assert "key" not in cache
    assert cache.get("key", lambda: "value") == "value"
