"""The task of finding each probe's person in a gallery."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from msml.data.folders import FolderSet
from msml.data.records import RecordSet
from msml.data.sources import open_faces
from msml.errors import MSMLError
from msml.evaluation.comparison import Mistake, Outcome, Study
from msml.evaluation.conditions import Condition
from msml.evaluation.embedding import Embedded, Occlusion, Overlap, embed_images, occlusions
from msml.evaluation.protocols import Model
from msml.evaluation.scores import unit_length

logger = logging.getLogger(__name__)
_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class People:
    """Some of a data set's faces, each with its person's name or class."""

    faces: RecordSet | FolderSet
    positions: Sequence[int]
    people: np.ndarray

    def select(self, chosen: np.ndarray) -> "People":
        return People(self.faces, np.array(self.positions)[chosen].tolist(), self.people[chosen])

    def embed(self, model: Model, description: str, occlusion: Occlusion | None) -> Embedded:
        return embed_images(
            model, lambda at: self.faces.face(at)[0], self.positions, description, occlusion
        )


def load_people(gallery_path: Path, probe_path: Path | None) -> tuple[People, People]:
    """Gallery and probes. From one set, each person's first face is enrolled and the rest probe."""
    gallery = _open_people(gallery_path)
    if probe_path is None:
        first = np.zeros(len(gallery.people), bool)
        first[np.unique(gallery.people, return_index=True)[1]] = True
        if first.all():
            raise MSMLError(
                f"{gallery_path} has one face of each person, which leaves no probes. "
                "Add more faces, or give --probes."
            )
        return gallery.select(first), gallery.select(~first)
    probes = _open_people(probe_path)
    if type(probes.faces) is not type(gallery.faces):
        raise MSMLError(
            f"Cannot match the people of {probe_path} with those of {gallery_path}: "
            "give two folders with the same names, or two record sets with the same labels."
        )
    enrolled = np.isin(probes.people, gallery.people)
    if not enrolled.any():
        raise MSMLError(
            f"Nobody in {probe_path} is in the gallery {gallery_path}. "
            "A person needs the same folder name, or label, in both."
        )
    if not enrolled.all():
        logger.warning(
            "Leaving out %d probe(s) of people who are not in the gallery, such as '%s'.",
            (~enrolled).sum(),
            probes.people[~enrolled][0],
        )
    return gallery, probes.select(enrolled)


def rank_probes(
    probes: np.ndarray, probe_people: np.ndarray, gallery: np.ndarray, gallery_people: np.ndarray
) -> np.ndarray:
    """Each probe's place, from 1, among people ranked by their best face. Ties count against it."""
    order = np.argsort(gallery_people, kind="stable")
    people, starts = np.unique(gallery_people[order], return_index=True)
    probes, gallery = unit_length(probes), unit_length(gallery)[order]
    own = people.searchsorted(probe_people)[:, None]
    ranks, step = [], max(1, _SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(probes), step):
        rows = slice(start, start + step)
        best = np.maximum.reduceat(probes[rows] @ gallery.T, starts, axis=1)
        ranks.append((best >= np.take_along_axis(best, own[rows], axis=1)).sum(axis=1))
    return np.concatenate(ranks)


class Identification:
    kind = "identify"
    headline = "rank_1"

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        self.source = str(gallery.faces.path)
        self.count = len(probes.people)
        self._gallery = gallery
        self._probes = probes
        self._study = study
        self._enrolled: dict[str, np.ndarray] = {}

    def outcome(self, name: str, condition: Condition) -> Outcome:
        study, runs, overlap = self._study, [], Overlap()
        for occlusion in occlusions(condition.occluder, study.repeats, study.seed):
            gallery = self._enrol(study.gallery or name, occlusion)
            probes = self._probes.embed(study.models[name], "Probes", occlusion)
            runs.append(
                rank_probes(probes.embeddings, self._probes.people, gallery, self._gallery.people)
            )
            overlap += probes.overlap
        trials = {f"rank_{rank}": (np.stack(runs) <= rank).mean(axis=0) for rank in (1, 5)}
        figures = {figure: float(hits.mean()) for figure, hits in trials.items()}
        return Outcome({**figures, "iou": overlap.iou}, trials)

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        return []

    def _enrol(self, name: str, occlusion: Occlusion | None) -> np.ndarray:
        model = self._study.models[name]
        if occlusion is not None and self._study.cover == "both":
            # Other draws than those of the probes, which may have the same positions.
            apart = Occlusion(occlusion.occluder, occlusion.seed, occlusion.repeat + (1 << 20))
            return self._gallery.embed(model, "Gallery", apart).embeddings
        if name not in self._enrolled:
            self._enrolled[name] = self._gallery.embed(model, "Gallery", None).embeddings
        return self._enrolled[name]


def _open_people(path: Path) -> People:
    faces = open_faces(path)
    read_label = faces.label if isinstance(faces, FolderSet) else lambda at: faces.encoded(at)[1]
    labels = np.array([read_label(at) for at in range(len(faces))])
    if (labels < 0).any():
        raise MSMLError(
            f"{path} does not say who is who. Identification needs a folder for each person, "
            "or a record set with labels."
        )
    people = np.array(faces.people)[labels] if isinstance(faces, FolderSet) else labels
    return People(faces, range(len(faces)), people)
