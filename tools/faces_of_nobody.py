"""Make faces that show nobody from a folder of photos, as those in msml/assets were made.

    python tools/faces_of_nobody.py PHOTOS msml/assets/faces_of_nobody.jpg
    python tools/faces_of_nobody.py PHOTOS msml/assets/children_of_nobody.jpg --ages AGES.csv

Each is the mean face plus a random Gaussian mix of how all the photos differ from it, so no photo
has more than a sliver in it. That takes some hundreds of photos, of as many people. Children are
mixed from the photos that AGES.csv, with the columns `file` and `age`, puts at 0-2 and at 3-9.
"""

import argparse
import csv
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from msml.assets import SHEET_COLUMNS, SIDE
from msml.data.inputs import AnyInput
from msml.errors import MSMLError
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader

COUNT, FEWEST_PHOTOS = 200, 300
AGES, COUNT_OF_AN_AGE, FEWEST_OF_AN_AGE = ("0-2", "3-9"), 20, 50
_ROUNDS, _FLOW_BLUR = 3, 5.0
# The flow is partly noise, which would bend the faces. It fails on profiles and covered faces.
_SHAPE_GAIN, _USABLE_SHARE = 0.6, 0.7
_MIDDLE = np.s_[32:104, 24:88]
_GRID = np.dstack(np.meshgrid(np.arange(SIDE), np.arange(SIDE))).astype(np.float32)


def aligned_faces(photos: AnyInput, detector: str | Path | None = None) -> np.ndarray:
    """The most central face of each photo, since others are bystanders."""
    reader = FaceReader(Aligner(detector, choose="central"), align=True)
    return np.array([face.image for face in reader.read(photos, description="Aligning")])


def photos_by_age(photos: str | Path, table: str | Path) -> list[list[Path]]:
    """The photos of each of `AGES`."""
    with Path(table).open(encoding="utf-8", newline="") as file:
        ages = {row["file"]: row["age"] for row in csv.DictReader(file)}
    files = sorted(Path(photos).rglob("*"))
    return [[each for each in files if ages.get(each.name) == age] for age in AGES]


def mix_faces(faces: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Shapes and colours are mixed apart. Mixing the pixels as they lie would double every edge."""
    flows, textures = _in_one_shape(faces)
    mean = _contrasts(textures.mean(0))[_MIDDLE].astype(float)
    misfits = [np.square(_contrasts(each)[_MIDDLE] - mean).mean() for each in textures]
    usable = np.argsort(misfits)[: round(_USABLE_SHARE * len(faces))]
    flows, textures = _SHAPE_GAIN * flows[usable], textures[usable]
    weights = np.random.default_rng(seed).standard_normal((count, len(usable)), np.float32)
    weights /= len(usable) ** 0.5

    def mixed(parts: np.ndarray) -> np.ndarray:
        return parts.mean(0) + np.tensordot(weights, parts - parts.mean(0), 1)

    made = map(_warp, mixed(textures), map(_inverse, mixed(flows)))
    return np.array(list(made)).round().clip(0, 255).astype(np.uint8)


def _in_one_shape(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The optical flow from the mean face to each, and each face warped to the mean's shape."""
    tracker = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    textures = faces.astype(np.float32)
    for _ in range(_ROUNDS):
        mean = _contrasts(textures.mean(0))
        found = (tracker.calc(mean, _contrasts(face), None) for face in faces)  # type: ignore
        flows = np.array([cv2.GaussianBlur(flow, (0, 0), _FLOW_BLUR) for flow in found])
        flows -= flows.mean(0)
        textures = np.array(list(map(_warp, faces, flows)))
    return flows, textures


def _contrasts(face: np.ndarray) -> np.ndarray:
    """Grey, without the lighting, which would mislead the flow."""
    grey = face.mean(2, dtype=np.float32)
    detail = grey - cv2.GaussianBlur(grey, (0, 0), 8)
    spread = np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 12)) + 2
    return (128 + 40 * detail / spread).clip(0, 255).astype(np.uint8)


def _warp(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    x, y = np.moveaxis(_GRID + flow, 2, 0)
    return cv2.remap(image.astype(np.float32), x, y, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)


def _inverse(flow: np.ndarray) -> np.ndarray:
    back = -flow
    for _ in range(5):
        back = -_warp(flow, back)
    return back


def write_sheet(path: str | Path, faces: np.ndarray, quality: int = 88) -> None:
    rows = faces.reshape(-1, SHEET_COLUMNS, SIDE, SIDE, 3).swapaxes(1, 2)
    sheet = Image.fromarray(rows.reshape(-1, SHEET_COLUMNS * SIDE, 3))
    # With colour at full size, no face bleeds into the next.
    sheet.save(path, "JPEG", quality=quality, subsampling="4:4:4", optimize=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", help="a folder of photos, each of one person in the middle")
    parser.add_argument("output", help="a JPEG file for the sheet of faces")
    parser.add_argument("--detector", metavar="FILE", help="YuNet, if it is not to be downloaded")
    parser.add_argument("--ages", metavar="AGES.csv", help="make the sheet of children")
    args = parser.parse_args(argv)
    try:
        sources = photos_by_age(args.photos, args.ages) if args.ages else [args.photos]
        groups = [aligned_faces(each, args.detector) for each in sources]
    except (MSMLError, OSError) as error:
        parser.error(str(error))
    fewest, needed = min(map(len, groups)), FEWEST_OF_AN_AGE if args.ages else FEWEST_PHOTOS
    if fewest < needed:
        parser.error(
            f"a mix of {fewest} faces could be taken for one of them. Give {needed} photos or more."
        )
    if args.ages:  # Mirror images halve each photo's part. The two sheets are to fit in 1 MB.
        doubled = (np.concatenate([faces, faces[:, :, ::-1]]) for faces in groups)
        made = np.concatenate([mix_faces(faces, COUNT_OF_AN_AGE) for faces in doubled])
        write_sheet(args.output, made, quality=55)
    else:
        write_sheet(args.output, mix_faces(groups[0], COUNT))
    print(f"Wrote {args.output}, from {sum(map(len, groups))} faces.")


if __name__ == "__main__":
    main()
