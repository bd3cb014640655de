import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from robopolicy.evaluation.results import Result, compare, wilson_interval


def result(name, outcomes):
    return Result(name, sum(outcomes), len(outcomes), (0, 1), list(outcomes), 0.0, None)


@given(st.integers(0, 600), st.integers(0, 600))
def test_wilson_interval_agrees_with_scipy(successes, failures):
    episodes = successes + failures + 1
    expected = stats.binomtest(successes, episodes).proportion_ci(method="wilson")
    assert wilson_interval(successes, episodes) == pytest.approx(tuple(expected), abs=1e-9)


def test_only_starts_on_which_policies_differ_count():
    ties = [True] * 50 + [False] * 50
    comparison = compare(result("a", ties + [False] * 8), result("b", ties + [True] * 8))
    assert (comparison.only_first, comparison.only_second, comparison.favours) == (0, 8, "b")
    assert comparison.p_value == pytest.approx(2 / 2**8)
    assert compare(result("a", ties), result("b", ties)).p_value == 1


def test_equal_policies_are_rarely_separated():
    trials = np.random.default_rng(0).random((1000, 2, 100)) < 0.6
    separated = [compare(result("a", a), result("b", b)).favours is not None for a, b in trials.tolist()]
    assert 0 < np.mean(separated) <= 0.05
