"""From two faces' embeddings and covers to a verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from msml.inference.coverage import covered_parts, covered_share
from msml.models.files.calibration import GRID, Calibration, CoverCurves

ThresholdSource = Literal["given", "calibrated", "calibrated_for_bare", "stated", "saved"]
Parts = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Examined:
    """What a decision needs of N faces. A model without masks gives only the embeddings."""

    embeddings: np.ndarray
    """(N, D) float32, of unit length."""
    cover: np.ndarray | None = None
    """(N, 196) float32: the covered share of each cell of a 14×14 grid."""
    covered: np.ndarray | None = None
    """(N,): the covered share of each image."""
    covered_parts: Sequence[Parts] | None = None

    def cover_or_bare(self) -> np.ndarray:
        if self.cover is None:
            return np.broadcast_to(np.float32(0), (len(self.embeddings), GRID**2))
        return self.cover


class Examiner:
    """Turns a model's passes over faces into what a decision needs.

    `embed` takes a list of RGB faces, and gives their unit embeddings without mirror images.
    """

    def __init__(
        self,
        embed: Callable[[list[np.ndarray]], np.ndarray],
        embedding_size: int,
        has_segmentation: bool,
    ) -> None:
        self._embed, self._size, self._has_segmentation = embed, embedding_size, has_segmentation

    def examine(
        self, passes: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray | None]]
    ) -> Examined:
        """Each pass is a batch of uint8 faces, its unit embeddings, and its masks or None."""
        rows = [np.empty((0, self._size), np.float32)]
        cover, shares, parts = [], [], []
        for _, embeddings, masks in passes:
            rows.append(embeddings)
            for mask in () if masks is None else masks:
                hidden = (mask > 0.5).astype(np.float32)
                cover.append(cv2.resize(hidden, (GRID, GRID), interpolation=cv2.INTER_AREA))
                shares.append(covered_share(mask))
                parts.append(covered_parts(mask))
        if not self._has_segmentation:
            return Examined(np.concatenate(rows))
        cells = np.array(cover, np.float32).reshape(-1, GRID**2).clip(0, 1)
        return Examined(np.concatenate(rows), cells, np.array(shares), parts)


@dataclass(frozen=True)
class Verification:
    similarity: float
    """The cosine between the two faces' embeddings."""
    same: bool | None
    """Whether `similarity` is above `threshold`; None without a threshold."""
    threshold: float | None
    """A cosine."""
    covered: tuple[float, ...] | None
    """The covered share of each of the two faces; None without a segmentation branch."""
    covered_parts: tuple[Parts, ...] | None
    """For each face, which of "eyes", "nose" and "mouth" are covered."""
    threshold_source: ThresholdSource | None = None
    too_covered: bool | None = None
    """Whether either face is so hidden that its owner would usually fail; None if unknown."""
    too_covered_each: tuple[bool, ...] | None = None


@dataclass(frozen=True, eq=False)
class Comparison:
    """`Verification` for every pair of N faces and M others.

    What concerns a pair is an array (N, M). What concerns a face is two sequences, of N and of M.
    """

    similarity: np.ndarray
    same: np.ndarray | None
    threshold: np.ndarray | None
    covered: tuple[np.ndarray, np.ndarray] | None
    covered_parts: tuple[Sequence[Parts], Sequence[Parts]] | None
    threshold_source: ThresholdSource | None
    too_covered: np.ndarray | None
    too_covered_each: tuple[np.ndarray, np.ndarray] | None

    def pair(self, row: int, column: int) -> Verification:
        def of_pair(values: np.ndarray | None) -> object:
            return None if values is None else values[row, column].item()

        def of_faces(sides: tuple[np.ndarray, np.ndarray] | None) -> tuple | None:
            return sides and (sides[0][row].item(), sides[1][column].item())

        parts = self.covered_parts
        return Verification(
            self.similarity[row, column].item(),
            of_pair(self.same),  # type: ignore[arg-type]
            of_pair(self.threshold),  # type: ignore[arg-type]
            of_faces(self.covered),
            parts and (parts[0][row], parts[1][column]),
            self.threshold_source,
            of_pair(self.too_covered),  # type: ignore[arg-type]
            of_faces(self.too_covered_each),
        )


@dataclass(frozen=True)
class Rule:
    """The threshold in force, and where it comes from."""

    threshold: float | None
    """For two bare faces."""
    source: ThresholdSource | None
    calibration: Calibration | None = None
    """The model's, even where a given threshold overrules it."""

    @property
    def curves(self) -> CoverCurves | None:
        """How the threshold follows cover, if it does."""
        return self.calibration.cover if self.calibration and self.source == "calibrated" else None

    @property
    def far(self) -> float | None:
        """The false-accept rate that it keeps, if that is known."""
        return self.calibration.far if self.calibration and self.source != "given" else None

    def thresholds(self, cover: np.ndarray, others: np.ndarray, paired: bool = False) -> np.ndarray:
        """(N, M) for every pair, or (N,) for `paired` rows."""
        assert self.threshold is not None
        if self.curves is None:
            shape = (len(cover),) if paired else (len(cover), len(others))
            return np.broadcast_to(self.threshold, shape)
        return (self.threshold + self.curves.rise(cover, others, paired)).clip(-1, 1)

    def too_covered(self, faces: Examined) -> np.ndarray | None:
        curves = self.calibration.cover if self.calibration else None
        if curves is None or curves.too_covered is None or faces.cover is None:
            return None
        return curves.hidden(faces.cover) > curves.too_covered

    def compare(self, faces: Examined, others: Examined) -> Comparison:
        similarity = (faces.embeddings @ others.embeddings.T).clip(-1, 1)
        threshold = None
        if self.threshold is not None:
            threshold = self.thresholds(faces.cover_or_bare(), others.cover_or_bare())
        hopeless = _both(self.too_covered(faces), self.too_covered(others))
        return Comparison(
            similarity=similarity,
            same=None if threshold is None else similarity > threshold,
            threshold=threshold,
            covered=_both(faces.covered, others.covered),
            covered_parts=_both(faces.covered_parts, others.covered_parts),
            threshold_source=self.source,
            too_covered=None if hopeless is None else np.logical_or.outer(*hopeless),
            too_covered_each=hopeless,
        )


def choose_rule(
    given: float | None,
    stored: float | None,
    is_stated: bool,
    calibration: Calibration | None,
    has_segmentation: bool,
) -> Rule:
    """A given threshold, else the calibration, else the file's own threshold.

    That one `is_stated` if a user or the model's maker chose it, and not training's validation.
    """
    if given is not None:
        return Rule(given, "given", calibration)
    if calibration is None:
        return Rule(stored, None if stored is None else "stated" if is_stated else "saved")
    follows_cover = calibration.cover and has_segmentation
    source: ThresholdSource = "calibrated" if follows_cover else "calibrated_for_bare"
    return Rule(calibration.threshold, source, calibration)


def _both(first: object, second: object) -> tuple | None:
    return None if first is None or second is None else (first, second)
