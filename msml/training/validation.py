"""Validation during training, on clean and occluded faces, and the table of its scores."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import masks
from msml.assets import faces_of_nobody
from msml.data.faces import spread
from msml.evaluation import PairEvaluator, is_collapsed, rates_at, write_snapshots
from msml.inference import Recognizer
from msml.models import Network
from msml.terminal import format_table
from msml.training.runtime.processes import Processes
from msml.training.sources import Sources, readable_faces
from msml.training.storage.checkpoints import Scores

logger = logging.getLogger(__name__)

_KINDS = ("surgical_mask", "hand", "scarf", "object", "rectangle", "glasses", "ellipse", "polygon")
_HELD_OUT = "held-out faces"
_LABELS = {
    "accuracy": "accuracy",
    "cosine": "cosine to the original",
    "true_accepts": "true accepts",
    "false_accepts": "false accepts",
    "iou": "mask IoU",
}


def crop_recognizer(network: Network) -> Recognizer:
    """A recogniser that takes images as they are, since the run checked them when it began."""
    return Recognizer(network).for_crops()


class Validator:
    """Scores a model on the run's pair files. A `gallery` model embeds each pair's second image."""

    def __init__(
        self, sources: Sources, processes: Processes, gallery: Recognizer | None = None
    ) -> None:
        self._sources, self._processes, self._gallery = sources, processes, gallery
        self._occluder = masks.occluder("mix", weights=dict.fromkeys(_KINDS, 1))
        self._enrolled = [
            None if gallery is None else PairEvaluator(gallery, pairs, processes=processes)
            for pairs in sources.pairs
        ]
        self.images = sum(len(pairs.images) for pairs in sources.pairs) + len(sources.held_out)

    def score(self, model: Recognizer, threshold: float | None) -> Scores:
        """The figures for `SET/clean` and `SET/covered`, with any TAR and FAR at `threshold`."""
        scores, collapsed = {}, False
        for pairs, enrolled in zip(self._sources.pairs, self._enrolled, strict=True):
            evaluator = PairEvaluator(model, pairs, processes=self._processes)
            for condition, occluder in {"clean": None, "covered": self._occluder}.items():
                result = evaluator.evaluate(occluder, gallery=enrolled)
                collapsed |= result.collapsed
                figures = {"accuracy": result.accuracy, "threshold": result.threshold}
                figures |= {"auc": result.auc, "iou": result.iou}
                # People who are held out have no class, so the head's loss has no value for them.
                losses = np.where(pairs.same, 1 - result.similarity, result.similarity.clip(min=0))
                figures["loss"] = float(losses.mean())
                if enrolled is not None:
                    threshold = result.threshold if threshold is None else threshold
                if enrolled is not None and threshold is not None:
                    figures |= rates_at(result.similarity, pairs.same, threshold)._asdict()
                scores[f"{pairs.name}/{condition}"] = figures
        if self._gallery is not None and (faces := self._sources.held_out):
            rng = np.random.default_rng(0)
            originals = self._gallery.embed(faces)
            covered = [self._occluder(face, rng)[0] for face in faces]
            for condition, shown in {"clean": faces, "covered": covered}.items():
                embeddings = model.embed(shown)
                collapsed |= is_collapsed(embeddings)
                cosine = float((embeddings * originals).sum(1).mean())
                scores[f"{_HELD_OUT}/{condition}"] = {"cosine": cosine, "loss": 1 - cosine}
        if collapsed:
            logger.warning(
                "The embeddings have collapsed: different faces give nearly the same one. "
                "If this lasts, lower train.lr or add train.warmup_epochs."
            )
        return scores

    def snapshot(self, model: Recognizer, folder: Path) -> np.ndarray | None:
        """Write pictures of the masks. Gives a sheet that may be kept, since it shows nobody."""
        if not (self._processes.writes and model.has_segmentation):
            return None
        sources, count = self._sources, len(_KINDS)
        if sources.pairs:
            faces = [sources.pairs[0].image(i) for i in spread(len(sources.pairs[0].images), count)]
        else:
            faces = list(readable_faces(sources.faces, spread(len(sources.faces), count)).values())
        sheet = _write_covered(model, faces, folder)
        if sources.is_made_up:
            return sheet
        with TemporaryDirectory() as scratch:
            return _write_covered(model, list(faces_of_nobody()[:count]), Path(scratch))


def _write_covered(model: Recognizer, faces: list[np.ndarray], folder: Path) -> np.ndarray:
    rng, kinds = np.random.default_rng(0), _KINDS[: len(faces)]
    shown = [masks.occluder(kind)(face, rng) for kind, face in zip(kinds, faces, strict=True)]
    pictures, truth = zip(*shown, strict=True)
    return write_snapshots(model, pictures, kinds, folder, truth, overwrite=True)


def mean_quality(scores: Scores, with_covered: bool) -> float | None:
    """The score that chooses the best model: the mean accuracy, or cosine to the teacher.

    It is None if the pair files have only genuine or only impostor pairs.
    """
    rows = [row for name, row in scores.items() if with_covered or name.endswith("/clean")]
    values = [
        value for row in rows if (value := row.get("accuracy", row.get("cosine"))) is not None
    ]
    return float(np.mean(values)) if values else None


def fitted_threshold(scores: Scores) -> float | None:
    """The cosine threshold for clean faces, from the first pair file that gives one."""
    fitted = (row.get("threshold") for name, row in scores.items() if name.endswith("/clean"))
    return next((threshold for threshold in fitted if threshold is not None), None)


def table(columns: dict[str, Scores]) -> str:
    """A line for each figure, and a column for each set of scores."""
    rows = []
    for name, figures in list(columns.values())[-1].items():
        for key, label in _LABELS.items():
            if figures.get(key) is not None:
                values = (_show(key, scores.get(name, {}).get(key)) for scores in columns.values())
                rows.append([f"{name.replace('/', ', ')}: {label}", *values])
    return format_table(["", *columns], rows)


def _show(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if key in ("cosine", "iou") else f"{value:.2%}"
