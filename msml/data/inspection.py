"""Checking every image of a data set, and summing it up."""

import statistics
from collections import Counter
from typing import Any

import numpy as np

from msml.data.folders import FolderSet
from msml.data.pairs import PairSet
from msml.data.records import RecordSet
from msml.errors import DamagedRecordError
from msml.progress import track


def inspect_faces(faces: RecordSet | FolderSet) -> dict[str, Any]:
    """Counts and sizes, with a message in `damaged` for each face that training would stop at."""
    classes = faces.num_classes
    sizes: Counter[str] = Counter()
    images_per_class: Counter[int] = Counter()
    damaged = []
    rendered = 0
    for index in track(range(len(faces)), "Checking", len(faces)):
        try:
            face, label = faces.face(index)
            sizes[_size(face)] += 1
            if classes is not None and 0 <= label < classes:
                images_per_class[label] += 1
            elif classes is not None:
                damaged.append(
                    f"{faces.describe(index)}: the label {label} is outside 0-{classes - 1}."
                )
            rendered += faces.rendered(index) is not None
        except DamagedRecordError as error:
            damaged.append(str(error))
    return {
        "kind": "record set" if isinstance(faces, RecordSet) else "image folder",
        "path": str(faces.path),
        "images": len(faces),
        "classes": classes,
        "empty_classes": (classes or 0) - len(images_per_class),
        "images_per_person": _spread(list(images_per_class.values())),
        "sizes": dict(sizes.most_common()),
        "rendered_masks": rendered,
        "damaged": damaged,
    }


def inspect_pairs(pairs: PairSet) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    damaged = []
    for index in track(range(len(pairs.images)), "Checking", len(pairs.images)):
        try:
            sizes[_size(pairs.image(index))] += 1
        except DamagedRecordError as error:
            damaged.append(str(error))
    return {
        "kind": "pair file",
        "path": str(pairs.path),
        "pairs": len(pairs.same),
        "same": int(pairs.same.sum()),
        "images": len(pairs.images),
        "distinct_images": len(set(pairs.images)),
        "sizes": dict(sizes.most_common()),
        "damaged": damaged,
    }


def _size(image: np.ndarray) -> str:
    return f"{image.shape[1]}x{image.shape[0]}"


def _spread(counts: list[int]) -> dict[str, float] | None:
    if not counts:
        return None
    return {"min": min(counts), "median": statistics.median(counts), "max": max(counts)}
