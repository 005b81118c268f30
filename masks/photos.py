"""Occluders cut from another photo, whose grain and shading no drawing has."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from masks.compose import Pose, cover, enclosed, irregular_outline
from masks.face_masks import surgical_mask
from masks.faces import Occluded, check_face, is_colour
from masks.hands import hand
from masks.objects import held_object, sprig

_DRAWINGS = (*[sprig] * 3, *[held_object] * 2, *[surgical_mask] * 2, hand)
# The others stay in the photo's colours, which are mostly those of skin and hair.
_RECOLOURED_SHARE = 0.6


def paste_patch(face: np.ndarray, source: np.ndarray, rng: np.random.Generator) -> Occluded:
    """Cover `face` with an irregular patch of `source`, enlarged and turned.

    The two images may differ in size, and either may be grey.
    """
    check_face(face)
    check_face(source, "source")
    x, y, zoom, turn, *shape = rng.random(9).tolist()
    box, inside = enclosed(irregular_outline(shape), face)
    patch = _piece(source, face, inside.shape, 0.9 * 3**zoom, (x, y, turn))
    return cover(face, box, inside, _with_channels_of(face, patch))


def paste_textured(face: np.ndarray, source: np.ndarray, rng: np.random.Generator) -> Occluded:
    """Cover `face` with a drawn thing, hand or mask, whose surface is a piece of `source`."""
    check_face(source, "source")
    drawing, zoom, recolour, strength, *place = rng.random(7).tolist()
    drawn, covered = _DRAWINGS[int(drawing * len(_DRAWINGS))](face, rng)
    x, y, width, height = cv2.boundingRect(covered.view(np.uint8))
    if not width:
        return drawn, covered
    box = np.s_[y : y + height, x : x + width]
    piece = _piece(source, face, (height, width), 0.5 * 5**zoom, place)
    if recolour < _RECOLOURED_SHARE and is_colour(source):
        swap = np.eye(3)[rng.permutation(3)] * rng.uniform(0.5, 1)
        piece = cv2.transform(piece, swap + rng.normal(0.05, 0.2, (3, 3)))
    weight = 0.15 + 0.85 * strength
    surface = cv2.addWeighted(_with_channels_of(face, piece), weight, drawn[box], 1 - weight, 0)
    return cover(face, box, covered[box], surface)


def _piece(
    source: np.ndarray, face: np.ndarray, shape: Sequence[int], zoom: float, at: Sequence[float]
) -> np.ndarray:
    """At the scale of `face` times `zoom`, and placed by three uniform random numbers."""
    (down, across), (height, width), (x, y, turn) = shape, source.shape[:2], at
    scale = zoom * math.sqrt(face.shape[0] * face.shape[1] / (height * width))
    pivot = ((0.15 + 0.7 * x) * width, (0.15 + 0.7 * y) * height)
    pose = Pose(pivot, (across / 2, down / 2), (scale, scale), turn * math.tau)
    matrix = np.array(pose.affine()).reshape(2, 3)
    return cv2.warpAffine(source, matrix, (across, down), borderMode=cv2.BORDER_REFLECT)


def _with_channels_of(face: np.ndarray, piece: np.ndarray) -> np.ndarray:
    if is_colour(face) == is_colour(piece):
        return piece
    return cv2.cvtColor(piece, cv2.COLOR_GRAY2RGB if is_colour(face) else cv2.COLOR_RGB2GRAY)
