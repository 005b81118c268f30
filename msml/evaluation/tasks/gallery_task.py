"""What the tasks that compare probes with a gallery have in common."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from msml.data.faces import spread
from msml.evaluation.conditions import Condition, Occlusion
from msml.evaluation.embedding import ModelOutput
from msml.evaluation.people import People
from msml.evaluation.study import Study
from msml.evaluation.tasks.base import (
    MISTAKES_OF_A_KIND,
    SAMPLE_SIZE,
    Chosen,
    Measured,
    Mistake,
    ScoringTask,
    SeenFace,
)
from msml.metrics.similarity import AllAgainstAll, Search, normalized_for_scoring

# Bare faces are shifted by under 0.01, profiles by 0.02 to 0.03, and covered ones by over 0.05.
# The limit lies nearer the second figure where few people make the shift uncertain.
_SHIFT_LIMITS = (0.015, 0.03)


class Shift(NamedTuple):
    """How far all people's probes lie in one direction from their gallery faces, as under a mask.

    It is the mean cosine between two people's steps from gallery to probes.
    """

    size: float
    noise: float


class GalleryTask(ScoringTask[Measured]):
    """One set of probes, and the gallery that it is compared with."""

    flip: bool
    """Whether an embedding includes the mirror image's."""
    decides = True
    """Whether a calibration judges those very embeddings."""

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        super().__init__(study, gallery.name, len(probes.people))
        self.set_name = self.details["probes"] = probes.name
        self.alongside: Sequence[GalleryTask[Any]] = [self]
        """The tasks of all probe sets of this gallery."""
        self._gallery, self._probes = gallery, probes
        self._itself = probes.rows_in(gallery)
        self._first_searches: dict[tuple[str, Condition], tuple[Search, float | None]] = {}
        """By model and condition: the first repeat, and the threshold that judges it."""
        sets = {each.name: each.left_out for each in (gallery, probes) if each.left_out is not None}
        if sets:
            self.details["left_out"] = [photo for each in sets.values() for photo in each]
        if study.groups is not None:
            self.groups = study.groups.split(probes.names_for_groups(), probes.name)

    @property
    def baseline(self) -> "GalleryTask[Any]":
        """The first probe set that looks as bare as the gallery, or else the one most like it."""
        if len(self.alongside) == 1:
            return self
        return min(self.alongside, key=lambda task: 0 if task.looks_bare else task.shift.size)

    @property
    def looks_bare(self) -> bool:
        return bool(self.shift.size < np.clip(3 * self.shift.noise, *_SHIFT_LIMITS))

    @cached_property
    def shift(self) -> Shift:
        probes, gallery = self._embed_sides(self.study.original, None)
        people = np.intersect1d(self._probes.people, self._gallery.people)
        steps = normalized_for_scoring(
            np.array(
                [
                    normalized_for_scoring(probes.embeddings[self._probes.people == person]).mean(
                        axis=0
                    )
                    - normalized_for_scoring(
                        gallery.embeddings[self._gallery.people == person]
                    ).mean(axis=0)
                    for person in people[spread(len(people), 200)]
                ]
            )
        )
        cosines = (steps @ steps.T)[np.triu_indices(len(steps), 1)]
        if len(cosines) < 2:
            return Shift(1, 0)
        return Shift(float(cosines.mean()), float(cosines.std() / np.sqrt(len(cosines))))

    def sample(self) -> list[np.ndarray]:
        positions = self._gallery.positions
        return [self._gallery.read(positions[at]) for at in spread(len(positions), SAMPLE_SIZE)]

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The worst errors. Without a threshold, another person is one where they come first."""
        if (name, condition) not in self._first_searches:
            return []
        found, threshold = self._first_searches[name, condition]
        own, other = found.genuine_similarity, found.impostor_similarity
        enrolled = np.isfinite(own)
        rejected = enrolled & (own <= (-np.inf if threshold is None else threshold))
        accepted = enrolled & (other >= own) if threshold is None else other > threshold
        mistakes = []
        for same, wrong, faces, similarity in (
            (True, np.flatnonzero(rejected), found.genuine_face, own),
            (False, np.flatnonzero(accepted), found.impostor_face, other),
        ):
            worst_first = np.argsort(similarity[wrong] * (1 if same else -1), kind="stable")
            for probe in wrong[worst_first][:MISTAKES_OF_A_KIND]:
                seen = self._as_seen(name, condition, probe, faces[probe])
                mistakes.append(Mistake(same, float(similarity[probe]), seen))
        return mistakes

    def _embed_sides(
        self, name: str, occlusion: Occlusion | None, mirrored: bool = False
    ) -> tuple[ModelOutput, ModelOutput]:
        """The probes, and the gallery as the study has it embedded. `mirrored` overrules `flip`."""
        on_gallery = occlusion if self.study.covered_side == "both" else None
        gallery = self._embed_gallery(self.study.enroller(name), on_gallery, mirrored)
        return self._embed(self._probes, name, occlusion, mirrored), gallery

    def _embed_gallery(
        self, name: str, occlusion: Occlusion | None, mirrored: bool = False
    ) -> ModelOutput:
        return self._embed(self._gallery, name, occlusion and _apart(occlusion), mirrored)

    def _embed(
        self, people: People, name: str, occlusion: Occlusion | None, mirrored: bool
    ) -> ModelOutput:
        flip, decides = mirrored or self.flip, mirrored or self.decides
        return people.embed(self.study, name, occlusion, flip, decides)

    def _compare(
        self, probes: ModelOutput, gallery: ModelOutput, chosen: Chosen = slice(None)
    ) -> AllAgainstAll:
        asked = probes.embeddings[chosen], self._probes.people[chosen]
        return AllAgainstAll(*asked, gallery.embeddings, self._gallery.people, self._itself[chosen])

    def _as_seen(self, name: str, condition: Condition, probe: int, face: int) -> list[SeenFace]:
        study, occlusion = self.study, self.study.draws(condition)[0]
        on_gallery = _apart(occlusion) if occlusion and study.covered_side == "both" else None
        seen = []
        for people, index, model, draw in (
            (self._probes, probe, name, occlusion),
            (self._gallery, face, study.enroller(name), on_gallery),
        ):
            position = people.positions[index]
            shown = people.short_name(index), people.read(position)
            own = people.name if self._probes.name != self._gallery.name else None
            as_seen = SeenFace.by(study.models[model], *shown, draw, position)
            seen.append(as_seen._replace(set_name=own))
        return seen


def _apart(occlusion: Occlusion) -> Occlusion:
    """Other draws than those of the probes, which may have the same positions."""
    return replace(occlusion, repeat=occlusion.repeat + (1 << 20))
