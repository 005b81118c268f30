"""Noticing photos that are given where aligned faces are needed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from masks import TEMPLATE
from msml.errors import MSMLError
from msml.images import resize
from msml.inference.alignment import TEMPLATE_SIZE, is_plainly_unaligned
from msml.inference.detector import FaceDetector

logger = logging.getLogger(__name__)

_SAMPLE = 32
_MARGIN = 24  # The detector places its points better with some room around the face.


def warn_if_unaligned(
    count: int,
    image: Callable[[int], np.ndarray],
    source: str,
    way_out: str = "Add --align.",
    detector: FaceDetector | str | Path | None = None,
) -> bool:
    """Look at a sample of `count` images, and log one warning if they are no aligned faces.

    `source` names them in the warning, and `way_out` ends it. Without `detector`, the cached one
    is used, and if there is none only the images' sizes are judged: nothing is downloaded.
    Images that cannot be read are passed over.
    """
    if not isinstance(detector, FaceDetector):
        detector = FaceDetector(detector) if detector else FaceDetector.at_hand()
    evidence = _evidence(count, image, detector)
    if evidence:
        logger.warning(
            "%s: these look like photos and not aligned faces, since %s. "
            "Results on unaligned faces mean little. %s",
            source,
            evidence,
            way_out,
        )
    return bool(evidence)


def _evidence(
    count: int, image: Callable[[int], np.ndarray], detector: FaceDetector | None
) -> str | None:
    found = []
    for index in np.linspace(0, count - 1, min(count, _SAMPLE)).round().astype(int).tolist():
        with suppress(MSMLError):
            picture = image(index)
            if is_plainly_unaligned(picture):
                return "one is {}×{}".format(*picture.shape[1::-1])
            if detector:
                view = cv2.copyMakeBorder(resize(picture, TEMPLATE_SIZE), *[_MARGIN] * 4, 0)
                found += [face.points - _MARGIN for face in detector.scan(view, 1)[:1]]
    if not found:
        return None
    points = np.array(found)
    size = np.median(np.sqrt(points.var(axis=1).sum(axis=1) / TEMPLATE.var(axis=0).sum()))
    if abs(np.log(size)) > 0.17 + 0.3 / np.sqrt(len(found)):
        return f"their faces are {size:.0%} of the template's size"
    return None
