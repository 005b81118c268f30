import numpy as np
import pytest

from msml.training.hardening.figures import Embedded, Yardstick
from tests.models.helpers import unit

RNG = np.random.default_rng(0)
BARE = unit(RNG.normal(size=(200, 128)))
COMMON = unit(RNG.normal(size=(1, 128)))


def embedded(own, common=0.0, bare_noise=0.0, seed=1):
    """Covered faces are `own` of themselves, `common` of one direction, and the rest noise."""
    rng, rest = np.random.default_rng(seed), np.sqrt(1 - own**2 - common**2)
    noise = [unit(rng.normal(size=BARE.shape)) for _ in range(3)]
    covered = [unit(own * BARE + common * COMMON + rest * each) for each in noise[:2]]
    return Embedded(unit(BARE + bare_noise * noise[2]), np.stack(covered))


ORIGINAL = embedded(0.6, seed=2)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (embedded(0.75), None),
        (ORIGINAL, "gains nothing"),
        (embedded(0.6), "gains nothing"),
        (embedded(0.75, bare_noise=0.3), "changes bare faces"),
        (embedded(0.75, common=0.5), "covered strangers"),
    ],
    ids=["better", "the same", "luckier", "forgetful", "collapsing"],
)
def test_only_a_model_that_is_better_in_every_way_passes(model, fault):
    faults = Yardstick(ORIGINAL, None).faults(model)
    assert len(faults) == (fault is not None) and all(fault in each for each in faults)


def test_the_fitted_threshold_is_not_raised_by_pictures_of_one_person():
    noise = unit(np.random.default_rng(3).normal(size=BARE.shape))
    repeated = unit(np.repeat(BARE[:40], 5, 0) + noise / 2)
    # Cosines of random directions have a spread of 1/√128. 1 in 1,000 exceeds 3.09 times it.
    threshold = Yardstick(ORIGINAL._replace(bare=repeated), None).threshold
    assert threshold == pytest.approx(3.09 / np.sqrt(128), abs=0.04)


def test_a_saved_threshold_is_the_one_that_counts():
    figures = Yardstick(ORIGINAL, 0.7).figures(embedded(0.9))["covered"]
    assert (figures["true_accepts"], figures["false_accepts"]) == (1, 0)
    assert Yardstick(ORIGINAL, 0.7).figures(ORIGINAL)["covered"]["true_accepts"] < 0.05
