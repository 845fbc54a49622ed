from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.report.answers.comparison import compare, paired_p


@pytest.mark.parametrize(
    ("better", "worse", "p"),  # from scipy.stats.binomtest
    [(1, 0, 1.0), (6, 0, 0.03125), (36, 24, 0.1550019), (17, 70, 8.350916e-09), (250_900, 249_100, 0.0109537)],
)
def test_rows_that_are_right_or_wrong_get_mcnemars_exact_test(better, worse, p):
    assert paired_p(np.repeat([1.0, -1.0, 0.0], [better, worse, 50])) == pytest.approx(p, rel=1e-5)


@settings(max_examples=15)
@given(st.lists(st.integers(-5, 5), max_size=9))
def test_rows_of_several_samples_get_the_share_of_all_signs_that_go_as_far(counts):
    sums = [abs(np.dot(signs, counts)) for signs in product([1, -1], repeat=len(counts))]
    differences = (np.array(counts, np.float32) / 5).astype(float).round(6)
    assert paired_p(differences) == pytest.approx(np.mean(np.array(sums) >= abs(sum(counts))), abs=0.007)


def test_the_best_of_eight_equal_jobs_is_seldom_called_better():
    random = np.random.default_rng(0)
    contests = [compare(list((random.random((8, 200)) < 0.6).astype(np.float32)))[1] for _ in range(200)]
    assert sum(any(margin.is_real for margin in margins) for margins in contests) <= 10
    # The plain test, which does not know that the leader was picked, would have said so far more often.
    assert sum(any(margin.p / 28 < 0.05 and margin.p < 1 for margin in margins) for margins in contests) > 60


def test_jobs_are_compared_on_the_rows_that_both_have():
    easy_start = np.array([1] * 6 + [0] * 2, np.float32)
    whole = np.array([np.nan] + [1] * 7 + [0] * 20, np.float32)
    leader, (margin,) = compare([easy_start, whole])
    assert (leader, margin.rows, margin.better, margin.worse, margin.p) == (1, 7, 2, 0, 0.5)
