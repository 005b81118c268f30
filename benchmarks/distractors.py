"""Time and peak memory of MegaFace's protocol at its size, with random embeddings (Linux).

python -m benchmarks.distractors
"""

import multiprocessing
import resource
import tempfile
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import at_most, report
from msml.evaluation import evaluate_models
from msml.images import write_image

DISTRACTORS, PEOPLE, FACES_EACH = 1_000_000, 80, 44
_EMBEDDING_SIZE, _NOISE, _ROWS_AT_ONCE = 512, 1.8, 10_000


class _RandomModel:
    """Reads a face's person and number from its first pixel."""

    has_segmentation = False

    def embed(self, faces: Sequence[np.ndarray], *, flip: bool) -> np.ndarray:
        def drawn(*seed: int) -> np.ndarray:
            return np.random.default_rng(seed).standard_normal(_EMBEDDING_SIZE, np.float32)

        return np.stack([drawn(face[0, 0, 0]) + _NOISE * drawn(*face[0, 0]) for face in faces])

    def segment(self, faces: Sequence[np.ndarray]) -> np.ndarray:
        raise NotImplementedError


def measure() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        _write_sets(Path(folder))
        # A process of its own, so that the peak is that of scoring alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return [pool.submit(_score, Path(folder)).result()]


def _write_sets(root: Path) -> None:
    for person in range(PEOPLE):
        for number in range(FACES_EACH):
            face = np.full((8, 8, 3), (person, number, 1), np.uint8)
            write_image(root / "people" / str(person) / f"{number}.png", face)
    rng = np.random.default_rng(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (DISTRACTORS, _EMBEDDING_SIZE)}
    with (
        zipfile.ZipFile(root / "distractors.npz", "w") as archive,
        archive.open("embeddings.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for _ in range(DISTRACTORS // _ROWS_AT_ONCE):
            member.write((rng.random((_ROWS_AT_ONCE, _EMBEDDING_SIZE), np.float32) - 0.5).tobytes())


def _score(root: Path) -> dict[str, Any]:
    start = time.process_time()
    [entry] = evaluate_models(
        {"random": _RandomModel()},
        identify=root / "people",
        distractors=root / "distractors.npz",
        each_in_turn=True,
        same_space=True,
    ).results
    return {
        "work": f"ranking {entry['count']:,} probes among {entry['distractors']:,} distractors",
        "rank_1": round(entry["rank_1"], 4),
        "cpu_seconds": round(time.process_time() - start, 1),
        "peak_megabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        "target": at_most(512, "peak_megabytes"),  # A quarter of the file.
    }


def main() -> None:
    report(measure())


if __name__ == "__main__":
    main()
