"""The planning that the device backends share, against loops over rows and pages."""

from array import array
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.backends.device import queries
from pipeline.backends.positions import in_window_pages
from pipeline.cache.prefixes import shared_length
from pipeline.core.step import Step

FULL = SimpleNamespace(chunk=None, first_keys=np.zeros_like)
# A table is some of one of two stems, and pages of its own. Each comes several times.
TABLES = st.tuples(st.integers(0, 1), st.sampled_from([0, 1, 3, 63, 64, 65, 140]), st.integers(1, 3), st.integers(1, 5))


def grouped(common):
    sizes, prefixes = [1], [0]
    for before, after in zip(common, [*common[1:], 0], strict=False):
        size, prefix = sizes[-1], prefixes[-1]
        joint = min(prefix, before) if size > 1 else before
        if size * joint > (size - 1) * prefix and 2 * before >= after:
            sizes[-1], prefixes[-1] = size + 1, joint
        else:
            sizes.append(1)
            prefixes.append(0)
    return np.repeat(range(len(sizes)), sizes).tolist(), np.repeat(prefixes, sizes).tolist()


@settings(max_examples=150)
@given(st.lists(TABLES, min_size=1, max_size=8))
def test_rows_are_grouped_by_the_pages_that_they_share(kinds):
    step, tables = Step(4), []
    for stem, shared, own, count in kinds:
        for _ in range(count):
            first = 1000 + len(step.pages)
            tables.append([*range(200 * stem, 200 * stem + shared), *range(first, first + own)])
            step.table_starts.append(len(step.pages))
            step.positions.append(4 * len(tables[-1]) - 2)
            step.pages.extend(tables[-1])
    runs = queries.Queries.of(step).runs(FULL, share=True)
    common = [4 * pages for pages in map(shared_length, tables, tables[1:])]
    assert (runs.group.tolist(), runs.shared.tolist()) == grouped(common)


def test_a_padding_row_has_no_slot_in_the_windows_pool():
    step = Step(4, slots=array("i", [5, -1]), pages=array("i", [1, 0]), window_pages=array("i", [-1, 7]))
    windowed = in_window_pages(step)
    assert (list(windowed.slots), list(windowed.pages)) == ([29, -1], [7, 0])
