"""Photos that are given for hardening: their crops lie in the run folder only while it trains."""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from msml.errors import MSMLError
from msml.files import write_file
from msml.images import write_image
from msml.inference.photos.reader import Reading
from msml.training.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LEFT_OUT = "left-out.txt"


class Crops:
    """The folder `faces/` of a run. Several processes may ask for the same crops."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._folder = run, run.path / "faces"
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
        folder = self._cut(reading, f"training-{digest[:12]}", by_person=False)
        write_file(self._digest_file, digest)
        return folder

    def of_real_photos(self, reading: Reading, choose: str) -> Path:
        return self._cut(reading, f"real-{_digest(reading, choose)[:12]}", by_person=True)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _cut(self, reading: Reading, name: str, by_person: bool) -> Path:
        folder, purpose = self._folder / name, name.partition("-")[0]
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock"):
            for stale in set(self._folder.glob(f"{purpose}-*")) - {folder}:
                shutil.rmtree(stale)
            if (folder / _LEFT_OUT).exists():
                return folder
            people: dict[str, int] = {}
            count = 0
            for count, face in enumerate(reading, 1):
                person = people.setdefault(face.person, len(people))
                inner = str(person) if by_person and face.person else ""
                write_image(folder / inner / f"{count:08d}.png", face.image)
            reasons = "".join(f"{each.reason}\n" for each in reading.left_out)
            if not count:
                raise MSMLError(f"None of the photos gave a face. {reading.left_out[0].reason}")
            if reasons:
                listed = self._run.path / f"{purpose}-{_LEFT_OUT}"
                write_file(listed, reasons)
                logger.warning(
                    f"{len(reading.left_out)} of {len(reading.rows)} photos gave no face: "
                    f"see {listed}."
                )
            (folder / _LEFT_OUT).touch()
        return folder

    def _from_format_1(self, paths: Sequence[Path], choose: str) -> Path | None:
        """A run that kept no digest named its crops' folder by the photos' names and sizes."""
        digest = hashlib.sha256(choose.encode())
        for file in (each for path in paths for each in [path, *sorted(path.rglob("*"))]):
            if file.is_file():
                digest.update(os.fsencode(f"{file.name} {file.stat().st_size}\0"))
        folder = self._folder / digest.hexdigest()[:12]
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
