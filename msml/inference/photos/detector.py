"""Finding faces of all sizes, and their five landmarks, whichever way up the photo is.

A photo is searched in views from coarse to fine. A weak or small find, a hint, counts only if a
close view confirms it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.images import Picture, as_rgb
from msml.inference.photos.yunet import (
    LOWEST_SCORE,
    MIN_SCORE,
    Detection,
    View,
    YuNet,
    close_view,
    fetch_model,
    whole_view,
)

# YuNet finds faces in masks from about this width to ten times it, and bare ones from a third.
_WIDTH_IN_VIEW = 32
# Longest sides of views. The first suits most portraits, and the next one close-ups.
_FIRST_SIDE, _CLOSE_UP_SIDE, _USUAL_FINEST_SIDE, _LARGEST_ENLARGED = 640, 256, 4096, 8192
_LARGEST_STEP = 3.2  # From one view to the next, so that no face falls between them.
_LARGEST_TILE = 1600  # A larger view is searched in tiles, to bound the memory.
# Each further look is another chance to take a thing for a face, so it must be more convincing.
_MORE_IN_FINE_VIEW, _MORE_AFTER_HINT = 0.15, 0.2
_HINTS_PER_MEGAPIXEL = 8
# The points are guesses on a face that is smaller in its view, and drift on a larger one.
_SMALL_FACE, _LARGE_LANDMARK_SPAN = 48, 72
_CLOSE_SIDE, _CLOSE_FACE = 160, 96
_TIGHT_BOX, _SMALLEST_HINT = 96, 16
_BOX_ERROR = 0.1
_BYSTANDER = 1 / 3  # Of the subject's width.
# Scores that decide which way is up.
_SURELY_UPRIGHT, _NOT_SIDEWAYS, _NOT_SIDEWAYS_IF_TALL, _SURELY_A_FACE = 0.905, 0.885, 0.86, 0.75
_MIN_SCORE_TURNED = 0.7
_CLEAR_LEAD = 0.03
# Few photos are upside down, and a mask turned that way passes for a forehead.
_LEAD_UPSIDE_DOWN = 0.05
_LARGEST_TURNED_BLINDLY = 640
_VIEW_SIDE, _FACE_SIZE = 96, 64


class FaceDetector:
    """Finds the faces in a photo, with YuNet. Threads may share one, and then run side by side.

    Args:
        model: YuNet's ONNX file. By default it is taken from the cache, or downloaded into it.
        smallest_face: The width in pixels of the smallest face to look for, 10 or more.
        score: The lowest score of a face that is kept, from 0.3 to 1.

    Raises:
        MSMLError: A setting is out of range, or the file is missing or is not YuNet.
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

    def detect(self, photo: Picture, *, wanted: str = "all") -> list[Detection]:
        """Every face, the largest first, even if the photo lies on its side or upside down.

        Args:
            photo: A path, a file's bytes, a uint8 RGB array or a Pillow image.
            wanted: With "largest" or "central", the search of a portrait ends once any other
                face would be less than a third of the subject's width.
        """
        photo = as_rgb(photo)
        faces: list[Detection] = []
        finest = 0.0
        for number, view in enumerate(self._views(photo)):
            faces += (
                self._search_further(photo, view, faces) if faces else self._search(photo, view)
            )
            finest = max(finest, view.zoom)
            if number and wanted != "all" and _is_portrait(photo, faces, finest, wanted):
                break
        if not faces and max(photo.shape) <= _FIRST_SIDE:
            faces = self._search(photo, _with_margins(photo, _CLOSE_UP_SIDE))
        least = (self.smallest_face or 0) * (1 - _BOX_ERROR)
        kept = (face for face in faces if face.score >= self.score and min(face.box[2:]) >= least)
        return sorted(kept, key=lambda face: -face.size)

    def find(self, photo: Picture) -> np.ndarray:
        """Only the points of `detect`, as (faces, 5, 2)."""
        return np.array([face.points for face in self.detect(photo)]).reshape(-1, 5, 2)

    def glance(self, image: np.ndarray) -> list[Detection]:
        """The faces that one run over a small RGB image shows, the surest first."""
        seen = self._network.scan(View(image, np.eye(3)))
        return [face for face in seen if face.score >= MIN_SCORE]

    def _views(self, photo: np.ndarray) -> Iterator[View]:
        longest = max(photo.shape[:2])
        if longest <= _TIGHT_BOX:
            yield _with_margins(photo, _CLOSE_SIDE)
        finest = min(longest, _USUAL_FINEST_SIDE)
        if self.smallest_face:
            needed = round(longest * _WIDTH_IN_VIEW / self.smallest_face)
            finest = max(1, min(needed, max(longest, _LARGEST_ENLARGED)))
        first = min(finest, longest, _FIRST_SIDE)
        if self.smallest_face and finest <= 1.5 * _FIRST_SIDE:
            first = finest
        yield (view := whole_view(photo, first))
        if first > _CLOSE_UP_SIDE:
            yield view.shrunk(_CLOSE_UP_SIDE)
        steps = math.ceil(math.log(finest / first, _LARGEST_STEP))
        for step in range(1, steps + 1):
            yield whole_view(photo, round(first * (finest / first) ** (step / steps)))

    def _search(self, photo: np.ndarray, view: View) -> list[Detection]:
        """The faces in a view, turned whichever way they look most like faces."""
        hints = self._scan(view)
        found = {0: self._confirm(photo, view, hints, 0)}
        for turns in _turns_to_try(self._network, photo, view, found[0] or hints):
            if faces := self._confirm(photo, view, self._scan(view.turned(turns)), turns):
                found[turns] = faces
        turns, doubtful = _choose_turns(self._network, photo, found)
        return [replace(face, turned=90 * turns, doubtful=doubtful) for face in found[turns]]

    def _search_further(
        self, photo: np.ndarray, view: View, known: list[Detection]
    ) -> list[Detection]:
        """The further faces in a view, once the `known` ones have shown which way is up."""
        turns = known[0].turned // 90
        hints = [hint for hint in self._scan(view.turned(turns)) if not _is_among(hint, known)]
        faces = self._confirm(photo, view, hints, turns)
        return [
            replace(face, turned=known[0].turned, doubtful=known[0].doubtful)
            for face in faces
            if not _is_among(face, known)
        ]

    def _scan(self, view: View) -> list[Detection]:
        hints = [hint for tile in view.tiles(_LARGEST_TILE) for hint in self._network.scan(tile)]
        return sorted(hints, key=lambda hint: -hint.score)

    def _confirm(
        self, photo: np.ndarray, view: View, hints: list[Detection], turns: int
    ) -> list[Detection]:
        """The hints that are faces, each with points from a view that suits its size."""
        faces: list[Detection] = []
        least = min(self.score, MIN_SCORE)  # A higher score would hide which way is up.
        height, width = view.pixels.shape[:2]
        is_fine = max(height, width) > _FIRST_SIDE
        most = sum(hint.score >= least for hint in hints)
        most += _HINTS_PER_MEGAPIXEL * math.ceil(height * width / 1e6)
        for hint in hints[:most]:
            face: Detection | None = hint
            is_small, is_sure = hint.size * view.zoom < _SMALL_FACE, hint.score >= least
            if not is_sure and not (is_small and hint.size >= _SMALLEST_HINT):
                continue
            if is_fine or (is_small and (view.zoom < 1 or not is_sure)):
                needed = least if is_sure else least + _MORE_AFTER_HINT
                if is_fine and hint.score < least + _MORE_IN_FINE_VIEW:
                    needed = max(needed, least + _MORE_IN_FINE_VIEW)
                face = self._look_closer(photo, hint, turns, needed)
            elif np.ptp(hint.points, axis=0).max() * view.zoom >= _LARGE_LANDMARK_SPAN:
                face = self._look_closer(photo, hint, turns, least) or hint
            if face and not any(_is_same(face, other) for other in faces):
                faces.append(face)
        return faces

    def _look_closer(
        self, photo: np.ndarray, hint: Detection, turns: int, least: float
    ) -> Detection | None:
        close = close_view(photo, hint.centre, hint.size * _CLOSE_SIDE / _CLOSE_FACE, _CLOSE_SIDE)
        seen = self._network.scan(close.turned(turns))
        return next((f for f in seen if f.score >= least and _is_same(f, hint)), None)


def check_search(smallest_face: int | None, score: float) -> None:
    """Refuse settings that `FaceDetector` cannot search with."""
    if smallest_face is not None and not smallest_face >= 10:
        raise MSMLError(f"The smallest face must be 10 pixels wide or more, not {smallest_face}.")
    if not LOWEST_SCORE <= score <= 1:
        raise MSMLError(
            f"The detector's score must be from {LOWEST_SCORE} to 1, such as {MIN_SCORE}, "
            f"not {score}."
        )


def _with_margins(photo: np.ndarray, side: int) -> View:
    """YuNet misses a face that fills a tight box."""
    centre = (np.array(photo.shape[1::-1]) - 1) / 2
    return close_view(photo, centre, 1.5 * max(photo.shape[:2]), side)


def _is_portrait(photo: np.ndarray, faces: list[Detection], zoom: float, wanted: str) -> bool:
    """Whether the one face so far is the `wanted` one, whatever finer views might add."""
    if len(faces) != 1 or faces[0].size * _BYSTANDER * zoom < _WIDTH_IN_VIEW:
        return False
    from_middle = np.hypot(*(faces[0].centre - np.array(photo.shape[1::-1]) / 2))
    return wanted == "largest" or bool(from_middle < faces[0].size)


def _is_among(face: Detection, known: list[Detection]) -> bool:
    """Whether it is one of them, or a part of one, such as an eye or a reflection in glasses."""
    return any(
        _is_same(face, other)
        or (face.size < other.size and np.hypot(*(face.centre - other.centre)) < 0.4 * other.size)
        for other in known
    )


def _is_same(face: Detection, other: Detection) -> bool:
    near = np.hypot(*(face.centre - other.centre)) < 0.4 * max(face.size, other.size)
    return bool(near and 0.4 < face.size / other.size < 2.5)


# Which way is up in a photo that has no EXIF tag to say so.
# YuNet takes a face on its side or its head for an upright one, and makes up points to match.
# Only the score tells, and masked faces score as low, so a doubtful face is tried turned.


def _turns_to_try(
    network: YuNet, photo: np.ndarray, view: View, seen: list[Detection]
) -> Sequence[int]:
    """The quarter turns of `view` that may show faces better than those `seen` in it."""
    best = max(seen, key=lambda face: face.score, default=None)
    is_cheap = max(view.pixels.shape) <= _LARGEST_TURNED_BLINDLY
    if is_cheap and (best is None or best.score < _SURELY_A_FACE):
        return 1, 2, 3
    if best is None or best.score > _SURELY_UPRIGHT:
        return ()
    close = _view_of(photo, best)
    not_sideways = _NOT_SIDEWAYS_IF_TALL if best.box[3] > 1.25 * best.box[2] else _NOT_SIDEWAYS
    possible = (2,) if best.score > not_sideways else (1, 2, 3)
    scores = {turns: _score(network, close.turned(turns)) for turns in possible}
    least = max(MIN_SCORE, best.score - _CLEAR_LEAD)
    if max(scores.values()) > least:
        least = max(least, _score(network, close) - _CLEAR_LEAD)
    return [turns for turns in possible if scores[turns] > least]


def _choose_turns(
    network: YuNet, photo: np.ndarray, found: dict[int, list[Detection]]
) -> tuple[int, bool]:
    """Of the faces `found` at each number of turns: the best number, and whether it is doubtful."""
    if len(found) == 1:
        return 0, False
    scores = {turns: _two_scores(network, photo, found[turns], turns) for turns in found}
    best, second = sorted(scores, key=lambda turns: -scores[turns].mean())[:2]
    doubtful = bool(scores[best].mean() - scores[second].mean() < _CLEAR_LEAD)
    # Most photos are upright, so it takes both scores, and a clear lead, to turn one.
    lead = _LEAD_UPSIDE_DOWN if best == 2 else _CLEAR_LEAD
    least = max(_MIN_SCORE_TURNED, scores[0].mean() + lead)
    if scores[best].mean() < least or (scores[best] < scores[0]).any():
        return 0, best != 0 or doubtful
    return best, doubtful


def _two_scores(
    network: YuNet, photo: np.ndarray, faces: list[Detection], turns: int
) -> np.ndarray:
    """The best face's score as it was found, and close up with its mirror image."""
    if not faces:
        return np.zeros(2)
    best = max(faces, key=lambda face: face.score)
    close = _view_of(photo, best).turned(turns)
    mirrored = close._replace(pixels=close.pixels[:, ::-1])
    return np.array([best.score, max(_score(network, close), _score(network, mirrored))])


def _score(network: YuNet, close: View) -> float:
    return max((face.score for face in network.scan(close)), default=0)


def _view_of(photo: np.ndarray, face: Detection) -> View:
    return close_view(photo, face.centre, face.size * _VIEW_SIDE / _FACE_SIZE, _VIEW_SIDE)
