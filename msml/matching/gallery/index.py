"""A gallery's contents in memory, as a search wants them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from msml.metrics.roc import deviations_of
from msml.models.files.calibration import COVERS, GRID, Strangers, reach_of

BLOCK_SIZE = 8192
COVER_LEVELS = 128
"""A cell of cover is one byte, from 0 to this, which holds a count of 8×8 pixels exactly."""
FEWEST_IN_A_CROWD = 16
WEAR_COLUMNS = np.array([*COVERS, None])

# Of the false matches that a person with several photos may have, the share for their centre.
_SHARE_OF_THE_CENTRE = 0.8
_FACES_FOR_THE_REACH, _PEOPLE_IN_THE_CROWD = 600, 2000


class Block(NamedTuple):
    """Faces as arrays, a row for each."""

    ids: np.ndarray
    people: np.ndarray
    embeddings: np.ndarray
    cover: np.ndarray | None
    """uint8 (N, GRID²), or None if nothing is known to be covered."""
    unseen: np.ndarray
    """1 where no mask was taken, and else 0. For a centre, the mean."""
    quality: np.ndarray
    """0 where it is not known."""
    wear: np.ndarray
    """(N, 4): `Traits.wear`, and then 1 where that is not known."""


class Candidates(NamedTuple):
    """What a probe is compared with: photos, or people's centres."""

    block: Block
    share: np.ndarray
    """Each one's share of the false matches that its person may have."""
    agreement: np.ndarray
    """The length of the mean that each was scaled up from; 1 for a photo."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Faces and names that were read together, and so agree."""

    blocks: Sequence[Block]
    names: Mapping[int, str]
    _spreads: dict[tuple[float, ...], float] = field(default_factory=dict)

    @cached_property
    def photos_of(self) -> np.ndarray:
        """The number of faces for each person's id."""
        return np.bincount(np.concatenate([np.empty(0, int), *(b.people for b in self.blocks)]))

    @cached_property
    def people(self) -> int:
        return int(np.count_nonzero(self.photos_of))

    def embeddings_of(self, person: int) -> np.ndarray:
        return np.concatenate([block.embeddings[block.people == person] for block in self.blocks])

    @cached_property
    def crowd(self) -> np.ndarray:
        """One embedding for each person, or for an even draw of many."""
        step = self.people // _PEOPLE_IN_THE_CROWD + 1
        # A person's centre has most of their share, and an only photo all of it.
        blocks = ((each.block, np.flatnonzero(each.share > 0.5)) for each in self.candidates)
        return np.concatenate([block.embeddings[rows[::step]] for block, rows in blocks])

    def spread(self, strangers: Strangers) -> float:
        """Of the similarities between enrolled adults, as the usual one's highest suggest it."""
        if (known := self._spreads.get(strangers.young)) is not None:
            return known
        few = self.crowd[:: len(self.crowd) // _FACES_FOR_THE_REACH + 1]
        youth = strangers.youth(few, np.zeros(len(COVERS)))
        few = few[strangers.rise_when_young(youth, youth) < strangers.spread]
        spread = 0.0
        if len(few) >= FEWEST_IN_A_CROWD:
            others = np.sort(few @ few.T)[:, :-1]
            highest = others[:, -(len(few) // 20 + 1) :]
            usual = deviations_of(np.arange(highest.shape[1]), others.shape[1])
            spread = float(np.median(highest.mean(1)) - others.mean()) / usual
        return self._spreads.setdefault(strangers.young, spread)

    @cached_property
    def reach(self) -> float:
        """`reach_of` some of the faces that are not known to be covered."""
        step = max(sum(len(block.ids) for block in self.blocks) // _FACES_FOR_THE_REACH, 1)
        embeddings, people = [], []
        for block in self.blocks:
            rows = np.arange(0, len(block.ids), step)
            if block.cover is not None:
                rows = rows[block.cover[rows].mean(1) < COVER_LEVELS / 10]
            embeddings.append(block.embeddings[rows])
            people.append(block.people[rows])
        return reach_of(np.concatenate(embeddings), np.concatenate(people), -1) if people else -1

    @cached_property
    def candidates(self) -> list[Candidates]:
        """Centres first, since they usually win."""
        photos = []
        for block in self.blocks:
            counts = self.photos_of[block.people]
            share = np.where(counts > 1, (1 - _SHARE_OF_THE_CENTRE) / counts, 1)
            photos.append(Candidates(block, share, np.broadcast_to(1.0, len(share))))
        return [*self._centres(), *photos]

    def _centres(self) -> Iterator[Candidates]:
        """The mean face of each person who has several, in which better photos count more."""
        people = np.flatnonzero(self.photos_of > 1)
        if not len(people):
            return
        size = self.blocks[0].embeddings.shape[1]
        cells = GRID**2 * any(block.cover is not None for block in self.blocks)
        sums = np.zeros((len(people), 7 + size + cells), np.float32)
        for block in self.blocks:
            rows = np.flatnonzero(self.photos_of[block.people] > 1)
            rows = rows[np.argsort(block.people[rows], kind="stable")]
            columns = [np.ones_like(block.quality), block.unseen, block.quality, block.wear]
            columns.append(block.embeddings)
            if block.cover is not None:
                columns.append(block.cover)
            values = np.column_stack(columns)[rows]
            values *= np.where(block.quality > 0, block.quality, 1)[rows, None]
            owners, starts = np.unique(block.people[rows], return_index=True)
            if len(rows):
                sums[np.searchsorted(people, owners), : values.shape[1]] += np.add.reduceat(
                    values, starts
                )
        for start in range(0, len(people), BLOCK_SIZE):
            part = slice(start, start + BLOCK_SIZE)
            means = sums[part, 1:] / sums[part, :1]
            agreement = np.linalg.norm(means[:, 6 : 6 + size], axis=1).clip(1e-6, 1)
            block = Block(
                np.full(len(means), -1),
                people[part],
                means[:, 6 : 6 + size] / agreement[:, None],
                means[:, 6 + size :].round().astype(np.uint8) if cells else None,
                means[:, 0].copy(),
                means[:, 1].copy(),
                means[:, 2:6].copy(),
            )
            yield Candidates(block, np.full(len(means), _SHARE_OF_THE_CENTRE), agreement)
