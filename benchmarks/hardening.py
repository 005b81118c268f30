"""What hardening gains: python -m benchmarks.hardening ORIGINAL MODEL... [--faces FOLDER]

Probes go through each model and the gallery through the original, without mirrors. The folder
needs cfp/{gallery,frontal,profile}, mfr2/{bare,masked}, groups/ and cutouts/.
"""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import masks
from msml import Recognizer
from msml.evaluation import score_all_pairs
from msml.images import find_images, read_image
from msml.inference.coverage import is_called_covered

_DRAWS = 2


class Faces:
    def __init__(
        self, folder: Path, person: Callable[[Path], str] = lambda p: p.parent.name
    ) -> None:
        files = find_images(folder)
        self.images = [read_image(file) for file in files]
        self.people = np.array([person(file) for file in files])

    def covered(self, occluder: masks.Occluder, seed: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [occluder(image, rng)[0] for image in self.images]


class UprightCutouts:
    """Each lies wholly in the picture, so it hides more of the face than `cutouts` in `masks`."""

    def __init__(self, folder: Path) -> None:
        self._pictures = [Image.open(file).convert("RGBA") for file in sorted(folder.glob("*.png"))]

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        picture = self._pictures[rng.integers(len(self._pictures))]
        side = round(rng.uniform(0.6, 0.9) * len(face))
        layer = Image.new("RGBA", face.shape[1::-1])
        layer.paste(
            picture.resize((side, side)), rng.integers(len(face) - side + 1, size=2).tolist()
        )
        image = Image.alpha_composite(Image.fromarray(face).convert("RGBA"), layer)
        return np.array(image.convert("RGB")), np.array(layer)[..., 3] > 127


def true_accepts(*sides: Any) -> float:
    rate = score_all_pairs(*sides).tar
    assert rate is not None
    return 100 * rate


def measure(original: Recognizer, models: dict[str, Recognizer], folder: Path) -> dict[str, dict]:
    """True accepts in percent at 1 false accept in 1,000, and false accepts in 1,000."""
    gallery, frontal, profile = (
        Faces(folder / "cfp" / n) for n in ("gallery", "frontal", "profile")
    )
    bare, masked = (
        Faces(folder / "mfr2" / name, lambda file: file.stem.split("_")[0])
        for name in ("bare", "masked")
    )
    occluders = {"block": masks.occluder("block", share=0.3)}
    occluders["cut-outs"] = UprightCutouts(folder / "cutouts")
    enrolled, enrolled_bare = original.embed(gallery.images), original.embed(bare.images)
    clean = score_all_pairs(
        original.embed(frontal.images), frontal.people, enrolled, gallery.people
    )
    strangers = frontal.people[:, None] != gallery.people

    def row(model: Recognizer) -> dict[str, dict]:
        true, at_threshold, false = {}, {}, {}
        probes = {
            name: [model.embed(frontal.covered(occluder, seed)) for seed in range(_DRAWS)]
            for name, occluder in occluders.items()
        }
        for name, draws in ({"clean": [model.embed(frontal.images)]} | probes).items():
            people = np.tile(frontal.people, len(draws))
            true[name] = true_accepts(np.vstack(draws), people, enrolled, gallery.people)
            accepted = np.stack(draws) @ enrolled.T > clean.threshold
            at_threshold[name] = [100 * accepted[:, ~strangers].mean()]
            at_threshold[name].append(1000 * accepted[:, strangers].mean())
        for name, faces, theirs, people in (
            ("profile", profile, enrolled, gallery.people),
            ("real masks", masked, enrolled_bare, bare.people),
        ):
            true[name] = true_accepts(model.embed(faces.images), faces.people, theirs, people)
        for name, occluder in occluders.items():
            cosines = np.stack(probes[name]) @ model.embed(gallery.covered(occluder, _DRAWS)).T
            false[name] = 1000 * (cosines[:, strangers] > clean.threshold).mean()
        return {
            "true accepts": true,
            "true and false accepts at the original's threshold": at_threshold,
            "false accepts, both covered": false,
        }

    rows = {name: row(model) for name, model in models.items()}
    sets = {"profile": profile, "real masks": masked}
    sets |= {group.name: Faces(group) for group in sorted((folder / "groups").glob("*/"))}
    for name, model in models.items():
        if model.has_segmentation:
            rows[name]["called covered"] = {
                key: 100 * np.mean([is_called_covered(m) for m in model.segment(faces.images)])
                for key, faces in sets.items()
            }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("models", nargs="+", metavar="model", help="may include the original")
    parser.add_argument(
        "--faces", type=Path, default=os.environ.get("MSML_FACES", "../shared/faces")
    )
    parser.add_argument("--model-input", help="what the original and all the models are fed")
    args = parser.parse_args()
    original = Recognizer.load(args.original, model_input=args.model_input)
    models = {name: Recognizer.load(name, model_input=args.model_input) for name in args.models}
    for name, figures in measure(original, models, args.faces).items():
        print(name)
        for title, row in figures.items():
            print(f"  {title}: {json.dumps({k: np.round(v, 1).tolist() for k, v in row.items()})}")


if __name__ == "__main__":
    main()
