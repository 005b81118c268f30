"""Time and peak memory to score made-up lists of IJB-C's size, with random embeddings (Linux).

python -m benchmarks.ijb
"""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import at_most, report
from masks import TEMPLATE
from msml.evaluation.embedding import ModelOutput
from msml.evaluation.tasks.ijb import IjbLists, pool_templates, read_ijb_lists, template_similarity
from msml.metrics.iou import no_overlap
from msml.metrics.roc import roc_curve

IMAGES, TEMPLATES, PAIRS = 469_375, 23_124, 15_700_000
_PEOPLE, _EMBEDDING_SIZE, _NOISE = 3_531, 512, 8.0
_LINES_AT_ONCE, _BATCH_SIZE = 100_000, 256


def measure() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        _write_lists(Path(folder) / "meta")
        # A process of its own, so that the peak is that of scoring alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return [pool.submit(_score, Path(folder)).result()]


def _write_lists(meta: Path) -> None:
    meta.mkdir()
    rng = np.random.default_rng(0)
    points = " ".join(f"{value:.3f}" for value in TEMPLATE.ravel())
    with (meta / "ijbc_name_5pts_score.txt").open("w") as file:
        file.writelines(f"{image}.jpg {points} 0.99\n" for image in range(IMAGES))
    with (meta / "ijbc_face_tid_mid.txt").open("w") as file:
        file.writelines(
            f"{image}.jpg {image * TEMPLATES // IMAGES} {image // 4}\n" for image in range(IMAGES)
        )
    with (meta / "ijbc_template_pair_label.txt").open("w") as file:
        for _ in range(PAIRS // _LINES_AT_ONCE):
            first = rng.integers(0, _PEOPLE, _LINES_AT_ONCE).tolist()
            second = rng.integers(_PEOPLE, TEMPLATES, _LINES_AT_ONCE).tolist()
            pairs = zip(first, second, strict=True)
            file.writelines(f"{a} {b} {int(a == b % _PEOPLE)}\n" for a, b in pairs)


def _embeddings(lists: IjbLists) -> Iterator[ModelOutput]:
    rng = np.random.default_rng(0)
    people = rng.standard_normal((_PEOPLE, _EMBEDDING_SIZE), np.float32)
    for start in range(0, IMAGES, _BATCH_SIZE):
        centres = people[lists.templates[start : start + _BATCH_SIZE] % _PEOPLE]
        noise = _NOISE * rng.standard_normal(centres.shape, np.float32)
        yield ModelOutput(centres + noise, no_overlap(len(centres)))


def _score(root: Path) -> dict[str, Any]:
    start = time.process_time()
    lists = read_ijb_lists(root)
    templates = pool_templates(lists, _embeddings(lists)).embeddings
    roc = roc_curve(template_similarity(lists, templates, templates), lists.same)
    assert roc is not None
    return {
        "work": f"scoring {len(lists.pairs):,} IJB pairs of {len(lists.names):,} images",
        "tar_at_1e-04": round(roc.true_accepts_at(1e-4), 4),
        "cpu_seconds": round(time.process_time() - start, 1),
        "peak_megabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        "target": at_most(4000, "peak_megabytes"),
    }


def main() -> None:
    report(measure())


if __name__ == "__main__":
    main()
