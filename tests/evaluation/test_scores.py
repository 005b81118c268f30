import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msml import MSMLError
from msml.evaluation import check_pair_count, is_collapsed, paired_interval, rates_at, score_pairs
from msml.metrics.intervals import share_interval
from msml.metrics.roc import roc_curve
from tests.evaluation.fakes import make_pairs


def score_cosines(cosines, same):
    cosines = np.asarray(cosines, float)
    second = np.column_stack([cosines, np.sqrt(1 - cosines**2)])
    return score_pairs(np.tile([1.0, 0.0], (len(second), 1)), second, same)


@pytest.mark.parametrize("case", ["pairs_600", "pairs_437"])
def test_folds_match_the_published_code(parity, case):
    vectors = np.load(parity / "verification.npz")
    embeddings, expected = vectors[f"{case}.embeddings"], vectors[f"{case}.fold_accuracy"]
    scores = score_pairs(embeddings[0::2], embeddings[1::2], vectors[f"{case}.same"])
    np.testing.assert_allclose(scores.fold_accuracy, expected)
    assert (scores.accuracy, scores.spread) == pytest.approx((expected.mean(), expected.std()))
    assert scores.correct[:44].mean() == pytest.approx(expected[0], abs=0.05)


@given(st.lists(st.integers(0, 9), min_size=1), st.lists(st.integers(0, 9), min_size=1))
def test_roc_agrees_with_counting_even_with_ties(genuine, impostor):
    same = np.arange(len(genuine) + len(impostor)) < len(genuine)
    roc = roc_curve(np.array(genuine + impostor), same)
    wins = [(a > b) + (a == b) / 2 for a in genuine for b in impostor]
    assert roc.auc == pytest.approx(np.mean(wins))
    for limit in (0.001, 0.25, 0.5):
        cut = min(t for t in range(11) if np.mean(np.array(impostor) >= t) <= limit)
        assert roc.true_accepts_at(limit) == np.mean(np.array(genuine) >= cut)


def test_equal_error_rate_is_where_both_errors_meet():
    genuine, impostor = [0.9, 0.8, 0.7, 0.6, 0.1], [0.65, 0.4, 0.3, 0.2, 0.0]
    scores = score_cosines(genuine + impostor, [True] * 5 + [False] * 5)
    assert scores.eer == pytest.approx(0.2)


def test_folds_that_hold_one_kind_of_pair_still_give_an_accuracy():
    scores = score_cosines([0.9] * 10 + [0.1] * 10, [True] * 10 + [False] * 10)
    assert scores.accuracy == 1
    assert scores.tar_at_far[1e-3] == 1


def test_a_rate_with_nothing_to_divide_by_is_undefined():
    scores = score_cosines([0.9] * 20, [True] * 20)
    assert scores.accuracy is scores.threshold is None
    assert {scores.auc, scores.eer, *scores.tar_at_far.values()} == {None}
    assert rates_at(scores.similarity, [True] * 20, 0.5) == (1, None)


def test_one_score_for_all_pairs_is_chance():
    scores = score_cosines([0.4] * 20, [True, False] * 10)
    assert (scores.accuracy, scores.auc, scores.eer) == (0.5, 0.5, 0.5)
    assert scores.tar_at_far[1e-3] == 0


def test_too_few_pairs_names_the_file_and_both_numbers():
    with pytest.raises(MSMLError, match=r"made-up\.bin has 6 pairs.* 10 folds"):
        check_pair_count(make_pairs(6))


def test_threshold_is_shown_as_a_cosine():
    # Nine folds fit 1.35 and the first, without the farthest same pair, 1.33: 1.348 on average.
    distances = np.array([1.345, 3.0] + [1.325, 3.0] * 9)
    scores = score_cosines(1 - distances / 2, [True, False] * 10)
    assert scores.threshold == pytest.approx(0.326)
    assert np.flatnonzero(~scores.correct).tolist() == [0]


def test_rates_at_a_fixed_cosine():
    similarity, same = [[0.9, 0.2, 0.6, 0.1], [0.9, 0.7, 0.5, 0.1]], [True, True, False, False]
    assert rates_at(similarity, same, 0.5) == (0.75, 0.25)
    with pytest.raises(MSMLError, match="cosine"):
        rates_at(similarity, same, 1.348)


def test_embeddings_that_are_not_finite_are_refused():
    with pytest.raises(MSMLError, match="not finite"):
        score_pairs(np.full((10, 4), np.nan), np.ones((10, 4)), [True, False] * 5)


def test_collapse_is_told_from_a_mere_common_direction():
    noise = np.random.default_rng(0).normal(size=(50, 64))
    assert is_collapsed(1 + 0.05 * noise)
    assert not is_collapsed(1 + 0.5 * noise)


def test_paired_interval_covers_the_true_difference_95_times_in_100():
    rng = np.random.default_rng(0)
    hardness = rng.random((1000, 500))
    intervals = [paired_interval(row < 0.9, row < 0.8) for row in hardness]
    assert np.mean([low <= 0.1 <= high for _, low, high in intervals]) == pytest.approx(
        0.95, abs=0.02
    )


def test_paired_interval_takes_means_and_needs_the_same_pairs():
    assert paired_interval([1, 0.5, 0.75], [0.5, 0, 0.25]) == (0.5, 0.5, 0.5)
    with pytest.raises(MSMLError, match="one value per pair"):
        paired_interval([1, 0, 1], [1])


def test_share_interval_is_wilsons():
    assert share_interval(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)


def accuracy_in_order(cosines, same):
    """The published protocol, as a plain loop."""
    right = (2 - 2 * cosines < np.arange(400)[:, None] / 100) == same
    folds = np.array_split(np.arange(len(same)), 10)
    return [right[np.delete(right, fold, 1).sum(1).argmax(), fold].mean() for fold in folds]


@pytest.mark.parametrize("order", ["true first", "strangers first", "nearly", "in four runs"])
def test_an_ordered_list_scores_as_it_would_shuffled(order):
    rng = np.random.default_rng(0)
    same = np.arange(1000) < 500
    same = {
        "true first": same,
        "strangers first": ~same,
        "nearly": same ^ (rng.random(1000) < 0.05),
        "in four runs": np.arange(1000) % 500 < 250,
    }[order]
    cosines = rng.normal(0.2 + 0.07 * same, 0.1)
    shuffles = [rng.permutation(1000) for _ in range(10)]
    shuffled = np.mean([accuracy_in_order(cosines[each], same[each]) for each in shuffles])
    assert score_cosines(cosines, same).accuracy == pytest.approx(shuffled, abs=0.01)
    assert np.mean(accuracy_in_order(cosines, same)) < shuffled - 0.02


def test_a_list_in_lfws_order_keeps_its_folds():
    same = np.arange(6000) % 600 < 300
    cosines = np.random.default_rng(0).normal(0.2 + 0.1 * same, 0.1)
    assert score_cosines(cosines, same).fold_accuracy.tolist() == accuracy_in_order(cosines, same)
