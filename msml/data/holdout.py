"""Keeping people out of a training set, and drawing verification pairs from them."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msml.errors import MSMLError

T = TypeVar("T")

_MAX_PAIRS_OF_A_KIND = 3000  # As in LFW.
_MIN_PAIRS_OF_A_KIND = 5  # Scoring needs a pair for each of ten folds.
_SEED = 0


def choose_people(image_counts: Sequence[int], share: float) -> list[int]:
    """About `share` of the people with one image, and of those with more; always the same ones."""
    if not 0 < share < 1:
        raise MSMLError(f"The holdout share must lie between 0 and 1, such as 0.1, not {share:g}.")
    rng = random.Random(_SEED)
    single = [person for person, count in enumerate(image_counts) if count == 1]
    several = [person for person, count in enumerate(image_counts) if count > 1]
    chosen = rng.sample(several, min(len(several), max(2, round(share * len(several)))))
    chosen += rng.sample(single, round(share * len(single)))
    if len(image_counts) - len(chosen) < 2:
        raise MSMLError(
            f"Holding out {len(chosen)} of {len(image_counts)} people leaves fewer than two to "
            "train on. Lower the share, or add people."
        )
    return sorted(chosen)


def draw_pairs(people: Sequence[Sequence[T]]) -> tuple[list[T], list[bool]]:
    """Distinct pairs of the people's images, in turn of one person and of two."""
    rng = random.Random(_SEED)
    counts = [len(images) for images in people]
    possible_same = sum(math.comb(count, 2) for count in counts)
    possible_different = math.comb(sum(counts), 2) - possible_same
    wanted = min(possible_same, possible_different, _MAX_PAIRS_OF_A_KIND)
    if wanted < _MIN_PAIRS_OF_A_KIND:
        raise MSMLError(
            f"The {len(people)} people held out give only {2 * wanted} pairs, and scoring needs "
            f"{2 * _MIN_PAIRS_OF_A_KIND}. Raise the share, or add more images of each person."
        )
    pairs = zip(_same_pairs(people, rng), _different_pairs(people, rng), strict=False)
    drawn = list(itertools.islice(pairs, wanted))
    rng.shuffle(drawn)  # Folds are cut in order, and should be alike.
    return [image for same, other in drawn for image in (*same, *other)], [True, False] * wanted


def _same_pairs(people: Sequence[Sequence[T]], rng: random.Random) -> Iterator[tuple[T, T]]:
    """One from each person in turn, so that those with many images do not fill the list."""
    waiting = [_shuffled_pairs(images, rng) for images in rng.sample(people, len(people))]
    while waiting:
        turn = [(pairs, pair) for pairs in waiting if (pair := next(pairs, None))]
        yield from (pair for _, pair in turn)
        waiting = [pairs for pairs, _ in turn]


def _shuffled_pairs(images: Sequence[T], rng: random.Random) -> Iterator[tuple[T, T]]:
    order = rng.sample(images, len(images))
    for gap in range(1, len(order)):
        yield from zip(order, order[gap:], strict=False)


def _different_pairs(people: Sequence[Sequence[T]], rng: random.Random) -> Iterator[tuple[T, T]]:
    seen = set()
    while True:
        a, b = rng.sample(range(len(people)), 2)
        i, j = rng.randrange(len(people[a])), rng.randrange(len(people[b]))
        pair = frozenset({(a, i), (b, j)})
        if pair not in seen:
            seen.add(pair)
            yield people[a][i], people[b][j]
