"""Finding a model's file and telling its format, without importing torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msml.errors import MSMLError

# In order of preference: our run folder, the published trainer's, arcface_torch's.
_NAMES_IN_FOLDER = ("best.safetensors", "model.safetensors", "backbone.pth", "model.pt")
_SUFFIXES = (".safetensors", ".onnx", ".pth", ".pt", ".ckpt")
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


def looks_like_model(path: str | Path) -> bool:
    """Whether the name, or a folder's content, is that of a model rather than a data set."""
    path = Path(path)
    if path.is_dir():
        return any((path / name).is_file() for name in _NAMES_IN_FOLDER)
    return path.suffix.lower() in _SUFFIXES


def find_model_file(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise MSMLError(f"There is no model at {path}. Give a run folder or a model file.")
    for name in _NAMES_IN_FOLDER:
        if (path / name).is_file():
            return path / name
    raise MSMLError(
        f"{path} holds no model: none of {', '.join(_NAMES_IN_FOLDER)} is in it. "
        "Give a run folder or the model file itself."
    )


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Put the file's name in front of the readers' messages, which say only "it"."""
    try:
        yield
    except MSMLError as error:
        raise MSMLError(f"Cannot load {file}: {error}") from None


def file_format(file: Path) -> Literal["safetensors", "pytorch", "onnx"]:
    try:
        with file.open("rb") as stream:
            start = stream.read(32)
    except OSError as error:
        raise MSMLError(f"Cannot read {file}: {error.strerror}.") from None
    if start.startswith(_PYTORCH_STARTS):
        return "pytorch"
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return "safetensors"
    if start.startswith(b"version https://git-lfs"):
        raise MSMLError(f"{file} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if file.suffix.lower() == ".onnx":
        return "onnx"
    raise MSMLError(
        f"{file} is damaged or is no model. A model is a run folder, a .safetensors weight file, "
        "a published MSML or InsightFace checkpoint, or an .onnx file."
    )
