"""Whether a calibration keeps its rate on other people, objects and masks.

python -m benchmarks.calibration MODEL [--faces FOLDER] [--cache FOLDER]

It calibrates on half of the people in `cfp/frontal` and tests on the rest, 20 times. MODEL must
give masks. Embedding takes nearly all the time, and `--cache` keeps it for another run.
"""

import argparse
import hashlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import masks
from benchmarks.timing import Row
from msml import Recognizer
from msml.data import open_faces
from msml.images import find_images, read_image
from msml.inference.decisions import Rule
from msml.matching.calibrating import OCCLUDERS, embed_views
from msml.matching.fitting import BARE, fit_calibration
from msml.matching.pairs import View
from msml.models.files.calibration import Calibration
from msml.models.files.formats import find_model_file

FAR, SPLITS = 1e-3, 20
_MASK, _HOPELESS = "surgical_mask", "70% block"


def measure(model: str, faces: Path, cache: Path) -> list[Row]:
    recognizer = Recognizer.load(model)
    cache = cache / hashlib.sha256(find_model_file(model).read_bytes()).hexdigest()[:16]
    cfp = open_faces(faces / "cfp/frontal")
    images, labels = zip(*map(cfp.face, range(len(cfp))), strict=True)
    people = np.array(labels)

    def view(name: str, occluder: masks.Occluder, pictures: Any = images) -> View:
        embed = partial(embed_views, recognizer, pictures, {name: occluder})
        return _cached(cache / f"{name.replace('/', '-')}.npz", lambda: embed()[name])

    nothing = masks.occluder("none")
    drawn = {name: view(name, each) for name, each in {BARE: nothing, **OCCLUDERS}.items()}
    no_masks = {name: each for name, each in drawn.items() if name != _MASK}
    tests = {
        BARE: (drawn[BARE], True),
        "30% block": (view("30% block", masks.occluder("block", share=0.3)), True),
        "cut-outs": (view("cut-outs", masks.occluder("cutouts", folder=faces / "cutouts")), True),
        "drawn masks": (drawn[_MASK], True),
        "drawn masks, left out": (drawn[_MASK], False),
    }
    hopeless = view(_HOPELESS, masks.occluder("block", share=0.7))

    figures: dict[str, list[Row]] = defaultdict(list)
    for split in range(SPLITS):
        order = np.random.default_rng(split).permutation(people.max() + 1)
        fitted = np.isin(people, order[: len(order) // 2])
        fits = {True: _fit(drawn, people, fitted), False: _fit(no_masks, people, fitted)}
        owners, bare = people[~fitted], drawn[BARE].take(~fitted)
        for name, (whole, with_masks) in tests.items():
            tested = whole.take(~fitted)
            figures[name].append(_score(fits[with_masks], tested, tested, owners, owners))
            if name != BARE:
                against_bare = _score(fits[with_masks], tested, bare, owners, owners)
                figures[f"{name}, against bare"].append(against_bare)
        figures[_HOPELESS].append(_too_covered(fits[True], hopeless.take(~fitted)))
    rows = [
        {"work": name, **{key: round(np.median([s[key] for s in splits]), 2) for key in splits[0]}}
        for name, splits in figures.items()
    ]

    everyone = _fit(drawn, people, np.ones(len(people), bool))
    files = {name: find_images(faces / "mfr2" / name) for name in ("masked", "bare")}
    real = {n: view(f"mfr2/{n}", nothing, list(map(read_image, files[n]))) for n in files}
    owner = {n: np.array([int(file.stem.split("_")[0]) for file in files[n]]) for n in files}
    for name, other in (("real masks", "masked"), ("real masks, against bare", "bare")):
        score = _score(everyone, real["masked"], real[other], owner["masked"], owner[other])
        rows.append({"work": name} | {key: round(value, 2) for key, value in score.items()})
    return rows


def _cached(file: Path, make: Callable[[], View]) -> View:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, *make())
    with np.load(file) as arrays:
        return View(*arrays.values())


def _fit(views: dict[str, View], people: np.ndarray, rows: np.ndarray) -> Calibration:
    some = {name: view.take(rows) for name, view in views.items()}
    owners = np.unique(people[rows], return_inverse=True)[1]
    return fit_calibration(some, owners, FAR, follow_cover=True)


def _score(calibration: Calibration, a: View, b: View, of_a: np.ndarray, of_b: np.ndarray) -> Row:
    similarity = a.embeddings @ b.embeddings.T
    rule = Rule(calibration.threshold, "calibrated", calibration)
    accepted = similarity > rule.thresholds(a.cover, b.cover)
    strangers = of_a[:, None] != of_b
    own = ~strangers
    if of_a is of_b:
        np.fill_diagonal(own, False)  # The same photo twice.
    refitted = similarity[own] > np.quantile(similarity[strangers], 1 - FAR)
    at_bare_threshold = similarity[strangers] > calibration.threshold
    return {
        "false_accepts_in_1000": 1000 * float(accepted[strangers].mean()),
        "with_the_bare_threshold": 1000 * float(at_bare_threshold.mean()),
        "true_accepts": 100 * float(accepted[own].mean()),
        "points_over_a_refitted_threshold": 100 * float(accepted[own].mean() - refitted.mean()),
    } | _too_covered(calibration, a)


def _too_covered(calibration: Calibration, view: View) -> Row:
    curves = calibration.cover
    assert curves is not None
    return {"too_covered": 100 * float((curves.hidden(view.cover) > curves.too_covered).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument(
        "--faces", type=Path, default=os.environ.get("MSML_FACES", "../shared/faces")
    )
    parser.add_argument("--cache", type=Path, help="keep the embeddings here, outside the project")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for result in measure(args.model, args.faces, args.cache or Path(folder)):
            print(json.dumps(result))


if __name__ == "__main__":
    main()
