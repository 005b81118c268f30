"""The people to calibrate on: how many it takes, which photos, and who is filed twice."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from msml.data.inputs import Inputs
from msml.errors import MSMLError
from msml.files import fold_name
from msml.models.files.calibration import describe_rate
from msml.progress import track

LOWEST_FAR, HIGHEST_FAR = 1e-6, 0.1
# The rule of three: with fewer expected false accepts, seeing none would prove nothing.
_LEAST_EXPECTED_ACCEPTS = 3
_MOST_PAIRS = 20_000
_ROWS_AT_ONCE = 1024


def people_needed(far: float) -> int:
    """The fewest people whose pairs can show a false-accept rate of `far`."""
    if not LOWEST_FAR <= far <= HIGHEST_FAR:
        raise MSMLError(
            f"The false-accept rate must be from {LOWEST_FAR:g} to {HIGHEST_FAR:g}, and {far:g} "
            "is not. For 1 stranger in 1,000, give 1e-3."
        )
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * _LEAST_EXPECTED_ACCEPTS / far))


def require_people(count: int, far: float, which: str = "", slack: float = 0) -> None:
    """`slack` is the share that may be missing, for those whom we left out ourselves."""
    needed = people_needed(far)
    if count >= needed * (1 - slack):
        return
    way_out = "Add people"
    if count >= people_needed(HIGHEST_FAR):
        reach = _LEAST_EXPECTED_ACCEPTS / math.comb(count, 2)
        step = 10.0 ** math.floor(math.log10(reach))
        way_out += f", or ask for a rate of {math.ceil(reach / step) * step:g} or more"
    raise MSMLError(
        f"A false-accept rate of {describe_rate(far)} needs at least {needed:,} people, and "
        f"there are {count:,}{which}. {way_out}."
    )


def draw_rows(inputs: Inputs, people: int, photos: int) -> list[list[int]]:
    """Up to so many named people, and for each the rows of up to so many of their photos."""
    rows_of = defaultdict(list)
    for row in track(range(len(inputs)), "Listing", len(inputs)):
        if person := inputs.people[row]:
            rows_of[fold_name(person).strip()].append(row)
    rng, everyone = np.random.default_rng(0), list(rows_of.values())
    # Those with a second photo first, since only they show true accepts.
    order = sorted(rng.permutation(len(everyone)), key=lambda person: len(everyone[person]) < 2)
    return [rng.permutation(everyone[person])[:photos].tolist() for person in order[:people]]


def untangle(
    embeddings: np.ndarray, people: np.ndarray, names: Sequence[str], is_bare: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[tuple[str, str]]]:
    """Mend a filing in which one person passes for two strangers, and so raises every threshold.

    Gives each photo's person anew, whether it is someone else's photo, and who was merged.
    `people` numbers them from 0, as `names` lists them. Only bare faces count as evidence.
    """
    sums = np.zeros((len(names), embeddings.shape[1]), np.float32)
    np.add.at(sums, people[is_bare], embeddings[is_bare])
    centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    rest = sums[people] - embeddings
    to_own = (embeddings * rest).sum(1) / np.linalg.norm(rest, axis=1).clip(1e-3)
    has_others = is_bare & (np.bincount(people, is_bare)[people] > 1)

    first, second = np.random.default_rng(0).choice(people[is_bare], (2, _MOST_PAIRS))
    low, usual, high = np.quantile(
        (centres[first] * centres[second]).sum(1)[first != second], [0.16, 0.5, 0.84]
    )
    spread = (high - low) / 2
    # Far beyond strangers, and as alike as most photos of one person.
    as_own = np.quantile(to_own[has_others], 0.1) if has_others.any() else 1
    plain = np.clip(as_own, usual + 4 * spread, usual + 5 * spread)
    # `frontal/ana` and `profile/ana` need less proof.
    last_names = np.unique([name.rpartition("/")[2] for name in names], return_inverse=True)[1]

    links = []
    for start in range(0, len(names), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        needed = np.where(last_names[rows, None] == last_names, usual + 2 * spread, plain)
        links.append(np.argwhere(centres[rows] @ centres.T > needed) + np.array([start, 0]))
    one, other = np.concatenate(links).T
    merged = np.arange(len(names))
    for a, b in zip(one[one < other], other[one < other], strict=True):
        merged[merged == merged[b]] = merged[a]

    misfiled = []
    for start in range(0, len(people), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        is_other = merged[people[rows], None] != merged
        nearest = np.where(is_other, embeddings[rows] @ centres.T, -1).max(1)
        misfiled.append(nearest > np.maximum(plain, to_own[rows]))
    doubles = [(names[a], names[b]) for a, b in zip(one, other, strict=True) if a < b]
    return merged[people], np.concatenate(misfiled) & is_bare, doubles
