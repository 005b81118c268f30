"""msml-align: photos to aligned faces, in the same folders."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from msml.cli._alignment import DETECTOR_HELP
from msml.cli._common import add_json_flag, positive_int, print_json, run_command
from msml.errors import MSMLError

if TYPE_CHECKING:
    import numpy as np

    FaceFinder = Callable[[np.ndarray, str], np.ndarray]

_MAX_SIZE = 4096


@dataclass
class _Report:
    photos: int
    aligned: int = 0
    no_face: list[str] = field(default_factory=list)
    several_faces: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-align",
        description="Find the face in each photo and warp it to the five-point template.",
    )
    parser.add_argument("photos", type=Path, metavar="PHOTOS", help="a photo, or a folder of them")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for the aligned JPEGs")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--landmarks",
        type=Path,
        metavar="CSV",
        help="use these points and no detector: file,x1,y1,...,x5,y5 in the upright photo",
    )
    source.add_argument("--detector", type=Path, metavar="FILE", help=DETECTOR_HELP)
    parser.add_argument(
        "--size", type=positive_int, default=112, metavar="N", help="side in pixels (default: 112)"
    )
    add_json_flag(parser)
    return run_command(parser, _align, argv)


def _align(args: argparse.Namespace) -> None:
    from msml.images import read_image, write_image
    from msml.inference.alignment import align_face
    from msml.progress import track

    if args.size > _MAX_SIZE:
        raise MSMLError(f"--size {args.size} is over the limit of {_MAX_SIZE}.")
    folder, names = _list_photos(args.photos)
    targets = _plan_targets(names, args.out)
    report = _Report(len(names))
    if args.landmarks:
        find_faces = _table_finder(args.landmarks, folder, names, report)
    else:
        find_faces = _detector_finder(args.detector)
    for name, target in track(zip(names, targets, strict=True), "Aligning", len(names)):
        try:
            photo = read_image(folder / name)
            faces = find_faces(photo, name)
            face = align_face(photo, faces[0], args.size) if len(faces) else None
        except MSMLError as error:
            report.failed[name] = str(error)
            continue
        if face is None:
            report.no_face.append(name)
            continue
        write_image(target, face)
        report.aligned += 1
        if len(faces) > 1:
            report.several_faces.append(name)
    if args.json:
        print_json(asdict(report))
    else:
        _print_report(report, args.out, "landmarks" if args.landmarks else "face")
    if not report.aligned:
        raise MSMLError(f"No photo in {args.photos} could be aligned.")


def _list_photos(path: Path) -> tuple[Path, list[str]]:
    from msml.images import find_images

    if path.is_file():
        return path.parent, [path.name]
    names = [file.relative_to(path).as_posix() for file in find_images(path)]
    if not names:
        raise MSMLError(f"{path} holds no images.")
    return path, names


def _plan_targets(names: list[str], out: Path) -> list[Path]:
    """A JPEG for each photo. Where `a.jpg` and `a.png` meet, the second becomes `a-2.jpg`."""
    taken: set[str] = set()
    targets = []
    for name in names:
        stem = free = str(PurePosixPath(name).with_suffix(""))
        copies = 1
        while free.casefold() in taken:
            copies += 1
            free = f"{stem}-{copies}"
        taken.add(free.casefold())
        targets.append(out / f"{free}.jpg")
        if targets[-1].exists():
            raise MSMLError(f"{targets[-1]} already exists. Choose another folder, or delete it.")
    return targets


def _detector_finder(model: Path | None) -> FaceFinder:
    from msml.inference.detector import FaceDetector

    detector = FaceDetector(model)
    return lambda photo, _name: detector.find(photo)


def _table_finder(path: Path, folder: Path, names: list[str], report: _Report) -> FaceFinder:
    import numpy as np

    from msml.inference.alignment import check_landmarks
    from msml.inference.landmarks import read_landmarks

    table = read_landmarks(path, folder, names)
    if table.keys().isdisjoint(names):
        raise MSMLError(
            f"{path} lists none of the photos: it starts with {next(iter(table))!r}, but paths "
            f"must be relative to {folder}, such as {names[0]!r}."
        )
    for name in sorted(table.keys() - names):
        if not (folder / name).is_file():
            report.failed[name] = f"it is listed in {path.name}, but there is no such photo"

    def find(photo: np.ndarray, name: str) -> np.ndarray:
        if name not in table:
            return np.empty((0, 5, 2))
        check_landmarks(photo, table[name])
        return table[name][None]

    return find


def _print_report(report: _Report, out: Path, sought: str) -> None:
    for name in report.no_face:
        print(f"No {sought}, left out: {name}")
    for name, cause in report.failed.items():
        print(f"Failed, left out: {name}: {cause}")
    for name in report.several_faces:
        print(f"Several faces, took the largest: {name}")
    print(f"Aligned {report.aligned:,} of {report.photos:,} photos into {out}")


if __name__ == "__main__":
    raise SystemExit(main())
