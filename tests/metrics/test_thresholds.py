import numpy as np
import pytest

from msml.errors import MSMLError
from msml.metrics.roc import ImpostorScores, fit_threshold, is_measurable


@pytest.mark.parametrize(("rate", "expected"), [(0, 100), (0.009, 100), (0.07, 93), (1, 1)])
def test_a_threshold_lets_at_most_the_rate_of_strangers_pass(rate, expected):
    assert fit_threshold(np.random.default_rng(0).permutation(100) + 1, rate) == expected


def test_tied_strangers_pass_together_or_not_at_all():
    assert fit_threshold([0.1, 0.5, 0.5, 0.5], 0.5) == 0.5


def test_scores_gathered_in_blocks_give_the_thresholds_of_the_whole():
    scores = np.random.default_rng(0).normal(size=(50, 40))
    gathered = ImpostorScores(0.05, most=3000)
    for block in scores:
        gathered.add(block)
    for rate in (0.05, 0.01, 0.001):
        assert gathered.threshold(rate) == np.sort(scores, None)[-1 - round(2000 * rate)]


def test_no_strangers_give_no_threshold():
    with pytest.raises(MSMLError, match="no strangers"):
        fit_threshold([], 0.1)


def test_a_rate_needs_three_false_accepts_to_be_measured():
    assert is_measurable(1e-3, 3000) and not is_measurable(1e-3, 2999)
