"""Whether a calibration keeps its promises on other people, in pairs and in a gallery.

python -m benchmarks.calibration MODEL... [--faces FOLDER] [--cache FOLDER]

It calibrates each MODEL to 1 in 1,000 on `cfp/frontal`, and tests on `rof`, `groups` and `lfw`.
Running the model takes nearly all the time, and `--cache` keeps its results for another run.
"""

import argparse
import hashlib
import json
import logging
import os
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from benchmarks.timing import Row
from msml import Gallery, Recognizer
from msml.data import open_inputs
from msml.inference.embedding_file import Embeddings
from msml.inference.examining import Examined
from msml.inference.runners import open_runner
from msml.matching import Match, calibrate
from msml.metrics.thresholds import fit_threshold
from msml.models.files.opening import open_model

FAR = 1e-3
_MOST_PHOTOS = 8
_SPOILERS: dict[str, Callable[[np.ndarray], Any]] = {
    "blurred by 2 pixels": lambda face: cv2.GaussianBlur(face, (0, 0), 2),
    "blurred by 4 pixels": lambda face: cv2.GaussianBlur(face, (0, 0), 4),
    "shrunk to 16 pixels": lambda face: cv2.resize(
        cv2.resize(face, (16, 16), interpolation=cv2.INTER_AREA), (112, 112)
    ),
    "at JPEG quality 5": lambda face: cv2.imdecode(
        cv2.imencode(".jpg", face, [cv2.IMWRITE_JPEG_QUALITY, 5])[1], cv2.IMREAD_COLOR
    ),
    # A calibration does not draw this.
    "overexposed": lambda face: cv2.convertScaleAbs(face, alpha=2, beta=20),
}


class People(NamedTuple):
    """Examined faces, and whose they are."""

    faces: Examined
    names: np.ndarray

    def take(self, rows: np.ndarray) -> "People":
        return People(self.faces.take(rows), self.names[rows])


def measure(model: str, faces: Path, cache: Path | None = None) -> list[Row]:
    logging.getLogger("msml").setLevel(logging.ERROR)
    opened = open_model(model)
    runner = open_runner(opened)
    with tempfile.TemporaryDirectory() as folder:
        name = hashlib.sha256(opened.file.read_bytes()).hexdigest()[:16]
        with closing(sqlite3.connect((cache or Path(folder)) / f"{name}.db")) as results:
            runner.run = _remembering(runner.run, results)  # type: ignore[method-assign]
            recognizer = Recognizer(runner)
            recognizer.calibration = calibrate(recognizer, faces / "cfp/frontal", FAR).calibration
            return [*_pairs(recognizer, faces), *_galleries(recognizer, faces, Path(folder))]


def _remembering(run: Callable, results: sqlite3.Connection) -> Callable:
    results.execute("CREATE TABLE IF NOT EXISTS runs (face PRIMARY KEY, embedding, mask)")

    def remembered(faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        keys = [hashlib.sha256(face.tobytes() + bytes([with_mask])).digest() for face in faces]
        query = "SELECT embedding, mask FROM runs WHERE face = ?"
        if new := [i for i, key in enumerate(keys) if not results.execute(query, [key]).fetchone()]:
            embeddings, masks = run(faces[new], with_mask)
            with results:
                for row, i in enumerate(new):
                    mask = (
                        cv2.imencode(".png", (masks[row] > 0.5).astype(np.uint8))[1].tobytes()
                        if with_mask
                        else None
                    )
                    values = keys[i], embeddings[row].tobytes(), mask
                    results.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", values)
        rows = [results.execute(query, [key]).fetchone() for key in keys]
        masks = [cv2.imdecode(np.frombuffer(mask, np.uint8), -1) for _, mask in rows if mask]
        embeddings = np.stack([np.frombuffer(embedding, np.float32) for embedding, _ in rows])
        return embeddings, np.array(masks, np.float32) if with_mask else None

    return remembered


def _read(
    model: Recognizer, path: Path, photos: int, change: Callable = np.asarray, people: int = 10**6
) -> People:
    """The first `photos` of each of the first `people`."""
    inputs, taken, rows = open_inputs(path), Counter[str](), []
    for row, person in enumerate(inputs.people):
        if taken[person] < photos and (taken[person] or len(taken) < people):
            taken[person] += 1
            rows.append(row)
    faces = model.examine(change(inputs.image(row)) for row in rows)
    return People(faces, np.array([inputs.people[row] for row in rows]))


def _pairs(model: Recognizer, faces: Path) -> Iterator[Row]:
    rule, bare = model.rule(), _read(model, faces / "rof/bare", 4)
    sets = {"bare": bare}
    sets |= {name: _read(model, faces / "rof/bare", 2, spoil) for name, spoil in _SPOILERS.items()}
    sets |= {
        f"in real {k}": _read(model, faces / "rof" / k, _MOST_PHOTOS)
        for k in ("sunglasses", "masks")
    }
    own = _read(model, faces / "cfp/frontal", 4)
    # What a calibration that follows neither cover nor quality would be.
    strangers = (own.faces.embeddings @ own.faces.embeddings.T)[own.names[:, None] != own.names]
    plain, gallery = fit_threshold(strangers, FAR), _read(model, faces / "rof/gallery", 2)
    for name, (seen, names) in sets.items():
        strangers, same = names[:, None] != names, names[:, None] == gallery.names
        similarity = seen.embeddings @ seen.embeddings.T
        too_covered = rule.too_covered(seen)
        yield _row(
            f"pairs, {name}",
            false_accepts_in_1000=1000 * rule.accepts(seen, seen)[strangers].mean(),
            at_one_bare_threshold=1000 * (similarity[strangers] > plain).mean(),
            true_accepts_against_bare=100 * rule.accepts(seen, gallery.faces)[same].mean(),
            true_at_one_bare_threshold=100
            * (seen.embeddings @ gallery.faces.embeddings.T > plain)[same].mean(),
            too_poor=100 * rule.too_poor(seen).mean(),
            too_covered=None if too_covered is None else 100 * too_covered.mean(),
        )
    seen, groups = _read(model, faces / "groups", 120)
    called: dict[str, Any] = {"too poor": rule.too_poor(seen)}
    if seen.covered_parts is not None:
        called |= {
            "too covered": rule.too_covered(seen),
            "covered": list(map(bool, seen.covered_parts)),
        }
    for what, faces_are in called.items():
        shares = {
            each: 100 * np.mean(faces_are, where=groups == each) for each in sorted(set(groups))
        }
        yield _row(f"{what}, by group", **shares)


def _galleries(model: Recognizer, faces: Path, folder: Path) -> Iterator[Row]:
    lfw, rof = _read(model, faces / "lfw", 3, people=150), _read(model, faces / "rof/gallery", 2)
    more = _read(model, faces / "lfw", 1, people=450)
    visitors = {
        k: _read(model, faces / "rof" / k, _MOST_PHOTOS) for k in ("bare", "sunglasses", "masks")
    }
    strangers = {
        "from_the_same_set": more.faces.take(~np.isin(more.names, lfw.names)),
        "from_another": _read(model, faces / "groups", 120).faces,
    }
    for size in (20, 150):
        with Gallery(folder / f"{size}.db", model) as gallery:
            _enroll(gallery, lfw.take(np.isin(lfw.names, list(dict.fromkeys(lfw.names))[:size])))
            named = {kind: _named(gallery.search(seen)) for kind, seen in strangers.items()}
            yield _row(f"strangers named in 100, with {size} people", **named)

    # Each half of ROF's people is enrolled in turn, and the other half are the strangers.
    outcomes: dict[tuple[str, str], list[Any]] = {}
    split, slipped, rng = defaultdict(list), defaultdict(list), np.random.default_rng(0)
    for half in (0, 1):
        known = sorted(set(rof.names))[half::2]
        with Gallery(folder / f"half-{half}.db", model) as gallery:
            _enroll(gallery, rof.take(np.isin(rof.names, known)))
            for kind, (seen, names) in visitors.items():
                visits = list(_visits(names))
                alone = gallery.search(seen)
                one = [(names[row], alone[row]) for row in sorted({r for v in visits for r in v})]
                three = [(names[v[0]], gallery.identify_together(seen.take(v))) for v in visits]
                unknown = np.flatnonzero(~np.isin(names, known))
                for visit, (name, match) in zip(visits, three, strict=True):
                    if match.name == name:
                        split[kind].append(len(match.left_out) / len(visit))
                        mixed = gallery.identify_together(seen.take([*visit, rng.choice(unknown)]))
                        slipped[kind].append(bool(mixed.name) and len(visit) not in mixed.left_out)
                for frames, given in (("one photo", one), ("three together", three)):
                    outcomes.setdefault((kind, frames), []).extend(
                        (name in known, match.name == name, match) for name, match in given
                    )
    for kind in split:
        yield _row(
            f"named visitors {kind}, three together",
            own_frames_left_out=100 * np.mean(split[kind]),
            a_strangers_frame_named=100 * np.mean(slipped[kind]),
        )
    for (kind, frames), answers in outcomes.items():
        others = [match for is_known, _, match in answers if not is_known]
        bar = fit_threshold([_margin(match) for match in others], 0.01)
        own = [(is_right, match) for is_known, is_right, match in answers if is_known]
        yield _row(
            f"45 people, visitors {kind}, {frames}",
            missed=100 * np.mean([not is_right for is_right, _ in own]),
            strangers_named=_named(others),
            missed_at_1_stranger_in_100=100 * np.mean([_margin(match) <= bar for _, match in own]),
        )


def _visits(names: np.ndarray) -> Iterator[list[int]]:
    """Up to eight different triples of each person's photos."""
    rng = np.random.default_rng(0)
    for name in sorted(set(names)):
        triples = list(combinations(np.flatnonzero(names == name), 3))
        yield from (list(triples[each]) for each in rng.permutation(len(triples))[:_MOST_PHOTOS])


def _enroll(gallery: Gallery, people: People) -> None:
    seen, quality = people.faces, gallery.model.rule().traits(people.faces).quality
    gallery.import_embeddings(
        Embeddings(
            seen.embeddings,
            people=people.names.tolist(),
            space=gallery.model.space,
            cover=seen.cover,
            quality=quality,
        )
    )


def _named(matches: Sequence[Match]) -> float:
    return 100 * float(np.mean([match.name is not None for match in matches]))


def _margin(match: Match) -> float:
    return (
        -2
        if match.too_poor or match.too_covered
        else (match.similarity or 0) - (match.threshold or 0)
    )


def _row(work: str, **figures: Any) -> Row:
    return {"work": work} | {key: round(float(v), 2) for key, v in figures.items() if v is not None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument(
        "--faces", type=Path, default=os.environ.get("MSML_FACES", "../shared/faces")
    )
    parser.add_argument("--cache", type=Path, help="a folder outside the project")
    args = parser.parse_args()
    for model in args.models:
        for result in measure(model, args.faces, args.cache):
            print(json.dumps({"model": Path(model).name} | result))


if __name__ == "__main__":
    main()
