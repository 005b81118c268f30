"""Photos that are given for hardening: their crops lie in the run folder only while it trains."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

from msml.errors import MSMLError
from msml.files import write_file
from msml.images import write_image
from msml.inference.photos.reader import Reading
from msml.training.hardening.real_photos import RealPhotos
from msml.training.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LEFT_OUT = "left-out.txt"


class Crops:
    """The folder `faces/` of a run. Several processes may ask for the same crops."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self.folder = run, run.path / "faces"
        self._digest_file = run.path / "photos.sha256"

    def of_training_photos(self, reading: Reading, paths: Sequence[Path], choose: str) -> Path:
        digest = _digest(reading, choose)
        if self._run.has_begun and self._digest_file.exists():
            if self._digest_file.read_text() != digest:
                self.remove()
                raise MSMLError(
                    f"The data changed since {self._run.path} began: the photos differ. Restore "
                    "them, or choose another --output, or delete that folder."
                )
        elif self._run.has_begun and (earlier := self._from_format_1(paths, choose)):
            return earlier
        folder = self._cut(reading, f"training-{digest[:12]}")
        write_file(self._digest_file, digest)
        return folder

    def of_real_photos(self, real: RealPhotos) -> Path:
        """In a folder for each kind, and in those one for each person."""
        digest = hashlib.sha256(b"".join(each.tobytes() for each in (*real.faces, *real[1:])))
        with self._making(f"real-{digest.hexdigest()[:12]}") as (folder, is_made):
            people = np.unique(real.people, return_inverse=True)[1]
            for number, face in enumerate([] if is_made else real.faces):
                write_image(folder / real.kinds[number] / f"{people[number]}/{number}.png", face)
        return folder

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _making(self, name: str) -> Iterator[tuple[Path, bool]]:
        """A folder in place of earlier ones of its purpose, and whether it is whole already."""
        folder = self.folder / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            for stale in set(self.folder.glob(f"{name.partition('-')[0]}-*")) - {folder}:
                shutil.rmtree(stale)
            yield folder, (folder / _LEFT_OUT).exists()
            (folder / _LEFT_OUT).touch()

    def _cut(self, reading: Reading, name: str) -> Path:
        with self._making(name) as (folder, is_made):
            if is_made:
                return folder
            count = 0
            for count, face in enumerate(reading, 1):
                write_image(folder / f"{count:08d}.png", face.image)
            if not count:
                raise MSMLError(f"None of the photos gave a face. {reading.left_out[0].reason}")
            if reading.left_out:
                listed = self._run.path / f"training-{_LEFT_OUT}"
                write_file(listed, "".join(f"{each.reason}\n" for each in reading.left_out))
                logger.warning(
                    f"{len(reading.left_out)} of {len(reading.rows)} photos gave no face: "
                    f"see {listed}."
                )
        return folder

    def _from_format_1(self, paths: Sequence[Path], choose: str) -> Path | None:
        """A run that kept no digest named its crops' folder by the photos' names and sizes."""
        digest = hashlib.sha256(choose.encode())
        for file in (each for path in paths for each in [path, *sorted(path.rglob("*"))]):
            if file.is_file():
                digest.update(os.fsencode(f"{file.name} {file.stat().st_size}\0"))
        folder = self.folder / digest.hexdigest()[:12]
        if (folder / _LEFT_OUT).exists():
            return folder
        self.remove()
        return None


def _digest(reading: Reading, choose: str) -> str:
    """Of the files' contents. An image within a file counts by its pixels."""
    digest, inputs = hashlib.sha256(choose.encode()), reading.inputs
    for row, name in enumerate(inputs.paths):
        try:
            file = Path(name)
            digest.update(file.read_bytes() if file.is_file() else inputs.image(row).tobytes())
        except (OSError, MSMLError):  # Listed when it is read.
            digest.update(b"\0")
    return digest.hexdigest()
