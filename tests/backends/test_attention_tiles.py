"""How a step's attention is cut into the work of Triton's programs."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.backends.device.queries import Queries
from pipeline.backends.specs import Attention, KvCacheSpec
from pipeline.backends.torch.attention_tiles import TileSize, tile

PLAIN, ON_A_GPU = Attention(32, KvCacheSpec(8, 128)), TileSize(queries=16, keys=64, ample=132)


def queries_of(rows, page_size):
    """A row is the number of pages that it shares with the row before, its first position, and its count of tokens."""
    positions, tables, pages, table = [], [], [], []
    for shared, first, count in rows:
        table = table[: min(shared, first // page_size)]
        table += range(len(pages), len(pages) - len(table) + -(-(first + count) // page_size))
        positions += range(first, first + count)
        tables += [len(pages)] * count
        pages += table
    return Queries(np.array(positions), np.array(tables), np.array(pages, np.int32), page_size, np.array(positions))


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.sampled_from([1, 1, 1, 2, 9])), min_size=1),
    page_size=st.sampled_from([1, 3, 16]),
    reach=st.sampled_from([{}, {}, {"window": 20}, {"chunk": 32}]),
    size=st.builds(TileSize, st.sampled_from([1, 2, 3, 16]), st.sampled_from([2, 16]), st.sampled_from([1, 7, 500])),
)
def test_a_query_meets_each_of_its_keys_once(rows, page_size, reach, size):
    queries, attention = queries_of(rows, page_size), Attention(1, KvCacheSpec(1, 16), **reach)
    tiles, of_queries, is_decoding = tile(queries, attention, True, size)

    def slots(table, start, end):
        return [(queries.pages[table + at // page_size], at % page_size) for at in range(start, end)]

    met, written = [Counter() for _ in of_queries], []
    for first, count, table, start, end, result in tiles.tolist():
        assert 0 < count <= size.queries
        for query, (first_key, last_key, further, more) in enumerate(of_queries[first:][:count].tolist(), first):
            met[query].update(slots(table, max(start, first_key), min(end, last_key + 1)))
            written.append(further + result - 1 if result else query)
            assert result <= more
    bounds = zip(queries.tables, attention.first_keys(queries.positions), queries.positions + 1, strict=True)
    assert met == [Counter(slots(*bound)) for bound in bounds]
    assert sorted(written) == list(range(len(met) + of_queries[:, 3].sum()))
    assert len(written) <= size.most_results(len(met))
    assert len(tiles) <= size.most_tiles(len(met))
    assert is_decoding == all(count == 1 for *_, count in rows)


@pytest.mark.parametrize(("share", "prefix_reads"), [(True, 1024 // 16), (False, 1024)])
def test_a_prefix_is_read_once_for_each_tile_of_rows(share, prefix_reads):
    tiles = tile(queries_of([(128, 2048 + 19, 1)] * 1024, 16), PLAIN, share, ON_A_GPU).tiles
    assert (tiles[:, 4] - tiles[:, 3]).sum() == prefix_reads * 2048 + 1024 * 20


def test_one_long_row_is_split_evenly_over_the_whole_device():
    tiles = tile(queries_of([(0, 100_000, 1)], 16), PLAIN, True, ON_A_GPU).tiles
    lengths = tiles[:, 4] - tiles[:, 3]
    assert 0.9 * ON_A_GPU.ample < len(tiles) <= ON_A_GPU.ample
    assert lengths.max() - lengths.min() <= 2 * ON_A_GPU.keys


def test_a_prompt_skips_the_keys_that_causality_hides_and_needs_no_merge():
    tiles, of_queries, _ = tile(queries_of([(0, 0, 8192)], 16), PLAIN, True, ON_A_GPU)
    assert (tiles[:, 4] == tiles[:, 0] + 16).all()
    assert not of_queries[:, 3].any()
