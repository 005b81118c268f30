"""Which embeddings repeat, agree, or lie near another person's, in time linear in their number."""

from collections.abc import Iterator, Sequence

import numpy as np

# Rounding moves a unit embedding less than this from one runtime to the next.
_SAME_PHOTO_DISTANCE = 1e-4
_MOST_TO_COMPARE_WITH_ALL = 4096
_ROWS_AT_ONCE = 512
_CUTS, _CELL_SIZE, _MOST_BRANCHES = 10, 256, 256
_VOTERS = 64


def repeats(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Whether each row is the same as an earlier one of its person."""
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((embeddings.shape[1], 3)))[0]
    shadows = embeddings @ axes.astype(np.float32)
    order = np.lexsort((shadows[:, 0], people))
    found = np.zeros(len(people), bool)
    # Equal rows have equal shadows, so each looks ahead only while the first shadow stays near.
    places = np.arange(len(order))
    for ahead in range(1, len(order)):
        places = places[places + ahead < len(order)]
        a, b = order[places], order[places + ahead]
        gaps = np.abs(shadows[a] - shadows[b])
        is_near = (people[a] == people[b]) & (gaps[:, 0] < _SAME_PHOTO_DISTANCE) & ~found[a]
        places = places[is_near]
        if not len(places):
            break
        a, b = (rows[is_near & (gaps.max(1) < _SAME_PHOTO_DISTANCE)] for rows in (a, b))
        is_same = np.linalg.norm(embeddings[a] - embeddings[b], axis=1) < _SAME_PHOTO_DISTANCE
        found[np.maximum(a, b)[is_same]] = True
    return found


def agreeing(known: np.ndarray, new: np.ndarray, limit: float) -> np.ndarray:
    """Which `new` faces are of the person in `known`, or else of the one whom most of them show.

    If no person is shown most often, none are.
    """
    members = np.zeros(len(new), bool)
    if not len(known) and len(new):
        voters = np.arange(len(new))[:: -(-len(new) // _VOTERS)]
        alike = (new[voters] @ new[voters].T > limit) | np.eye(len(voters), dtype=bool)
        most = alike[alike.sum(1).argmax()]
        if most.sum() <= alike[~most][:, ~most].sum(1).max(initial=0):
            return members
        members[voters[most]] = True
    for _ in range(2):  # Those who joined may vouch for others.
        members |= new @ centre_of(np.concatenate([known, new[members]])) > limit
    return members


def centre_of(embeddings: np.ndarray) -> np.ndarray:
    total = embeddings.sum(0)
    return total / max(float(np.linalg.norm(total)), 1e-9)


def nearest_of_others(
    earlier: Sequence[tuple[np.ndarray, np.ndarray]], embeddings: np.ndarray, people: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the nearest earlier face of another person: its number, and the cosine.

    `earlier` holds blocks of embeddings and people. Their faces are numbered first, then the rows.
    Of many rows, each is compared only within its cell of several random cuts of the space.
    """
    offset = sum(len(owners) for _, owners in earlier)
    nearest, highest = np.full(len(people), -1), np.full(len(people), -2, np.float32)

    def compare(
        rows: np.ndarray, numbers: np.ndarray, others: np.ndarray, owners: np.ndarray
    ) -> None:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            similarity = embeddings[part] @ others.T
            similarity[(people[part, None] == owners) | (offset + part[:, None] <= numbers)] = -2
            columns = similarity.argmax(1)
            found = similarity[np.arange(len(part)), columns]
            better = found > highest[part]
            nearest[part[better]], highest[part[better]] = numbers[columns[better]], found[better]

    blocks = [*earlier, (embeddings, people)]
    if len(people) <= _MOST_TO_COMPARE_WITH_ALL:
        first = 0
        for others, owners in blocks:
            compare(np.arange(len(people)), first + np.arange(len(owners)), others, owners)
            first += len(owners)
        return nearest, highest
    everyone, owners = map(np.concatenate, zip(*blocks, strict=True)) if earlier else blocks[0]
    rng = np.random.default_rng(0)
    for _ in range(_CUTS if owners.min() != owners.max() else 0):
        for cell in _cells(everyone, np.arange(len(owners)), rng):
            if (owners[cell] != owners[cell[0]]).any():
                compare(cell[cell >= offset] - offset, cell, everyone[cell], owners[cell])
    return nearest, highest


def _cells(
    embeddings: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """`rows` in small groups, by the nearest of some random directions, as like faces share."""
    if len(rows) <= 4 * _CELL_SIZE:
        yield rows
        return
    count = min(len(rows) // _CELL_SIZE, _MOST_BRANCHES)
    directions = rng.standard_normal((embeddings.shape[1], count), np.float32)
    middle = embeddings[rows[:: -(-len(rows) // _CELL_SIZE)]].mean(0) @ directions
    pieces = np.array_split(rows, len(rows) // 4096 + 1)
    branch = np.concatenate([(embeddings[each] @ directions - middle).argmax(1) for each in pieces])
    order = np.argsort(branch, kind="stable")
    groups = np.split(rows[order], np.flatnonzero(np.diff(branch[order])) + 1)
    for group in groups if len(groups) > 1 else np.array_split(rows, count):
        yield from _cells(embeddings, group, rng)
