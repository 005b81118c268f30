"""`msml-align`: a folder of photos, and perhaps a landmark table, to folders of aligned faces."""

import errno
import hashlib
import json
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from msml.errors import MSMLError
from msml.files import UnusedNames, check_writable, fold_name, nearby_hint, write_file
from msml.image_files import is_image_name, is_video_name, list_media, no_images_hint, why_not_read
from msml.images import encode_jpeg, read_image
from msml.inference.photos.aligner import Aligner, NoFaceError
from msml.inference.photos.alignment import (
    TEMPLATE_SIZE,
    align_face,
    check_landmarks,
    misfit,
    place_faces,
)
from msml.inference.photos.detector import MIN_SCORE, FaceDetector
from msml.parallel import map_in_threads
from msml.tables import Row, Table, column_names, read_table
from msml.terminal import track

_COORDINATES = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
_NAMED_POINTS = (
    "l(eft)?eye|eyel(eft)?|le",
    "r(ight)?eye|eyer(ight)?|re",
    "nose(tip)?|nt",
    "l(eft)?mouth(corner)?|mouth(corner)?l(eft)?(corner)?|lcm",
    "r(ight)?mouth(corner)?|mouth(corner)?r(ight)?(corner)?|rcm",
)
_OTHER_SIDE = [1, 0, 2, 4, 3]
_FILE_COLUMNS = ("file", "filename", "path", "image", "photo", "name")
_NUMBER = re.compile(r"[-+]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?0*\d)?")
# How NumPy, pandas, R, spreadsheets and databases write a number that is not there.
_MISSING = re.compile(r"[-+]?(nan|inf)|#?n/?a|<na>|none|null|-|", re.IGNORECASE)
_EXPECTED = f"expected the columns file,{','.join(_COORDINATES)}"
_BYTES_IN_DIGEST = 1 << 20
_STOPS_EVERY_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_VERSION_KEY, _VERSION = "msml_align", 1
_JPEG_NOISE = 6  # Mean grey levels. Two faces differ by tens.


@dataclass
class AlignmentReport:
    """Counts of photos, and the paths of those that need a look."""

    photos: int
    aligned: int = 0
    no_face: list[str] = field(default_factory=list)
    several_faces: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    turned: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)
    """Those in which it is unclear which way is up."""
    done_before: int = 0
    """How many of the aligned ones an earlier run had finished."""
    worn: dict[str, str] = field(default_factory=dict)
    """What each photo's face wears. Further faces of a photo end in `#2` and so on."""


def align_folder(
    photos: str | Path,
    out: str | Path,
    *,
    detector: FaceDetector | str | Path | None = None,
    landmarks: str | Path | None = None,
    choose: str = "largest",
    size: int = TEMPLATE_SIZE,
    template: str = "scaled",
    smallest_face: int | None = None,
    detector_score: float | None = None,
    realign: bool = True,
    ignore: Sequence[str] = (),
    overwrite: bool = False,
) -> AlignmentReport:
    """Write the aligned faces that `out` lacks, on all cores, as `msml-align` does.

    The other keywords are those of `Aligner`.

    Args:
        photos: A photo, or a folder of them.
        out: The folder for the JPEGs, which gets the same subfolders.
        landmarks: A table of five points for each photo, to use in place of the detector.
        ignore: Patterns for the files and folders to pass over.
        overwrite: Whether another picture under a crop's name is replaced.

    Raises:
        MSMLError: There are no photos, no usable detector or table, or `out` cannot be written.
            A photo that fails is only listed in the report.
    """
    out = Path(out)
    aligner = Aligner(
        None if landmarks else detector,
        choose,
        size,
        smallest_face=smallest_face,
        detector_score=detector_score,
        template=template,
        realign=realign,
    )
    if out.exists() and not out.is_dir():
        raise MSMLError(f"{out} is a file. OUT must be a folder.")
    folder, names, others = _list_photos(Path(photos), out, ignore)
    report = AlignmentReport(len(names), failed={name: why_not_read(name) for name in others})
    table = None if landmarks is None else _read_table(Path(landmarks), folder, names, report)
    if table is None:
        _ = aligner.detector  # Its absence is no fault of a photo.
    check_writable(out / "crop.jpg")
    writer, unused = _CropWriter(folder, out, overwrite, aligner, table), UnusedNames()
    stems = ((name, unused.claim(str(PurePosixPath(name).with_suffix("")))) for name in names)
    outcomes = track(map_in_threads(writer.attempt, stems), "Aligning", len(names))
    for name, outcome in zip(names, outcomes, strict=True):
        if outcome is None:
            report.no_face.append(name)
        elif isinstance(outcome, str):
            report.failed[name] = outcome
        else:
            _count_aligned(report, name, *outcome)
    return report


class Stamp(NamedTuple):
    """What a crop was made from. It is kept in the JPEG's comment, so that a run can resume."""

    source: str
    """A digest of the photo's file and the settings."""
    faces: int
    turned: bool
    doubtful: bool
    worn: tuple[str, ...] = ()
    """What each chosen face wears. Earlier releases left this out."""


def read_stamp(path: Path) -> Stamp | None:
    """None for a file that is missing or no crop of ours."""
    with suppress(Exception), Image.open(path, formats=["JPEG"]) as image:
        fields = json.loads(image.info["comment"])
        if fields.pop(_VERSION_KEY) == _VERSION:
            image.load()  # A copy may be cut short.
            return Stamp(**fields | {"worn": tuple(fields.get("worn", ()))})
    return None


class _CropWriter(NamedTuple):
    """Aligns the photos of `folder` into `out`, by the `table`'s landmarks if there is one."""

    folder: Path
    out: Path
    overwrite: bool
    aligner: Aligner
    table: dict[str, np.ndarray] | None

    def attempt(self, name_and_stem: tuple[str, str]) -> tuple[Stamp, bool] | str | None:
        """The stamp and whether it was there before, or why it failed, or None without a face."""
        try:
            return self._align(*name_and_stem)
        except NoFaceError:
            return None
        except OSError as error:
            return f"{error.filename}: {error.strerror}."
        except MSMLError as error:
            if getattr(error.__cause__, "errno", None) in _STOPS_EVERY_WRITE:
                raise
            return str(error)

    def _align(self, name: str, stem: str) -> tuple[Stamp, bool]:
        source, first = self._digest(name), self._target(stem, 0)
        stamp = read_stamp(first)
        if stamp and stamp.source == source:
            others = range(1, stamp.faces if self._takes_all else 1)
            if all(read_stamp(self._target(stem, number)) == stamp for number in others):
                return stamp, True
        crops, stamp = self._crops(name, source)
        if first.exists() and first.samefile(self.folder / name):
            raise MSMLError("its crop would replace it. Choose another folder.")
        for number, crop in enumerate(crops):
            self._write(self._target(stem, number), crop, stamp)
        return stamp, False

    def _crops(self, name: str, source: str) -> tuple[list[np.ndarray], Stamp]:
        photo = read_image(self.folder / name)
        if self.table is None:
            first, *_ = faces = self.aligner.faces(photo)
            worn = tuple(face.worn for face in faces)
            stamp = Stamp(source, first.faces_in_photo, bool(first.turned), first.doubtful, worn)
            return [face.image for face in faces], stamp
        if name not in self.table:
            raise NoFaceError
        check_landmarks(photo, self.table[name])
        crop = align_face(photo, self.table[name], self.aligner.size, self.aligner.template)
        return [crop], Stamp(source, 1, False, False, tuple(place_faces([crop]).worn.tolist()))

    def _write(self, path: Path, crop: np.ndarray, stamp: Stamp) -> None:
        if path.exists() and not self.overwrite:
            if not _holds(path, crop):
                raise MSMLError(
                    f"{path} already exists, and is another picture. Choose another folder, or "
                    "add --overwrite."
                )
            if read_stamp(path) is None:
                return
        comment = json.dumps({_VERSION_KEY: _VERSION, **stamp._asdict()})
        write_file(path, encode_jpeg(crop, comment=comment))

    @property
    def _takes_all(self) -> bool:
        return self.table is None and self.aligner.choose == "all"

    def _target(self, stem: str, number: int) -> Path:
        return self.out / (f"{stem}_face{number + 1}.jpg" if self._takes_all else f"{stem}.jpg")

    def _digest(self, name: str) -> str:
        path, aligner, table = self.folder / name, self.aligner, self.table
        which = aligner.choose if table is None else table.get(name, np.empty(0)).tolist()
        digest = hashlib.sha256(repr((path.stat().st_size, aligner.size, which)).encode())
        # Only where they may matter, so that crops from before these settings count as done.
        search: tuple[int | None, float] = (None, MIN_SCORE)
        if table is None:
            search = aligner.detector.smallest_face, aligner.detector.score
        if (aligner.template, search) != ("scaled", (None, MIN_SCORE)) or self._takes_all:
            digest.update(repr((aligner.template, search)).encode())
        if table is None and not aligner.realign:
            digest.update(b"no realigning")
        with path.open("rb") as file:
            digest.update(file.read(_BYTES_IN_DIGEST))
        return digest.hexdigest()[:16]


def _holds(path: Path, crop: np.ndarray) -> bool:
    try:
        found = read_image(path)
    except MSMLError:
        return False
    return found.shape == crop.shape and np.abs(found - crop.astype(int)).mean() < _JPEG_NOISE


def _count_aligned(report: AlignmentReport, name: str, stamp: Stamp, was_done: bool) -> None:
    report.aligned += 1
    report.done_before += was_done
    for number, worn in enumerate(stamp.worn, 1):
        report.worn[name if number == 1 else f"{name}#{number}"] = worn
    if stamp.faces > 1:
        report.several_faces.append(name)
    if stamp.turned:
        report.turned.append(name)
    if stamp.doubtful:
        report.doubtful.append(name)


def _list_photos(path: Path, out: Path, ignore: Sequence[str]) -> tuple[Path, list[str], list[str]]:
    """The folder, its photos, and what is not read. Crops that went into it are no photos."""
    if not path.exists():
        raise MSMLError(f"{path} does not exist.{nearby_hint(path)}")
    if path.is_file():
        if is_video_name(path.name):
            raise MSMLError(why_not_read(str(path)))
        return path.parent, [path.name], []
    files = list_media(path, ignore, but_not=out)
    if out.resolve() == path.resolve():
        files = [file for file in files if read_stamp(path / file) is None]
    if not (photos := list(filter(is_image_name, files))):
        raise MSMLError(f"{path} holds no images.{no_images_hint(path, files)}")
    return path, photos, [file for file in files if not is_image_name(file)]


def _read_table(
    path: Path, folder: Path, names: list[str], report: AlignmentReport
) -> dict[str, np.ndarray]:
    table = read_landmarks(path, folder, names)
    if table.keys().isdisjoint(names):
        raise MSMLError(
            f"{path} lists none of the photos: it starts with {next(iter(table))!r}, but paths "
            f"must be relative to {folder}, such as {names[0]!r}."
        )
    for name in sorted(table.keys() - names):
        if not (folder / name).is_file():
            report.failed[name] = f"it is listed in {path.name}, but there is no such photo"
    return table


# Landmark tables: a photo's path and five (x, y) points on each line.


def read_landmarks(path: Path, folder: Path, photos: Sequence[str]) -> dict[str, np.ndarray]:
    """Each row's (5, 2) points, by the photo's POSIX path within `folder`.

    A path that differs from one in `photos` only in its spelling gets the name in `photos`. A
    photo whose row lacks a point, because the table's maker found no face, is left out.
    """
    rows, columns, has_sides = _find_columns(path, read_table(path))
    known = set(photos)
    by_spelling = {fold_name(name): name for name in photos}
    root = f"{folder.absolute().as_posix()}/"
    table: dict[str, np.ndarray] = {}
    names_images = any(is_image_name(cell) for row in rows for cell in row.cells[columns[0] :][:1])
    fault = None
    for line, cells in rows:
        file, *numbers = (cells[column] if column < len(cells) else "" for column in columns)
        if names_images and len(cells) > 2 and not is_image_name(file):  # Such as a row of totals.
            continue
        if not any(numbers) and len(cells) > 1:
            continue
        if odd := [at for at, number in enumerate(numbers) if not _is_number(number)]:
            is_cut = len(cells) <= max(columns) and len(odd) < len(numbers)
            wrong = [at for at in odd if is_cut or not _MISSING.fullmatch(numbers[at])]
            at = (wrong or odd)[0]
            fault = MSMLError(
                f"{path}, line {line}: {_COORDINATES[at]} is {numbers[at][:40]!r}, not a number; "
                f"{_EXPECTED}."
            )
            if wrong:
                raise fault
            continue
        points = np.array([float(number.replace(",", ".")) for number in numbers]).reshape(5, 2)
        if has_sides:  # "Left" is the viewer's to some, and the person's own to others.
            with suppress(MSMLError):
                points = min(points, points[_OTHER_SIDE], key=misfit)
        name = posixpath.normpath(file.replace("\\", "/")).removeprefix(root)
        name = name if name in known else by_spelling.get(fold_name(name), name)
        if not np.array_equal(table.setdefault(name, points), points):
            raise MSMLError(f"{path}, line {line}: {file} is listed twice. Keep one of its rows.")
    if not table:
        raise fault or MSMLError(f"{path} holds no landmarks; {_EXPECTED}.")
    return table


def _find_columns(path: Path, table: Table) -> tuple[list[Row], list[int], bool]:
    """The rows below any titles, their file and ten coordinates, and whether points are named."""
    rows = table.rows
    first = next((at for at, row in enumerate(rows) if _holds_points(row)), None)
    if first is None:
        return [], [], False
    titles = rows[:first]
    headers = [*titles, *table.comments_above(rows[first])]
    for header in headers:
        names = column_names(header)
        named = _columns_of(names, _NAMED_POINTS)
        if columns := named or _numbered_columns(names):
            body = [row for row in rows if row.line > header.line and row.cells != header.cells]
            width = len(rows[first].cells)
            if len(names) == len(columns) < width:  # As CelebA's, which has no name for the file.
                names, columns = ["file", *names], [at + 1 for at in columns]
            others = [at for at in range(len(names)) if at not in columns]
            if not others:
                raise MSMLError(
                    f"{path}, line {header.line}: no column names the photo; {_EXPECTED}."
                )
            _check_widths(path, body, len(names))
            return body, [_file_column(others, names, rows[first]), *columns], bool(named)
    for header in headers:
        like_axes = sum(bool(re.search(r"^[xy]|[xy]\d*$", name)) for name in column_names(header))
        filled = sum(map(bool, header.cells)) if header in titles[-1:] else 0
        if max(like_axes, filled) >= len(_COORDINATES):
            raise MSMLError(
                f"{path}: cannot tell the points apart by the header "
                f"{','.join(header.cells):.200}; {_EXPECTED}."
            )
    _check_widths(path, rows[first:], 1 + len(_COORDINATES))
    return rows[first:], list(range(1 + len(_COORDINATES))), False


def _holds_points(row: Row) -> bool:
    """Whether a row holds coordinates, or marks them as missing, and so is no header."""
    cells = list(filter(None, row.cells))
    return sum(bool(_is_number(cell) or _MISSING.fullmatch(cell)) for cell in cells) > 2


def _file_column(others: list[int], names: list[str], first: Row) -> int:
    """The column with an image's name in it, or else the one that is headed most like it."""
    headed = [at for name in _FILE_COLUMNS for at in others if names[at] == name] + others
    return next((at for at in headed if any(map(is_image_name, first.cells[at:][:1]))), headed[0])


def _numbered_columns(names: list[str]) -> list[int] | None:
    """Points numbered from 1 or from 0. With six or more, it is unknown which five are meant."""
    word = "(p|pt|kp|lm|lmk|point|landmark)?"
    from_one, from_zero = (
        _columns_of(names, [f"{word}{number}" for number in range(first, first + 5)])
        for first in (1, 0)
    )
    return None if from_one and from_zero else from_one or from_zero


def _columns_of(names: list[str], points: Sequence[str]) -> list[int] | None:
    """Where each point's x and y are, if each is there once. `points` are patterns."""
    columns = []
    for point in points:
        for axis in "xy":
            pattern = f"{axis}({point})|({point}){axis}"
            found = [at for at, name in enumerate(names) if re.fullmatch(pattern, name)]
            if len(found) != 1:
                return None
            columns += found
    return columns


def _check_widths(path: Path, rows: list[Row], width: int) -> None:
    for line, cells in rows:
        if any(cells[width:]):
            raise MSMLError(f"{path}, line {line}, has over {width} columns; {_EXPECTED}.")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
