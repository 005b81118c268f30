"""What the two tasks that compare probes with a gallery have in common."""

from dataclasses import replace

import numpy as np

from msml.evaluation.conditions import Condition
from msml.evaluation.embedding import Embedded, Occlusion
from msml.evaluation.people import People
from msml.evaluation.search import Search
from msml.evaluation.snapshots import spread
from msml.evaluation.study import Study
from msml.evaluation.task import MISTAKES_OF_A_KIND, SAMPLE_SIZE, Measured, Mistake, SeenFace, Task


class GalleryTask(Task[Measured]):
    flip: bool
    """Whether an embedding includes the mirror image's."""

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        super().__init__(study, gallery.path, len(probes.people))
        self._gallery = gallery
        self._probes = probes
        self._first_searches: dict[tuple[str, str], tuple[Search, float | None]] = {}
        """By model and condition: the first repeat, and the threshold that judges it."""
        self.details["probes"] = str(probes.path)
        sets = {each.path: each for each in (gallery, probes)}
        if len(sets) > 1:
            self.title = f"{probes.path} against {gallery.path}"
        if gallery.left_out is not None:
            self.details["left_out"] = [
                photo for each in sets.values() for photo in each.left_out or ()
            ]
        if study.groups is not None:
            self.groups = study.groups.split(probes.names_for_groups(), str(probes.path))

    def sample(self) -> list[np.ndarray]:
        positions = self._gallery.positions
        return [self._gallery.read(positions[at]) for at in spread(len(positions), SAMPLE_SIZE)]

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """Without a threshold, another person is a mistake where they come first."""
        found, threshold = self._first_searches[name, condition.name]
        own, other = found.own_similarity, found.other_similarity
        enrolled = np.isfinite(own)
        rejected = enrolled & (own <= (-np.inf if threshold is None else threshold))
        accepted = enrolled & (other >= own) if threshold is None else other > threshold
        mistakes = []
        for same, wrong, faces, similarity in (
            (True, np.flatnonzero(rejected), found.own_face, own),
            (False, np.flatnonzero(accepted), found.other_face, other),
        ):
            worst_first = np.argsort(similarity[wrong] * (1 if same else -1), kind="stable")
            for probe in wrong[worst_first][:MISTAKES_OF_A_KIND]:
                seen = self._as_seen(name, condition, probe, faces[probe])
                mistakes.append(Mistake(same, float(similarity[probe]), seen))
        return mistakes

    def _embed_sides(self, name: str, occlusion: Occlusion | None) -> tuple[Embedded, np.ndarray]:
        """The probes, and the gallery as the study has it embedded."""
        study = self.study
        gallery = self._embed_gallery(
            study.gallery or name, occlusion if study.cover == "both" else None
        )
        return self._probes.embed(study.models[name], occlusion, self.flip), gallery

    def _embed_gallery(self, name: str, occlusion: Occlusion | None) -> np.ndarray:
        model = self.study.models[name]
        return self._gallery.embed(model, occlusion and _apart(occlusion), self.flip).embeddings

    def _as_seen(self, name: str, condition: Condition, probe: int, face: int) -> list[SeenFace]:
        study, occlusion = self.study, self.study.draws(condition)[0]
        on_gallery = _apart(occlusion) if occlusion and study.cover == "both" else None
        seen = []
        for people, index, model, draw in (
            (self._probes, probe, name, occlusion),
            (self._gallery, face, study.gallery or name, on_gallery),
        ):
            position = people.positions[index]
            image = people.read(position)
            if draw is not None:
                image, _ = draw.cover(image, position)
            seen.append(SeenFace.by(study.models[model], people.short_name(position), image))
        return seen


def _apart(occlusion: Occlusion) -> Occlusion:
    """Other draws than those of the probes, which may have the same positions."""
    return replace(occlusion, repeat=occlusion.repeat + (1 << 20))
