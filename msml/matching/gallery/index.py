"""A gallery's faces in memory: the photos and each person's centroid, in blocks of arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from msml.metrics.roc import expected_z_score
from msml.metrics.similarity import row_blocks
from msml.models.files.calibration import COVERS, GRID, ImpostorModel

BLOCK_SIZE = 8192
COVER_LEVELS = 128
"""An occlusion map has a byte for each cell, from 0 to this: an exact count of 8×8 pixels."""
LEAST_COHORT = 16
"""Fewer people do not show how their impostor scores spread."""

# Of the FAR budget of a person with several photos. The photos share the rest.
_CENTROID_FAR_SHARE = 0.8
_MOST_COHORT, _FACES_FOR_STATISTICS, _PEOPLE_FOR_THREE_SIGMA = 2000, 600, 8


class FaceBlock(NamedTuple):
    """Faces as arrays, a row for each."""

    ids: np.ndarray
    people: np.ndarray
    embeddings: np.ndarray
    cover: np.ndarray | None
    """uint8 (N, GRID²): the occlusion maps, or None if nothing is known to be occluded."""
    cover_unknown: np.ndarray
    """1 where no mask was predicted, and else 0. For a centroid, the mean over its photos."""
    quality: np.ndarray
    """0 where it is not known."""
    occlusion_type: np.ndarray
    """(N, 4): `Traits.occlusion_type`, and a last column that is 1 where it is unknown."""


class Candidates(NamedTuple):
    """What a probe is compared with: photos, or people's centroids."""

    block: FaceBlock
    far_share: np.ndarray
    """Each one's share of its person's FAR budget."""
    norm: np.ndarray
    """A centroid's norm before L2 normalisation, which is low if its photos differ; else 1."""


@dataclass(frozen=True, eq=False)
class GalleryIndex:
    """The faces of a gallery at one moment, and the name for each person's id."""

    blocks: Sequence[FaceBlock]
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
    def cohort(self) -> np.ndarray:
        """One embedding for each person, or for an even sample of many."""
        step = self.people // _MOST_COHORT + 1
        # A person's centroid has most of their FAR budget, and an only photo all of it.
        blocks = ((each.block, np.flatnonzero(each.far_share > 0.5)) for each in self.candidates)
        return np.concatenate([block.embeddings[rows[::step]] for block, rows in blocks])

    def spread(self, impostors: ImpostorModel) -> float:
        """The σ of impostor scores among the enrolled adults, from each one's top twentieth."""
        if (known := self._spreads.get(impostors.young)) is not None:
            return known
        few = self.cohort[:: len(self.cohort) // _FACES_FOR_STATISTICS + 1]
        youth = impostors.youth(few, np.zeros(len(COVERS)))
        few = few[impostors.rise_when_young(youth, youth) < impostors.spread]
        spread = 0.0
        if len(few) >= LEAST_COHORT:
            others = np.sort(few @ few.T)[:, :-1]
            highest = others[:, -(len(few) // 20 + 1) :]
            usual = expected_z_score(np.arange(highest.shape[1]), others.shape[1])
            spread = float(np.median(highest.mean(1)) - others.mean()) / usual
        return self._spreads.setdefault(impostors.young, spread)

    @cached_property
    def candidates(self) -> list[Candidates]:
        """All that a probe is compared with. Centroids come first, since they usually win."""
        photos = []
        for block in self.blocks:
            counts = self.photos_of[block.people]
            far_share = np.where(counts > 1, (1 - _CENTROID_FAR_SHARE) / counts, 1)
            photos.append(Candidates(block, far_share, np.broadcast_to(1.0, len(counts))))
        return [*self._centroids(), *photos]

    def _centroids(self) -> Iterator[Candidates]:
        """The mean face of each person who has several, in which better photos count more."""
        people = np.flatnonzero(self.photos_of > 1)
        if not len(people):
            return
        size = self.blocks[0].embeddings.shape[1]
        cells = GRID**2 * any(block.cover is not None for block in self.blocks)
        # Quality-weighted sums of `columns`: seven numbers, then the embedding and the cover.
        sums = np.zeros((len(people), 7 + size + cells), np.float32)
        for block in self.blocks:
            rows = np.flatnonzero(self.photos_of[block.people] > 1)
            rows = rows[np.argsort(block.people[rows], kind="stable")]
            columns = [np.ones_like(block.quality), block.cover_unknown, block.quality]
            columns += [block.occlusion_type, block.embeddings]
            if block.cover is not None:
                columns.append(block.cover)
            values = np.column_stack(columns)[rows]
            values *= np.where(block.quality > 0, block.quality, 1)[rows, None]
            owners, starts = np.unique(block.people[rows], return_index=True)
            places = np.searchsorted(people, owners)
            sums[places, : values.shape[1]] += np.add.reduceat(values, starts)
        for part in row_blocks(len(people), BLOCK_SIZE):
            means = sums[part, 1:] / sums[part, :1]
            facts, embeddings, cover = np.split(means, [6, 6 + size], axis=1)
            norm = np.linalg.norm(embeddings, axis=1).clip(1e-6, 1)
            block = FaceBlock(
                ids=np.full(len(means), -1),
                people=people[part],
                embeddings=embeddings / norm[:, None],
                cover=cover.round().astype(np.uint8) if cells else None,
                cover_unknown=facts[:, 0].copy(),
                quality=facts[:, 1].copy(),
                occlusion_type=facts[:, 2:].copy(),
            )
            yield Candidates(block, np.full(len(means), _CENTROID_FAR_SHARE), norm)

    @cached_property
    def three_sigma(self) -> float:
        """For format 2: the impostor score about 3σ above the mean, erring low; -1 for few people.

        Unlike a high quantile, a few people show it. Faces known to be occluded are left out.
        """
        step = max(sum(len(block.ids) for block in self.blocks) // _FACES_FOR_STATISTICS, 1)
        faces, people = [], np.empty(0, int)
        for block in self.blocks:
            rows = np.arange(0, len(block.ids), step)
            if block.cover is not None:
                rows = rows[block.cover[rows].mean(1) < COVER_LEVELS / 10]
            faces.append(block.embeddings[rows])
            people = np.append(people, block.people[rows])
        if (count := len(np.unique(people))) < _PEOPLE_FOR_THREE_SIGMA:
            return -1
        embeddings = np.concatenate(faces)
        scores = (embeddings @ embeddings.T)[people[:, None] != people]
        scores = scores.clip(None, np.quantile(scores, 0.98))  # Not one person under two names.
        return float(scores.mean() + scores.std() * (3 - 0.5 / math.sqrt(count)))
