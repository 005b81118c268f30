"""Finding training images in the pair files, where they would flatter every score."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import cv2
import numpy as np

from msml.data.faces import even_sample
from msml.errors import DamagedRecordError
from msml.training.sources import Sources

_SIDE = 16
# A copy stays above this when it is compressed again or resized, and another photo stays below.
_SAME_PICTURE = 0.997
_CHUNK = 512
_ENOUGH_OF_A_PAIR_FILE = 1024


def overlap_warnings(sources: Sources) -> list[str]:
    """One for each pair file that holds training images, or mirrored or re-encoded copies."""
    faces, warnings = sources.faces, list[str]()
    if not sources.pairs or sources.is_synthetic:
        return warnings
    rows = even_sample(len(faces))
    trained = _thumbnails(lambda row: faces.face(row)[0], rows).reshape(-1, _SIDE * _SIDE)
    for pairs in sources.pairs:
        distinct = list({image: row for row, image in enumerate(pairs.images)}.values())
        # The smaller the share of the training set in view, the more it takes to meet a copy.
        most = _ENOUGH_OF_A_PAIR_FILE * len(faces) // len(rows)
        shown = _thumbnails(pairs.image, [distinct[at] for at in even_sample(len(distinct), most)])
        copies = sum(
            _count_copies(shown[at : at + _CHUNK], trained) for at in range(0, len(shown), _CHUNK)
        )
        if copies:
            among = "" if len(rows) == len(faces) else f" among {len(rows):,} of the faces alone"
            warnings.append(
                f"{pairs.path} holds training images: {copies:,} of the {len(shown):,} that were "
                f"compared{among}. So its scores are too high, and mislead the choice of the best "
                "model and its threshold. Validate on other people, as `msml-pack --holdout` "
                "sets them aside."
            )
    return warnings


def _thumbnails(image: Callable[[int], np.ndarray], rows: Iterable[int]) -> np.ndarray:
    """Grey, and scaled so that a product of two is their correlation."""
    found = []
    for row in rows:
        with suppress(DamagedRecordError):  # Reported when it is used.
            grey = cv2.cvtColor(image(row), cv2.COLOR_RGB2GRAY)
            found.append(cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))
    small = np.array(found, np.float32).reshape(-1, _SIDE, _SIDE)
    small -= small.mean((1, 2), keepdims=True)
    return small / np.linalg.norm(small, axis=(1, 2), keepdims=True).clip(min=1)


def _count_copies(shown: np.ndarray, trained: np.ndarray) -> int:
    views = np.stack([shown, shown[:, :, ::-1]]).reshape(2, len(shown), -1)
    return int((views @ trained.T > _SAME_PICTURE).any((0, 2)).sum())
