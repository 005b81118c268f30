"""Searching a million faces beside a bare matrix product, and how importing scales (Linux).

python -m benchmarks.search [FACES]
"""

import logging
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Row, at_most, report, row, side_by_side
from msml import Gallery, Recognizer
from msml.inference.embedding_file import Embeddings
from msml.inference.examination import Examination
from msml.inference.runners.base import Runner
from msml.models.files.calibration import GRID, CoverRise, ImpostorModel, ImpostorTail
from msml.models.files.model_input import ModelInput

_SIZE = 512


def measure(faces: int = 1_000_000) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "gallery.db"
        _enroll(path, faces)
        # A process of its own, so that the peak is that of searching alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return [*pool.submit(_search, path, faces).result(), *measure_imports()]


def measure_imports() -> list[Row]:
    logging.getLogger("msml").setLevel(logging.ERROR)
    model, rows = _model(), []

    def importing(count: int, people: int) -> Callable[[], None]:
        rng = np.random.default_rng(0)
        owners = np.arange(count) * people // count
        looks = rng.standard_normal((people, _SIZE), np.float32)[owners]
        looks += rng.standard_normal(looks.shape, np.float32)
        given = Embeddings(looks, people=owners.astype(str).tolist(), space=model.space)

        def work() -> None:
            with tempfile.TemporaryDirectory() as at, Gallery(f"{at}/g.db", model) as gallery:
                assert gallery.import_embeddings(given).added.total() == count

        return work

    for count, people in ((5_000, 1), (40_000, 10_000)):
        sizes = {
            "all": importing(count, people),
            "tenth": importing(count // 10, people // 10 or 1),
        }
        seconds = side_by_side(sizes, 3, time.process_time)
        work = f"importing {count:,} faces of {'one person' if people == 1 else 'many'}"
        ratio = seconds["all"] / seconds["tenth"]
        rows.append(row(work, "a tenth as many", ratio, at_most(12)))
        rows[-1]["cpu_seconds"] = round(seconds["all"], 2)
    return rows


class _Unused(Runner):
    """Never run. It lends a gallery its space."""

    input_size, sides, batch_size, embedding_size, has_segmentation = 112, (112,), 1, _SIZE, True
    model_input, space = ModelInput(), "made up"

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, None]:
        raise AssertionError("Only embeddings are searched.")


def _model() -> Recognizer:
    """With a calibration like a hardened model's."""
    axis = (_SIZE**-0.5,) * _SIZE
    strangers = ImpostorModel(
        mean=(0,) * _SIZE,
        spread=0.06,
        margin=0.3,
        tail=ImpostorTail(start=0.13, slope=0.02),
        poor=0.1,
        covers={"mask": CoverRise(level=0.1, direction=axis)},
        young=tuple(each / 0.06 for each in axis),
    )
    return Recognizer(_Unused(), calibration=strangers.as_calibration(0, 1e-6, people=2500))


def _faces(count: int, seed: int) -> Examination:
    """Impostors, which is the slow case. Every other one wears a mask."""
    embeddings = np.random.default_rng(seed).standard_normal((count, _SIZE), np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    cover = np.zeros((count, GRID**2), np.float32)
    cover[::2, GRID * 8 :] = 1
    return Examination(embeddings, cover, worn=(["mask", "bare"] * count)[:count])


def _enroll(path: Path, count: int) -> None:
    logging.getLogger("msml").setLevel(logging.ERROR)
    with Gallery(path, _model()) as gallery:
        names, faces = list(map(str, range(count))), _faces(count, seed=0)
        known = Embeddings(faces.embeddings, names, names, names, "made up", True)
        gallery.import_embeddings(replace(known, cover=faces.cover, worn=faces.worn))


def _bytes_held(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _search(path: Path, count: int) -> list[Row]:
    model, batches = _model(), [_faces(probes, seed=1) for probes in (1, 16, 128)]
    before, start = _bytes_held("VmRSS"), time.process_time()
    with Gallery(path, model) as gallery:
        gallery.search(batches[0])
        reading = time.process_time() - start
        gallery.search(batches[-1])
        memory = (_bytes_held("VmHWM") - before) / (4 * _SIZE * count)
        work = f"searching {count:,} faces"
        rows = [row(f"{work}: memory", "the embeddings", memory, at_most(1.5))]
        rows.append({"work": f"{work} for the first time", "cpu_seconds": round(reading, 1)})
        matrix = np.full((count, _SIZE), 0.01, np.float32)
        for batch in batches:
            product = partial(np.matmul, batch.embeddings, matrix.T)
            seconds = side_by_side({"ours": partial(gallery.search, batch), "bare": product}, 3)
            ratio, probes = seconds["ours"] / seconds["bare"], len(batch.embeddings)
            rows.append(row(f"{work} for {probes}: time", "a matrix product", ratio, at_most(1.5)))
    return rows


def main() -> None:
    report(measure(*map(int, sys.argv[1:])))


if __name__ == "__main__":
    main()
