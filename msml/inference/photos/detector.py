"""Finding faces and their five landmarks: where to look in a photo, and which way is up."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.images import Picture, as_rgb
from msml.inference.photos.views import View, close_view, whole_view
from msml.inference.photos.yunet import Detection, YuNet, cached_model, fetch_model

# YuNet knows faces of about 10 to 300 pixels. If the first view shows none, the second finds a
# close-up, the third a distant face and the last a distant face in a mask.
_LONGEST_SIDES = (640, 256, 1600, 3072)
_LARGEST_PASS = 1600  # A larger view is searched in tiles, to bound the memory.
MIN_SCORE = 0.6  # OpenCV's default, 0.9, misses many faces in masks.
# Each further look is another chance to take a thing for a face, so it must be more convincing.
_MIN_SCORE_AFTER_HINT, _MIN_SCORE_TURNED = 0.8, 0.7
_MOST_HINTS = 8
# The points are guesses on a face that is smaller in its view, and drift on a larger one.
_SMALL_FACE, _LARGE_LANDMARK_SPAN = 48, 72
# Close views: their side, and the face's size in them.
_FOR_LANDMARKS, _FOR_TURNING = (160, 96), (96, 64)

# YuNet takes a face on its side or its head for an upright one, and makes up points to match.
# Only the score tells, and masked faces score as low, so a doubtful face is tried turned.
_SURELY_UPRIGHT, _NOT_SIDEWAYS, _NOT_SIDEWAYS_IF_TALL, _SURELY_A_FACE = 0.905, 0.885, 0.86, 0.75
_CLEAR_LEAD = 0.03
# Few photos are upside down, and a mask turned that way passes for a forehead.
_LEAD_UPSIDE_DOWN = 0.05


class FaceDetector:
    """YuNet, from `model` or else from the cache, which is filled on first use.

    Threads may share one, and then run side by side.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        smallest_face: int | None = None,
        score: float = MIN_SCORE,
    ) -> None:
        check_search(smallest_face, score)
        self.smallest_face, self.score = smallest_face, score
        self._network = YuNet(Path(model) if model else fetch_model())

    @classmethod
    def at_hand(cls) -> "FaceDetector | None":
        """The cached detector, or None where it would have to be downloaded."""
        model = cached_model()
        return cls(model) if model else None

    def detect(self, photo: Picture) -> list[Detection]:
        """Every face, the largest first, even if the photo lies on its side or upside down."""
        photo = as_rgb(photo)
        for side in dict.fromkeys(min(side, max(photo.shape[:2])) for side in _LONGEST_SIDES):
            if faces := self._search(photo, whole_view(photo, side)):
                break
        faces = [
            f for f in faces if f.score >= self.score and f.box[2] >= (self.smallest_face or 0)
        ]
        return sorted(faces, key=lambda face: -face.size)

    def find(self, photo: Picture) -> np.ndarray:
        """Only the points of `detect`, as (faces, 5, 2)."""
        return np.array([face.points for face in self.detect(photo)]).reshape(-1, 5, 2)

    def glance(self, image: np.ndarray) -> list[Detection]:
        """The faces that one pass over a small RGB image shows, the surest first."""
        seen = self._network.scan(View(image, np.eye(3)))
        return [face for face in seen if face.score >= MIN_SCORE]

    def _search(self, photo: np.ndarray, view: View) -> list[Detection]:
        """The faces in a view, turned whichever way they look most like faces."""
        hints = self._scan(view)
        found = {0: self._confirm(photo, view, hints, 0)}
        for turns in self._turns_to_try(photo, view, found[0] or hints):
            if faces := self._confirm(photo, view, self._scan(view.turned(turns)), turns):
                found[turns] = faces
        if len(found) == 1:
            return found[0]
        scores = {turns: self._opinions(photo, found[turns], turns) for turns in found}
        best, second = sorted(scores, key=lambda turns: -scores[turns].mean())[:2]
        doubtful = scores[best].mean() - scores[second].mean() < _CLEAR_LEAD
        # Most photos are upright, so it takes both opinions, and a clear lead, to turn one.
        lead = _LEAD_UPSIDE_DOWN if best == 2 else _CLEAR_LEAD
        least = max(_MIN_SCORE_TURNED, scores[0].mean() + lead)
        if scores[best].mean() < least or (scores[best] < scores[0]).any():
            best, doubtful = 0, best != 0 or doubtful
        return [replace(face, turned=90 * best, doubtful=bool(doubtful)) for face in found[best]]

    def _scan(self, view: View) -> list[Detection]:
        hints = [hint for tile in view.tiles(_LARGEST_PASS) for hint in self._network.scan(tile)]
        return sorted(hints, key=lambda hint: -hint.score)

    def _turns_to_try(self, photo: np.ndarray, view: View, seen: list[Detection]) -> Sequence[int]:
        best = max(seen, key=lambda face: face.score, default=None)
        is_cheap = max(view.pixels.shape) <= _LONGEST_SIDES[0]
        if is_cheap and (best is None or best.score < _SURELY_A_FACE):
            return 1, 2, 3
        if best is None or best.score > _SURELY_UPRIGHT:
            return ()
        close = _view_of(photo, best, *_FOR_TURNING)
        not_sideways = _NOT_SIDEWAYS_IF_TALL if best.box[3] > 1.25 * best.box[2] else _NOT_SIDEWAYS
        possible = (2,) if best.score > not_sideways else (1, 2, 3)
        scores = {turns: self._score(close.turned(turns)) for turns in possible}
        least = max(MIN_SCORE, best.score - _CLEAR_LEAD)
        if max(scores.values()) > least:
            least = max(least, self._score(close) - _CLEAR_LEAD)
        return [turns for turns in possible if scores[turns] > least]

    def _opinions(self, photo: np.ndarray, faces: list[Detection], turns: int) -> np.ndarray:
        """The best face's score as it was found, and close up with its mirror image."""
        if not faces:
            return np.zeros(2)
        best = max(faces, key=lambda face: face.score)
        close = _view_of(photo, best, *_FOR_TURNING).turned(turns)
        mirrored = close._replace(pixels=close.pixels[:, ::-1])
        return np.array([best.score, max(self._score(close), self._score(mirrored))])

    def _score(self, close: View) -> float:
        return max((face.score for face in self._network.scan(close, fixed_size=True)), default=0)

    def _confirm(
        self, photo: np.ndarray, view: View, hints: list[Detection], turns: int
    ) -> list[Detection]:
        """The hints that are faces, each with points from a view that suits its size."""
        faces: list[Detection] = []
        sure = sum(hint.score >= MIN_SCORE for hint in hints)
        for hint in hints[: sure + _MOST_HINTS]:
            face: Detection | None = hint
            if view.zoom < 1 and hint.size * view.zoom < _SMALL_FACE:
                face = self._look_closer(photo, hint, turns)
            elif hint.score < MIN_SCORE:
                continue
            elif np.ptp(hint.points, axis=0).max() * view.zoom >= _LARGE_LANDMARK_SPAN:
                face = self._look_closer(photo, hint, turns) or hint
            if face and not any(_is_same(face, other) for other in faces):
                faces.append(face)
        return faces

    def _look_closer(self, photo: np.ndarray, hint: Detection, turns: int) -> Detection | None:
        close = _view_of(photo, hint, *_FOR_LANDMARKS).turned(turns)
        seen = self._network.scan(close, fixed_size=True)
        least = MIN_SCORE if hint.score >= MIN_SCORE else _MIN_SCORE_AFTER_HINT
        return next((f for f in seen if f.score >= least and _is_same(f, hint)), None)


def check_search(smallest_face: int | None, score: float) -> None:
    if smallest_face is not None and not smallest_face >= 10:
        raise MSMLError(f"The smallest face must be 10 pixels wide or more, not {smallest_face}.")
    if not 0.3 <= score <= 1:
        raise MSMLError(f"The detector's score must be from 0.3 to 1, such as 0.6, not {score}.")


def _view_of(photo: np.ndarray, face: Detection, side: int, face_size: int) -> View:
    return close_view(photo, face.centre, face.size * side / face_size, side)


def _is_same(face: Detection, other: Detection) -> bool:
    near = np.hypot(*(face.centre - other.centre)) < 0.4 * max(face.size, other.size)
    return bool(near and 0.4 < face.size / other.size < 2.5)
