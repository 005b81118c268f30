import numpy as np
import pytest

from msml.training.hardening.figures import HeldOutEmbeddings, RealYardstick, Yardstick
from tests.models.helpers import unit

RNG = np.random.default_rng(0)
BARE = unit(RNG.normal(size=(200, 128)))
COMMON = unit(RNG.normal(size=(1, 128)))


def embedded(own, common=0.0, bare_noise=0.0, seed=1, own_under_block=None):
    """Covered faces are `own` of themselves, `common` of one direction, and the rest noise."""
    rng, covered = np.random.default_rng(seed), {}
    for name, share in {"mask": own, "block": own_under_block or own}.items():
        noise = np.sqrt(1 - share**2 - common**2) * unit(rng.normal(size=BARE.shape))
        covered[name] = unit(share * BARE + common * COMMON + noise)
    return HeldOutEmbeddings(unit(BARE + bare_noise * unit(rng.normal(size=BARE.shape))), covered)


ORIGINAL = embedded(0.6, seed=2)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (embedded(0.75), None),
        (ORIGINAL, "gains nothing"),
        (embedded(0.6), "gains nothing"),
        (embedded(0.75, bare_noise=0.3), "changes bare faces"),
        (embedded(0.75, common=0.5), "covered strangers"),
        (embedded(0.9, own_under_block=0.55), "loses under a drawn cover (block)"),
    ],
    ids=["better", "the same", "luckier", "forgetful", "collapsing", "lopsided"],
)
def test_only_a_model_that_is_better_in_every_way_passes(model, fault):
    faults = Yardstick(BARE, None).faults(ORIGINAL, model)
    assert len(faults) == (fault is not None) and all(fault in each for each in faults)


def test_the_fitted_threshold_is_not_raised_by_pictures_of_one_person():
    noise = unit(np.random.default_rng(3).normal(size=BARE.shape))
    repeated = unit(np.repeat(BARE[:40], 5, 0) + noise / 2)
    # Cosines of random directions have a spread of 1/√128. 1 in 1,000 exceeds 3.09 times it.
    threshold = Yardstick(repeated, None).threshold
    assert threshold == pytest.approx(3.09 / np.sqrt(128), abs=0.04)


def test_a_saved_threshold_is_the_one_that_counts():
    figures = Yardstick(BARE, 0.7).figures(embedded(0.9).covered["mask"])
    assert (figures["true_accepts"], figures["false_accepts"]) == (1, 0)
    assert Yardstick(BARE, 0.7).figures(ORIGINAL.covered["mask"])["true_accepts"] < 0.05


def test_real_photos_meet_their_persons_bare_ones_and_never_themselves():
    # Ann has a bare photo and two covered ones. Bob has two covered ones only.
    people, is_bare = np.array(["ann"] * 3 + ["bob"] * 2), np.arange(5) == 0
    photos = np.eye(4)[[0, 1, 1, 2, 3]]
    yardstick = RealYardstick(photos, people, is_bare, 0.5)
    assert yardstick.figures(photos, ~is_bare)["true_accepts"] == 0
    mended = np.eye(4)[[0, 0, 2, 3, 3]]
    figures = yardstick.figures(mended, ~is_bare)
    assert (figures["true_accepts"], figures["false_accepts"]) == (2 / 4, 1 / 6)
    assert yardstick.figures(photos, is_bare) is None
