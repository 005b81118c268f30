"""Whether thresholds keep their promises on real people, in pairs and in galleries.

python -m benchmarks.calibration MODEL... [--faces FOLDER] [--cache FOLDER]

Each MODEL is tried under its estimate, and then calibrated on `varied`, which has no labels.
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
from contextlib import closing, contextmanager
from functools import cache as once
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

import masks
from benchmarks.timing import Row
from msml import Gallery, Recognizer
from msml.data import open_inputs
from msml.inference.embedding_file import Embeddings
from msml.inference.examination import Examination
from msml.inference.runners import open_runner
from msml.matching import Match, calibrate
from msml.metrics.roc import fit_threshold
from msml.metrics.similarity import unit_length
from msml.models.files.opened import open_model
from tools.faces_of_nobody import aligned_faces

FAR = 1e-3
_WORN = ("bare", "sunglasses", "masks")
_MOST_PHOTOS, _VISITS = 8, 4
# In standard deviations of strangers: two faces so alike are one person, who comes twice.
_PLAINLY_ONE = 5.5
_SPOILERS: dict[str, Callable[[np.ndarray], Any]] = {
    "blurred by 2 pixels": lambda face: cv2.GaussianBlur(face, (0, 0), 2),
    "shrunk to 20 pixels": lambda face: cv2.resize(
        cv2.resize(face, (20, 20), interpolation=cv2.INTER_AREA), (112, 112)
    ),
    "at JPEG quality 5": lambda face: cv2.imdecode(
        cv2.imencode(".jpg", face, [cv2.IMWRITE_JPEG_QUALITY, 5])[1], cv2.IMREAD_COLOR
    ),
    # A calibration does not draw this.
    "overexposed": lambda face: cv2.convertScaleAbs(face, alpha=2, beta=20),
}
_COVERS = ("under a 30% block", "under a cut-out", "in a drawn mask")


class People(NamedTuple):
    """Examined faces, and whose they are."""

    faces: Examination
    names: np.ndarray

    def take(self, rows: np.ndarray) -> "People":
        return People(self.faces.take(rows), self.names[rows])

    def of(self, names: Any) -> "People":
        return self.take(np.isin(self.names, names))

    def first(self, photos: int) -> "People":
        order = [np.count_nonzero(self.names[:row] == name) for row, name in enumerate(self.names)]
        return self.take(np.less(order, photos))

    def nameless(self) -> "People":
        """Each face as a person of its own."""
        return People(self.faces, np.array([f"face {row}" for row in range(len(self.names))]))

    def centres(self) -> np.ndarray:
        own = np.unique(self.names)[:, None] == self.names
        return unit_length(own @ self.faces.embeddings)


Read = Callable[[str], People]


def measure(model: str, faces: Path, cache: Path | None = None) -> list[Row]:
    logging.getLogger("msml").setLevel(logging.ERROR)
    opened = open_model(model)
    runner = open_runner(opened)
    runner.callers = 1  # The cache is for one thread.
    with tempfile.TemporaryDirectory() as folder:
        name = hashlib.sha256(opened.file.read_bytes()).hexdigest()[:16]
        file = (cache or Path(folder)) / f"{name}.db"
        with closing(sqlite3.connect(file, check_same_thread=False)) as results:
            runner.run = _remembering(runner.run, results)  # type: ignore[method-assign]
            recognizer = Recognizer(runner).for_crops()
            recognizer.calibration = None
            read, rows = once(partial(_read, recognizer, faces)), []
            for source in ("estimated", "calibrated"):
                if source == "calibrated":
                    recognizer.calibration = calibrate(recognizer, faces / "varied").calibration
                for part in (_doors, _together, _sizes, _other_people, _young, _groups, _pairs):
                    rows += [{"thresholds": source} | row for row in part(recognizer, read)]
            return rows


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


def _read(model: Recognizer, faces: Path, name: str) -> People:
    """A folder, 300 of LFW's people, or two bare photos of each ROF person under a change."""
    if name == "fairface":  # Photos, in which the subject is in the middle.
        crops = aligned_faces(faces / "open/fairface", os.environ.get("MSML_DETECTOR"))
        return People(model.examine(crops), np.arange(len(crops)).astype(str))
    if name == "utkface":
        files = sorted(faces.glob("varied/utk-*"))
        return People(model.examine(files), np.array([file.stem for file in files]))
    kinds: list = [("block", {"share": 0.3}), ("cutouts", {"folder": faces / "cutouts"})]
    occluders: dict = dict(zip(_COVERS, [*kinds, ("surgical_mask", {})], strict=True))
    change, rng = _SPOILERS.get(name), np.random.default_rng(0)
    if name in occluders:
        occlude = masks.occluder(occluders[name][0], **occluders[name][1])
        change = lambda face: occlude(face, rng)[0]  # noqa: E731
    inputs, taken, rows = open_inputs(faces / ("rof/bare" if change else name)), Counter[str](), []
    for row, person in enumerate(inputs.people):
        taken[person] += 1
        if not (change or name == "lfw") or (taken[person] <= 2 and len(taken) <= 300):
            rows.append(row)
    seen = model.examine((change or np.asarray)(inputs.image(row)) for row in rows)
    return People(seen, np.array([inputs.people[row] for row in rows]))


@contextmanager
def _enrolled(model: Recognizer, *parts: People) -> Iterator[Gallery]:
    seen = Examination.join(each.faces for each in parts)
    names = np.concatenate([each.names for each in parts]).tolist()
    known: dict = {"cover": seen.cover, "quality": seen.quality, "worn": seen.worn}
    with tempfile.TemporaryDirectory() as folder, Gallery(Path(folder, "g.db"), model) as gallery:
        gallery.import_embeddings(
            Embeddings(seen.embeddings, people=names, space=model.space, **known)
        )
        yield gallery


def _doors(model: Recognizer, read: Read) -> Iterator[Row]:
    """Each half of ROF's people is enrolled in turn, and the other half are the strangers.

    The ceiling is the one threshold that names 1 in 100 of those very strangers.
    """
    rof, outcomes = read("rof/gallery"), defaultdict(list)
    for half in (0, 1):
        known = np.unique(rof.names)[half::2]
        with _enrolled(model, rof.of(known)) as gallery:
            for kind in _WORN:
                seen, names = read(f"rof/{kind}")
                given = np.array([match.name or "" for match in gallery.search(seen)])
                cosines = seen.embeddings @ rof.of(known).centres().T
                is_nearest = known[cosines.argmax(1)] == names
                found = np.isin(names, known), given == names, given != "", is_nearest
                outcomes[kind].append((*found, cosines.max(1)))
    for kind, halves in outcomes.items():
        own, right, named, is_nearest, cosine = map(np.concatenate, zip(*halves, strict=True))
        yield _row(
            f"45 people, {kind}",
            visitors_named=100 * right[own].mean(),
            ceiling=100 * (is_nearest & (cosine > fit_threshold(cosine[~own], 0.01)))[own].mean(),
            strangers_named=100 * named[~own].mean(),
        )


def _together(model: Recognizer, read: Read) -> Iterator[Row]:
    rof, rng = read("rof/gallery"), np.random.default_rng(0)
    figures: dict[str, dict[str, list]] = {kind: defaultdict(list) for kind in _WORN}
    for half in (0, 1):
        known = np.unique(rof.names)[half::2]
        with _enrolled(model, rof.of(known)) as gallery:
            for kind, found in figures.items():
                seen, names = read(f"rof/{kind}")
                unknown = np.flatnonzero(~np.isin(names, known))
                for visit in _visits(names):
                    match, name = gallery.identify_together(seen.take(visit)), names[visit[0]]
                    if name not in known:
                        found["strangers_named"].append(match.name is not None)
                        continue
                    found["visitors_named"].append(match.name == name)
                    if match.name == name:
                        found["own_frames_left_out"].append(len(match.left_out) / len(visit))
                        mixed = gallery.identify_together(seen.take([*visit, rng.choice(unknown)]))
                        slipped = bool(mixed.name) and len(visit) not in mixed.left_out
                        found["a_strangers_frame_named"].append(slipped)
    for kind, found in figures.items():
        shares = {key: 100 * np.mean(found[key]) for key in sorted(found, reverse=True)}
        yield _row(f"45 people, {kind}, three together", **shares)


def _visits(names: np.ndarray) -> Iterator[list[int]]:
    """Up to four different triples of each person's photos."""
    rng = np.random.default_rng(0)
    for name in sorted(set(names)):
        triples = list(combinations(np.flatnonzero(names == name), 3))
        yield from (list(triples[each]) for each in rng.permutation(len(triples))[:_VISITS])


def _sizes(model: Recognizer, read: Read) -> Iterator[Row]:
    rof, named = read("rof/gallery"), defaultdict[str, list[Match]](list)
    for known in np.unique(rof.names).reshape(-1, 6):
        with _enrolled(model, rof.of(known)) as gallery:
            for kind in _WORN:
                seen, names = read(f"rof/{kind}")
                named[kind] += gallery.search(seen.take(~np.isin(names, known)))
    yield _row("strangers named, 6 people", **{kind: _named(named[kind]) for kind in _WORN})
    with _enrolled(model, _adults(read)) as gallery:
        shares = {kind: _named(gallery.search(read(f"rof/{kind}").faces)) for kind in _WORN}
    yield _row("strangers named, 150 people", **shares)


def _other_people(model: Recognizer, read: Read) -> Iterator[Row]:
    """LFW's people, and two crowds of all ages with one photo each, some of whom come twice."""
    for name in ("lfw", "utkface", "fairface"):
        crowd, shares = read(name), {}
        everyone = np.random.default_rng(0).permutation(np.unique(crowd.names))
        for size in (6, 45, 150):
            matches = []
            for known in everyone[: len(everyone) // size * size].reshape(-1, size)[:20]:
                enrolled, rest = crowd.of(known), crowd.take(~np.isin(crowd.names, known))
                strangers = rest.faces.take(~_come_twice(rest, enrolled.centres(), read))
                with _enrolled(model, enrolled) as gallery:
                    matches += gallery.search(strangers)
            shares[f"with_{size}"] = _named(matches)
        yield _row(f"strangers named, {name}", **shares)


def _adults(read: Read) -> People:
    """150 of CFP's people, who are not in ROF too."""
    cfp, sets = read("cfp/gallery"), (read("rof/gallery"), read("rof/bare"))
    rof = People(Examination.join(s.faces for s in sets), np.concatenate([s.names for s in sets]))
    once_only = cfp.take(~_come_twice(cfp, rof.centres(), read))
    return once_only.take(np.arange(150))


def _come_twice(people: People, others: np.ndarray, read: Read) -> np.ndarray:
    seen, names = read("rof/bare")
    usual = (seen.embeddings @ seen.embeddings.T)[names[:, None] != names]
    return (people.faces.embeddings @ others.T).max(1) > usual.mean() + _PLAINLY_ONE * usual.std()


def _young(model: Recognizer, read: Read) -> Iterator[Row]:
    """Children who come twice are not left out, since nothing tells them from the others."""
    adults = _adults(read)
    for age in ("toddlers", "children"):
        young, shares = read("young").of(age).nameless(), {}
        for count, size in product((1, 5), (4, 150)):
            matches = []
            for known in young.names.reshape(-1, count)[:8]:
                with _enrolled(model, young.of(known), adults.take(np.arange(size))) as gallery:
                    matches += gallery.search(young.faces.take(~np.isin(young.names, known)))
            shares[f"{count}_among_{size}"] = _named(matches)
        yield _row(f"other {age} named", **shares)
    rof, (seen, names), shares = read("rof/gallery"), read("rof/sunglasses"), {}
    for key, others in (
        ("beside_adults", adults),
        ("beside_toddlers", read("young").of("toddlers")),
    ):
        with _enrolled(model, rof, others.take(np.arange(5)).nameless()) as gallery:
            shares[key] = 100 * np.mean([match.name for match in gallery.search(seen)] == names)
    yield _row("adults in sunglasses named", **shares)


def _groups(model: Recognizer, read: Read) -> Iterator[Row]:
    groups, rule = read("groups"), model.deciding_rule()
    for title, others in (("alone", []), ("among 150 others", [_adults(read)])):
        shares = {}
        for name in np.unique(groups.names):
            group, matches = groups.of(name).nameless(), []
            for half in (0, 1):
                known, rest = (group.of(group.names[start::2]) for start in (half, 1 - half))
                strangers = rest.faces.take(~_come_twice(rest, known.faces.embeddings, read))
                with _enrolled(model, known, *others) as gallery:
                    matches += gallery.search(strangers)
            shares[str(name)] = _named(matches)
        yield _row(f"strangers of a group named, with 60 of it {title}", **shares)
    called: dict[str, Any] = {"too poor": rule.too_poor(groups.faces)}
    if groups.faces.covered_parts is not None:
        called["too covered"] = rule.too_covered(groups.faces)
        called["covered"] = list(map(bool, groups.faces.covered_parts))
    for what, faces_are in called.items():
        names = np.unique(groups.names).tolist()
        shares = {each: 100 * np.mean(faces_are, where=groups.names == each) for each in names}
        yield _row(f"{what}, by group", **shares)


def _pairs(model: Recognizer, read: Read) -> Iterator[Row]:
    """Both faces are under the condition. A refusal is a miss, but not for the best threshold."""
    rule = model.deciding_rule()
    for name in (*(f"rof/{kind}" for kind in _WORN), *_SPOILERS, *_COVERS):
        seen, names = read(name).first(_MOST_PHOTOS)
        strangers = names[:, None] != names
        same = ~strangers & ~np.eye(len(names), dtype=bool)
        accepts, cosines = rule.accepts(seen, seen), seen.embeddings @ seen.embeddings.T
        yield _row(
            f"pairs, {name}",
            false_accepts_in_1000=1000 * accepts[strangers].mean(),
            true_accepts=100 * accepts[same].mean(),
            at_the_best_threshold=100
            * (cosines > fit_threshold(cosines[strangers], FAR))[same].mean(),
            refused=100 * (~rule.usable(seen)).mean(),
        )


def _named(matches: Sequence[Match]) -> float:
    return 100 * float(np.mean([match.name is not None for match in matches]))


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
