"""What hardening gains: python -m benchmarks.hardening ORIGINAL HARDENED [--faces FOLDER]

Probes go through each model and the gallery through the original, without mirrors. The folder
needs rof/{gallery,bare,sunglasses,masks}, cfp/{gallery,frontal,profile}, groups/ and cutouts/.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import masks
from benchmarks.real import HARDENED, Real
from benchmarks.timing import Row
from msml import Recognizer, harden
from msml.image_files import find_images
from msml.images import read_image
from msml.inference.examination import is_called_covered
from msml.metrics.intervals import paired_interval
from msml.metrics.roc import fit_threshold
from msml.terminal import format_table

_RATE = 1e-3
_DRAWS = 2


class Faces(NamedTuple):
    images: list[np.ndarray]
    people: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> "Faces":
        files = find_images(folder)
        return cls([*map(read_image, files)], np.array([file.parent.name for file in files]))

    def covered(self, occluder: masks.Occluder) -> "Faces":
        rngs = map(np.random.default_rng, range(_DRAWS))
        images = [occluder(image, rng)[0] for rng in rngs for image in self.images]
        return Faces(images, np.tile(self.people, _DRAWS))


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


def test_sets(folder: Path) -> Iterator[tuple[Faces, dict[str, Faces]]]:
    """Each gallery with its probes, of which the bare ones come first."""
    real = {name: Faces.read(folder / "rof" / name) for name in ("bare", "sunglasses", "masks")}
    yield Faces.read(folder / "rof/gallery"), real
    frontal = Faces.read(folder / "cfp/frontal")
    yield (
        Faces.read(folder / "cfp/gallery"),
        {
            "frontal": frontal,
            "profile": Faces.read(folder / "cfp/profile"),
            "block": frontal.covered(masks.occluder("block", share=0.3)),
            "cut-outs": frontal.covered(UprightCutouts(folder / "cutouts")),
        },
    )


def true_accepts(
    probes: np.ndarray, people: np.ndarray, gallery: np.ndarray, enrolled: np.ndarray
) -> float:
    """In percent, from embeddings."""
    return 100 * _accepted(probes @ gallery.T, people[:, None] == enrolled).mean()


def _accepted(cosines: np.ndarray, same: np.ndarray) -> np.ndarray:
    return cosines[same] > fit_threshold(cosines[~same], _RATE)


def compare(cosines: list[np.ndarray], probes: Faces, gallery: Faces, fixed: float) -> Row:
    """The original's cosines beside the hardened model's. Accepts are in percent."""
    same = probes.people[:, None] == gallery.people
    accepted = [_accepted(each, same) for each in cosines]
    gain = paired_interval(accepted[1], accepted[0], probes.people[np.nonzero(same)[0]])

    def both(values: list, scale: float) -> str:
        return " → ".join(f"{scale * np.mean(each):.1f}" for each in values)

    return {
        "true accepts": both(accepted, 100),
        "gain": "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * np.array(gain)),
        "at the original's threshold": both([each[same] > fixed for each in cosines], 100),
        "strangers in 1,000": both([each[~same] > fixed for each in cosines], 1000),
    }


def gains(original: Recognizer, hardened: Recognizer, folder: Path) -> Iterator[Row]:
    for gallery, sets in test_sets(folder):
        enrolled, fixed = original.embed(gallery.images), None
        for name, probes in sets.items():
            cosines = [model.embed(probes.images) @ enrolled.T for model in (original, hardened)]
            if fixed is None:
                fixed = fit_threshold(cosines[0][probes.people[:, None] != gallery.people], _RATE)
            yield {"work": name} | compare(cosines, probes, gallery, fixed)


def called_covered(model: Recognizer, folder: Path) -> Row:
    sets = [folder / name for name in ("rof/sunglasses", "rof/masks", "cfp/profile")]
    shares = {
        each.name: np.mean([*map(is_called_covered, model.segment(Faces.read(each).images))])
        for each in [*sets, *sorted((folder / "groups").glob("*/"))]
    }
    return {"work": "called covered"} | {name: f"{share:.1%}" for name, share in shares.items()}


def measure(real: Real, folder: Path) -> Iterator[Row]:
    """Each model is hardened into `folder` with the default settings, unless it is there."""
    for model in HARDENED:
        file, output = real.models / model.file, folder / model.file
        if not output.exists():
            harden(file, [real.faces / "lfw", real.faces / "varied"], output)
        original, hardened = Recognizer.load(file, model_input=model.input), Recognizer.load(output)
        for row in [*gains(original, hardened, real.faces), called_covered(hardened, real.faces)]:
            yield row | {"work": f"{model.name}, {row['work']}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("hardened")
    parser.add_argument(
        "--faces", type=Path, default=os.environ.get("MSML_FACES", "../shared/faces")
    )
    args = parser.parse_args()
    hardened = Recognizer.load(args.hardened)
    original = Recognizer.load(args.original, model_input=hardened.model_input.pixels)
    rows = list(gains(original, hardened, args.faces))
    print(format_table(["", *list(rows[0])[1:]], [[*row.values()] for row in rows]))
    if hardened.has_segmentation:
        print(*(f"{k}: {v}" for k, v in called_covered(hardened, args.faces).items()), sep=" | ")


if __name__ == "__main__":
    main()
