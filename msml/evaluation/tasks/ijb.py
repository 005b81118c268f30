"""The task of IJB-B and IJB-C: comparing templates, each pooled from many images."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from msml.data.faces import spread
from msml.errors import MSMLError, choices_hint
from msml.evaluation.conditions import Condition, Occlusion
from msml.evaluation.embedding import ModelOutput, run_model
from msml.evaluation.scores import mean_of_defined, unit_length
from msml.evaluation.study import Study
from msml.evaluation.tasks.base import SAMPLE_SIZE, Chosen, Outcome, ScoringTask, roc_figures
from msml.evaluation.tasks.ijb_lists import IjbLists
from msml.images import read_image
from msml.inference.photos.alignment import align_face
from msml.metrics.overlap import no_overlap, pooled_iou
from msml.metrics.roc import mean_curve, roc_curve
from msml.parallel import map_in_threads
from msml.progress import track

IjbWeights = Literal["length", "unit"]
WEIGHTS = get_args(IjbWeights)
_PAIRS_AT_ONCE = 256  # Their rows stay in the processor's cache.


def check_images(lists: IjbLists) -> IjbLists:
    """Find a missing picture now, rather than hours into the run."""
    missing = [name for name in lists.names if not _picture(lists, name).is_file()]
    if missing:
        raise MSMLError(
            f"{_picture(lists, missing[0])} does not exist. {len(missing)} of the "
            f"{len(lists.names)} pictures listed in {lists.root / 'meta'} are missing."
        )
    return lists


def pool_templates(lists: IjbLists, embedded: Iterable[ModelOutput]) -> ModelOutput:
    """Sum batches of images, in the order of the lists, into unit-length templates.

    An embedding's own length is part of its weight.
    """
    sums, overlaps, start = np.zeros(0), no_overlap(len(lists.numbers)), 0
    for batch in embedded:
        if start == 0:
            sums = np.zeros((len(lists.numbers), batch.embeddings.shape[1]))
        rows = slice(start, start + len(batch.embeddings))
        weighted = batch.embeddings * lists.weights[rows, None]
        np.add.at(sums, lists.templates[rows], weighted)
        np.add.at(overlaps, lists.templates[rows], batch.overlaps)
        start = rows.stop
    return ModelOutput(unit_length(sums).astype(np.float32), overlaps)


def template_similarity(lists: IjbLists, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    similarity = np.empty(len(lists.pairs), np.float32)
    for start in range(0, len(similarity), _PAIRS_AT_ONCE):
        rows = slice(start, start + _PAIRS_AT_ONCE)
        left, right = lists.pairs[rows].T
        similarity[rows] = np.einsum("ij,ij->i", first[left], second[right])
    return similarity


class _Draw(NamedTuple):
    similarity: np.ndarray
    overlaps: np.ndarray
    """For each template."""


class Ijb(ScoringTask[list[_Draw]]):
    kind = "ijb"
    headline = "tar"
    usual_rates = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
    usual_headline_rate = 1e-4

    def __init__(self, lists: IjbLists, study: Study, weights: IjbWeights = "length") -> None:
        if weights not in WEIGHTS:
            raise MSMLError(f"Unknown IJB weights '{weights}'. {choices_hint(weights, WEIGHTS)}")
        super().__init__(study, str(lists.root), len(lists.pairs))
        self.details["ijb_weights"] = weights
        self._lists = lists
        self._weights = weights
        self._clean: dict[str, ModelOutput] = {}
        if study.groups is not None:
            templates = study.groups.split([[str(number)] for number in lists.numbers], self.source)
            self.groups = {group: chosen[lists.pairs[:, 0]] for group, chosen in templates.items()}

    def sample(self) -> list[np.ndarray]:
        return [read_face(self._lists, at) for at in spread(len(self._lists.names), SAMPLE_SIZE)]

    def _measure(self, name: str, condition: Condition) -> list[_Draw]:
        study, draws = self.study, []
        for occlusion in study.draws(condition):
            first = second = self._templates(name, occlusion)
            other = (study.enroller(name), occlusion if study.covered_side == "both" else None)
            if other != (name, occlusion):
                second = self._templates(*other)
            similarity = template_similarity(self._lists, first.embeddings, second.embeddings)
            draws.append(_Draw(similarity, first.overlaps))
        return draws

    def _summarise(self, draws: list[_Draw], chosen: Chosen) -> Outcome:
        same = self._lists.same[chosen]
        curves = [roc for draw in draws if (roc := roc_curve(draw.similarity[chosen], same))]
        templates = chosen if isinstance(chosen, slice) else np.unique(self._lists.pairs[chosen, 0])
        figures = {
            "tar": mean_of_defined(roc.true_accepts_at(self.details["far"]) for roc in curves),
            **roc_figures(curves, self.rates, int((~same).sum())),
            "iou": pooled_iou([draw.overlaps[templates] for draw in draws]),
        }
        if not curves:
            return Outcome(figures, {})
        accepted = [
            _best(draw.similarity[chosen][same], roc.true_accepts_at(self.details["far"]))
            for draw, roc in zip(draws, curves, strict=True)
        ]
        return Outcome(figures, {"tar": np.mean(accepted, axis=0)}, mean_curve(curves))

    def _templates(self, name: str, occlusion: Occlusion | None) -> ModelOutput:
        if occlusion is not None:
            return pool_templates(self._lists, self._embed(name, occlusion))
        if name not in self._clean:
            self._clean[name] = pool_templates(self._lists, self._embed(name, None))
        return self._clean[name]

    def _embed(self, name: str, occlusion: Occlusion | None) -> Iterator[ModelOutput]:
        model = self.study.models[name]
        rows = range(len(self._lists.names))
        # Loose crops are large, and one core cannot decode them as fast as a GPU embeds.
        faces = map_in_threads(partial(read_face, self._lists), track(rows, self.source, len(rows)))
        if self._weights == "length":
            return run_model(model, enumerate(faces), occlusion, normalize=False)
        steps = run_model(model, enumerate(faces), occlusion)
        return (step._replace(embeddings=unit_length(step.embeddings)) for step in steps)


def _picture(lists: IjbLists, name: str) -> Path:
    return lists.root / "loose_crop" / name


def read_face(lists: IjbLists, index: int) -> np.ndarray:
    path = _picture(lists, lists.names[index])
    picture = read_image(path)
    try:
        return align_face(picture, lists.points[index])
    except MSMLError as error:
        raise MSMLError(f"Cannot align {path}: {error}") from None


def _best(scores: np.ndarray, share: float) -> np.ndarray:
    """Which scores are in the highest `share`."""
    return np.argsort(np.argsort(-scores)) < round(share * len(scores))
