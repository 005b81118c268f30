"""The ready-made re-aligner: what it gains with no faces, what it calls covered, and its cost."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import masks
from benchmarks import peers
from benchmarks.hardening import Faces, compare
from benchmarks.real import HARDENED, MOBILEFACENET, SFACE, Real
from benchmarks.timing import Row, at_most, computing, row, run_python
from msml import Recognizer, harden
from msml.image_files import find_images
from msml.images import read_image, write_image
from msml.inference import Aligner, FaceDetector
from msml.inference.photos.alignment import align_face, place_faces
from msml.metrics.roc import fit_threshold
from msml.models.onnx.realigner import COVER_KINDS

_PROBES = ("bare", "sunglasses", "masks")
_BORDER = 24


def measure_gains(real: Real) -> Iterator[Row]:
    """Designs were chosen on every second person of ROF, from the first. The others are unseen."""
    gallery, sets = Faces.read(real.faces / "rof/gallery"), _probes(real)
    unseen = np.unique(gallery.people)[1::2]
    for model in HARDENED:
        original, hardened = _both(real.models / model.file)
        enrolled, fixed = original.embed(gallery.images), None
        for name, probes in sets.items():
            cosines = [each.embed(probes.images) @ enrolled.T for each in (original, hardened)]
            fixed = fixed or _bare_threshold(cosines[0], probes, gallery)
            whole = np.ones(len(probes.people), bool)
            for whom, rows in {
                "all": whole,
                "unseen": np.isin(probes.people, unseen),
            }.items():
                some = Faces([], probes.people[rows])
                result = compare([each[rows] for each in cosines], some, gallery, fixed)
                yield {
                    "work": f"{model.name}, {name}, {len(some.people)} of {whom} people"
                } | result


def measure_framing(real: Real, detector: Path) -> Iterator[Row]:
    """SFace on crops that are aligned as Frigate aligns them, by the eyes alone."""
    cut = partial(_as_frigate_would, detector=FaceDetector(detector))
    gallery, sface = _changed(Faces.read(real.faces / "rof/gallery"), cut), real.models / SFACE.file
    with tempfile.TemporaryDirectory() as folder:
        for number, face in enumerate(real.some_faces(50)):
            write_image(Path(folder, f"{number}.png"), cut(face))
        (original, untaught), (_, taught) = _both(sface), _both(sface, framing=folder)
    enrolled, fixed = original.embed(gallery.images), None
    for name, probes in _probes(real).items():
        probes = _changed(probes, cut)
        before = original.embed(probes.images) @ enrolled.T
        fixed = fixed or _bare_threshold(before, probes, gallery)
        for given, model in {"no crops": untaught, "50 crops": taught}.items():
            cosines = [before, model.embed(probes.images) @ enrolled.T]
            yield {"work": f"Frigate's framing, {given}, {name}"} | compare(
                cosines, probes, gallery, fixed
            )


def measure_worn(real: Real) -> Iterator[Row]:
    names = ["rof/sunglasses", "rof/masks", "mfr2/masked", "rof/bare", "cfp/profile"]
    folders = [real.faces / name for name in names]
    for folder in [*folders, *sorted(real.faces.glob("groups/*/")), *real.faces.glob("young/*/")]:
        worn = place_faces([*map(read_image, find_images(folder))]).worn
        shares = {kind: f"{np.mean(worn == kind):.1%}" for kind in COVER_KINDS}
        yield {"work": f"{folder.parent.name}/{folder.name} ({len(worn)})"} | shares


def measure_cost(real: Real, detector: Path) -> Iterator[Row]:
    photos, sface = find_images(real.faces / "mfr2/photos"), real.models / SFACE.file
    face = masks.occluder("worn_mask")(real.some_faces(1)[0], np.random.default_rng(0))[0][None]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "hardened.onnx")
        commands: dict[str, list[object]] = {
            "harden": ["-m", "msml.cli.harden", sface, "--output", output],
            "verify": ["-m", "msml.cli.verify", sface, *photos[:2], "--detector", detector],
        }
        commands["verify"] += ["--threshold", 0.363]
        seconds = computing(
            {name: partial(run_python, *each) for name, each in commands.items()}, 5
        )
        work = f"Hardening SFace with no faces, start to exit ({seconds['harden']:.2f} s): time"
        yield row(work, "msml-verify", seconds["harden"] / seconds["verify"], at_most(5))

        for model, target in {SFACE: 1.1, MOBILEFACENET: 1.3}.items():
            files = {"original": real.models / model.file, "hardened": output}
            harden(files["original"], output=output)
            fed = Recognizer.load(output).model_input
            for tool, load in {"onnxruntime": peers.onnxruntime, "OpenCV": peers.opencv}.items():
                calls = {name: partial(load(file, fed), face) for name, file in files.items()}
                seconds = computing(calls, 101)
                work = f"The time of {model.name} with the re-aligner, in {tool}"
                limit = at_most(target) if tool == "onnxruntime" else None
                yield row(work, "its original", seconds["hardened"] / seconds["original"], limit)

    aligner = Aligner(detector)
    for name in ("open/london", "mfr2/photos"):
        bare = [*map(read_image, find_images(real.faces / name)[:100])]
        bare = [photo for photo in bare if aligner.faces(photo)[0].worn == "bare"]

        def by_the_points(bare: list[np.ndarray] = bare) -> None:
            for photo in bare:
                align_face(photo, aligner.detector.detect(photo, wanted="largest")[0].points)

        seconds = computing({"plain": by_the_points, "ours": partial(_align, aligner, bare)}, 5)
        work = f"Aligning bare photos of {len(bare[0])} pixels: time"
        yield row(work, "the detector alone", seconds["ours"] / seconds["plain"], at_most(1.1))


def _align(aligner: Aligner, photos: list[np.ndarray]) -> None:
    for photo in photos:
        aligner.faces(photo)


def _probes(real: Real) -> dict[str, Faces]:
    return {name: Faces.read(real.faces / "rof" / name) for name in _PROBES}


def _both(file: Path, framing: str | None = None) -> tuple[Recognizer, Recognizer]:
    with tempfile.TemporaryDirectory() as folder:
        harden(file, output=(output := Path(folder, "hardened.onnx")), framing=framing)
        return Recognizer.load(file).for_crops(), Recognizer.load(output).for_crops()


def _bare_threshold(cosines: np.ndarray, probes: Faces, gallery: Faces) -> float:
    return fit_threshold(cosines[probes.people[:, None] != gallery.people], 1e-3)


def _changed(faces: Faces, change: Callable[[np.ndarray], np.ndarray]) -> Faces:
    return Faces([*map(change, faces.images)], faces.people)


def _as_frigate_would(face: np.ndarray, detector: FaceDetector) -> np.ndarray:
    """With level eyes, at 35% of the height and 30% of the width apart."""
    seen = detector.glance(cv2.copyMakeBorder(face, *(_BORDER,) * 4, cv2.BORDER_CONSTANT))
    points = max(seen, key=lambda each: each.size).points - _BORDER if seen else masks.TEMPLATE
    left, right = points[:2] @ (1, 1j)
    factor = 0.3 * len(face) / (right - left)
    shift = (0.5 + 0.35j) * len(face) - factor * (left + right) / 2
    matrix = np.array(
        [[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]]
    )
    return cv2.warpAffine(face, matrix, face.shape[:2])
