"""Distractors: faces of other people that crowd a gallery, of which there may be millions."""

import logging
import os
import shlex
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.embedding import run_model
from msml.evaluation.sets import Exclusions, People, SetReader
from msml.evaluation.study import Study
from msml.inference.embedding_file import FORMAT_VERSION
from msml.metrics.similarity import normalized

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096


class Distractors:
    """Images and files of `msml-embed`, whose embeddings are never all in memory.

    Images are embedded once for each model, into a temporary file that has no name. Whatever is
    `excluded`, or is itself a face of `known`, is left out.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        study: Study,
        reader: SetReader,
        excluded: Exclusions,
        known: Iterable[People],
    ) -> None:
        if study.covered_side == "both":
            raise MSMLError("Distractors are never covered, so leave out --cover both.")
        own = {path for people in known for path in people.real_paths()}
        own_names = {Path(path).name for path in own}

        def is_used(path: str) -> bool:
            is_own = path.rpartition("/")[2] in own_names and os.path.realpath(path) in own
            return not ((excluded and path in excluded) or is_own)

        self._study, self._given = study, [str(path) for path in paths]
        self._files = [_EmbeddingFile(path, is_used) for path in paths if _is_npz(path)]
        for file in self._files:
            file.check_models(study)
        if len({file.mirrored for file in self._files}) > 1:
            raise MSMLError("Only some files of --distractors were made with --flip. Use one kind.")
        self.mirrored = all(file.mirrored for file in self._files)
        """Whether mirror images are added. The other faces must be embedded in the same way."""
        if not self.mirrored:
            logger.info("The distractors were embedded without --flip, so all faces are.")
        inputs = reader.reader.open([path for path in paths if not _is_npz(path)])
        used = np.fromiter(map(is_used, inputs.paths), bool, len(inputs))
        self._reading = reader.read(inputs, np.flatnonzero(used), "Distractors")  # type: ignore[arg-type]
        self._spools: dict[str, tuple[IO[bytes], int]] = {}
        chosen = [used, *(file.used for file in self._files)]
        self._offered, self._chosen = sum(map(len, chosen)), int(sum(each.sum() for each in chosen))
        if not self._chosen:
            raise MSMLError("No distractor is left: each is excluded, or is a probe or enrolled.")

    def details(self) -> dict[str, Any]:
        """Keys for the results, once the distractors have been read."""
        count = self._chosen - sum(each.row is not None for each in self._reading.left_out)
        return {
            "distractors": count,
            "distractors_left_out": self._offered - count,
            "distractor_sources": self._given,
            "mirrored": self.mirrored,
        }

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """Their unit embeddings by the model `name`, a few thousand at a time."""
        return chain(self._embedded(name), *(file.blocks() for file in self._files))

    def _embedded(self, name: str) -> Iterator[np.ndarray]:
        if not len(self._reading.rows):
            return
        if name not in self._spools:
            self._spools[name] = self._spool(name)
        spool, size = self._spools[name]
        spool.seek(0)
        while data := spool.read(4 * size * _ROWS_AT_ONCE):
            yield np.frombuffer(data, np.float32).reshape(-1, size)

    def _spool(self, name: str) -> tuple[IO[bytes], int]:
        spool, size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, spool.close)
        images = ((face.row, face.image) for face in self._reading)
        try:
            for step in run_model(self._study.models[name], images, flip=self.mirrored):
                spool.write(normalized(step.embeddings).astype(np.float32).tobytes())
                size = step.embeddings.shape[1]
        except OSError as error:
            raise MSMLError(
                f"Cannot keep the distractors' embeddings in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with more room."
            ) from None
        if not size:
            raise self._reading.left_out[-1].error("No other distractor gave a face either.")
        if self._reading.left_out and not self._spools:
            left_out = self._reading.left_out
            logger.warning("%d distractor(s) are left out. %s", len(left_out), left_out[0].reason)
        return spool, size


class _EmbeddingFile:
    """A file of `msml-embed`, read a block of rows at a time, as `numpy.load` cannot."""

    def __init__(self, path: Path, is_used: Callable[[str], bool]) -> None:
        self.path = path
        if (self._value("format_version") or 1) > FORMAT_VERSION:
            raise MSMLError(f"The format of {path} is newer than ours. Upgrade MSML.")
        self.space, self.mirrored = self._value("space"), bool(self._value("mirrored"))
        first = next(self._rows("embeddings"), None)
        if first is None or first.ndim != 2 or first.dtype.kind != "f":
            raise MSMLError(f"{path} holds no array `embeddings` of floats, with a row per face.")
        self.size = first.shape[1]
        paths, names = (chain(self._texts(key), repeat("")) for key in ("paths", "names"))
        faces = sum(map(len, self._rows("embeddings")))
        self.used = np.fromiter((is_used(a or b) for a, b in zip(paths, names)), bool, faces)  # noqa: B905

    def check_models(self, study: Study) -> None:
        for name in dict.fromkeys(map(study.enroller, study.names)):
            model = study.models[name]
            is_related = self.space is not None and self.space == getattr(model, "space", None)
            if getattr(model, "embedding_size", self.size) != self.size or not (
                is_related or study.same_space
            ):
                fed = getattr(getattr(model, "model_input", None), "pixels", None)
                command = ["msml-embed", name, "--flip", *(["--model-input", fed] if fed else [])]
                raise MSMLError(
                    f"{self.path} does not name the embedding space of {name}. Make it with "
                    f"`{shlex.join(command)}`, or give the images. If you know that it is of that "
                    "space and size, add --same-space."
                )

    def blocks(self) -> Iterator[np.ndarray]:
        start = 0
        for block in self._rows("embeddings"):
            used, start = self.used[start : start + len(block)], start + len(block)
            if not np.isfinite(block).all():
                raise MSMLError(f"Some embeddings in {self.path} are NaN or infinite.")
            yield normalized(block[used].astype(np.float64)).astype(np.float32)

    def _value(self, key: str) -> Any:
        return next((block.item(0) for block in self._rows(key)), None)

    def _texts(self, key: str) -> Iterator[str]:
        return (str(text) for block in self._rows(key) for text in block.tolist())

    def _rows(self, key: str) -> Iterator[np.ndarray]:
        """Nothing if the file has no such array."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                if f"{key}.npy" not in archive.namelist():
                    return
                with archive.open(f"{key}.npy") as member:
                    np.lib.format.read_magic(member)
                    shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
                    if by_column:
                        raise ValueError(f"`{key}` is stored by column")
                    row_bytes = dtype.itemsize * int(np.prod(shape[1:]))
                    while data := member.read(row_bytes * _ROWS_AT_ONCE):
                        yield np.frombuffer(data, dtype).reshape(-1, *shape[1:])
        except OSError as error:
            raise MSMLError(f"Cannot read {self.path}: {error.strerror}.") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise MSMLError(
                f"{self.path} is no file of msml-embed, or is damaged ({error})."
            ) from None


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"
