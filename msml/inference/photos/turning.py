"""Which way is up in a photo that has no EXIF tag to say so.

YuNet takes a face on its side or its head for an upright one, and makes up points to match.
Only the score tells, and masked faces score as low, so a doubtful face is tried turned.
"""

from collections.abc import Sequence

import numpy as np

from msml.inference.photos.views import View, close_view
from msml.inference.photos.yunet import MIN_SCORE, Detection, YuNet

_SURELY_UPRIGHT, _NOT_SIDEWAYS, _NOT_SIDEWAYS_IF_TALL, _SURELY_A_FACE = 0.905, 0.885, 0.86, 0.75
_MIN_SCORE_TURNED = 0.7
_CLEAR_LEAD = 0.03
# Few photos are upside down, and a mask turned that way passes for a forehead.
_LEAD_UPSIDE_DOWN = 0.05
_LARGEST_TURNED_BLINDLY = 640
_VIEW_SIDE, _FACE_SIZE = 96, 64


def turns_to_try(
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


def choose_turns(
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
