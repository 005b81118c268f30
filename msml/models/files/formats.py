"""Finding a model's file and telling its format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Literal

from msml import hub
from msml.errors import MSMLError

Format = Literal["safetensors", "pytorch", "onnx"]
CONFIG_FILES = ("model.yaml", "config.yaml", "config.json", "pretrained_model/model.yaml")
"""Where a checkpoint's settings may lie: in a run, and in CVLface's repositories on the hub."""
# In order of preference: our run folder, the published trainer's, arcface_torch's.
_NAMES_IN_FOLDER = ("best.safetensors", "model.safetensors", "backbone.pth", "model.pt")
_SUFFIXES = (".safetensors", ".onnx", ".pth", ".pt", ".ckpt", ".pth.tar")
_PRECISIONS = ("int8", "uint8", "fp16", "quant")
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


def looks_like_model(path: str | Path) -> bool:
    """Whether the name, or a folder's content, is that of a model rather than a data set."""
    if hub.is_hub_name(path):
        return True
    path = Path(path)
    if path.is_dir():
        return any((path / name).is_file() for name in _NAMES_IN_FOLDER) or bool(_onnx_files(path))
    return path.name.lower().endswith(_SUFFIXES)


def find_model_file(path: str | Path) -> Path:
    """The file that a MODEL stands for. One with an `hf://` name is fetched."""
    if hub.is_hub_name(path):
        return _fetch_model(hub.parse_hub_name(path))
    path = Path(path).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise MSMLError(
            f"There is no model at {path}. Give a run folder, a model file or hf://OWNER/NAME."
        )
    for name in _NAMES_IN_FOLDER:
        if (path / name).is_file():
            return path / name
    if pack := _onnx_files(path):
        return _recogniser_in_pack(path, pack)
    raise MSMLError(
        f"{path} holds no model: none of {', '.join(_NAMES_IN_FOLDER)} is in it, and no .onnx "
        "file. Give a run folder or the model file itself."
    )


def _onnx_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden twin beside each file in an archive.
    return sorted(folder.glob("[!.]*.[oO][nN][nN][xX]"))


def _recogniser_in_pack(folder: Path, files: list[Path]) -> Path:
    found = files if len(files) == 1 else [file for file in files if _is_recogniser(file)]
    if len(found) == 1:
        return found[0]
    names = ", ".join(file.name for file in found or files)
    if found:
        raise MSMLError(f"{folder} holds several recognisers. Give one of them: {names}.")
    raise MSMLError(f"{folder} holds no face recogniser: {names} do other jobs.")


def _is_recogniser(file: Path) -> bool:
    from msml.models.onnx.session import NoRecognizerError, OnnxFile

    with name_in_errors(file):
        try:
            OnnxFile(file)
        except NoRecognizerError:
            return False
    return True


def _fetch_model(place: hub.HubName) -> Path:
    if place.file is None:
        place = place._replace(file=_choose_file(place, hub.list_files(place)))
    file = hub.fetch(place)
    if file.suffix.lower() != ".onnx":
        # A checkpoint's neighbours may say how its network is built, and what it is fed.
        folder, present = PurePosixPath(str(place.file)).parent, hub.list_files(place)
        for config in (str(folder / name) for name in CONFIG_FILES):
            if config in present:
                hub.fetch(place._replace(file=config))
    return file


def _choose_file(place: hub.HubName, files: list[str]) -> str:
    for name in _NAMES_IN_FOLDER:
        if name in files:
            return name
    models = sorted(name for name in files if name.lower().endswith(_SUFFIXES))
    # `NAME_int8.onnx` and its like are made from `NAME.onnx`.
    derived = tuple(f"{name.rpartition('.')[0]}_{mark}" for name in models for mark in _PRECISIONS)
    originals = [name for name in models if not name.startswith(derived)]
    if len(originals) == 1:
        return originals[0]
    if not models:
        raise MSMLError(f"{place} holds no file that ends in {', '.join(_SUFFIXES)}.")
    raise MSMLError(
        f"{place} holds several models. Write {place._replace(file='FILE')}, with one of: "
        f"{', '.join(models[:20])}."
    )


@contextmanager
def name_in_errors(file: Path) -> Iterator[None]:
    """Put the file's name in front of the readers' messages, which say only "it"."""
    try:
        yield
    except MSMLError as error:
        error.args = (f"Cannot load {file}: {error}",)
        raise


def file_format(file: Path) -> Format:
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
