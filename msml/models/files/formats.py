"""Finding a model's file and telling its format."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Literal

from msml import hub
from msml.errors import MSMLError
from msml.files import nearby_hint

Format = Literal["safetensors", "pytorch", "onnx"]
CONFIG_FILES = ("model.yaml", "config.yaml", "config.json", "pretrained_model/model.yaml")
"""Where a checkpoint's settings may lie: in a run, and in CVLface's repositories on the hub."""
# In order of preference: our run folder, the published trainer's, arcface_torch's.
_NAMES_IN_FOLDER = ("best.safetensors", "model.safetensors", "backbone.pth", "model.pt")
_SUFFIXES = (".safetensors", ".onnx", ".pth", ".pt", ".ckpt", ".pth.tar")
_PRECISIONS = ("int8", "uint8", "fp16", "quant")
# How InsightFace, OpenCV and Immich name the other members of a pack.
_OTHER_JOBS = re.compile(
    r"(?<![a-z])(det|detect(ion|or)|scrfd|yunet|landmarks?|genderage|1k3d68|2d106det)(?![a-z])"
)
_MOST_DOWNLOADS_TO_COMPARE = 5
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
            + nearby_hint(path)
        )
    for name in _NAMES_IN_FOLDER:
        if (path / name).is_file():
            return path / name
    if pack := _onnx_files(path):
        return _recogniser_in_pack(path, pack)
    raise MSMLError(
        f"{path} holds no model: none of {', '.join(_NAMES_IN_FOLDER)} is in it, and no .onnx "
        "file. Give a run folder or the model file itself." + nearby_hint(path, _SUFFIXES)
    )


def _onnx_files(folder: Path) -> list[Path]:
    # macOS leaves a hidden twin beside each file in an archive.
    pattern = "[!.]*.[oO][nN][nN][xX]"
    return sorted(folder.glob(pattern)) or sorted(folder.glob(f"recognition/{pattern}"))


def _recogniser_in_pack(folder: Path, files: list[Path]) -> Path:
    """The one recogniser among a pack's ONNX files. They are opened only if names cannot tell."""
    likely = [file for file in files if not _OTHER_JOBS.search(file.name.lower())] or files
    found = likely if len(likely) == 1 else list(filter(_is_recogniser, likely))
    if len(found) == 1:
        return found[0]
    names = ", ".join(file.name for file in found or files)
    if found:
        raise MSMLError(f"{folder} holds several recognisers. Give one of them: {names}.")
    raise MSMLError(f"{folder} holds no face recogniser: {names} do other jobs.")


def _is_recogniser(file: Path) -> bool:
    from msml.models.onnx.ports import NoRecognizerError
    from msml.models.onnx.session import OnnxFile

    with name_in_errors(file):
        try:
            OnnxFile(file)
        except NoRecognizerError:
            return False
    return True


def _fetch_model(place: hub.HubName) -> Path:
    if (place.file or "").lower().endswith(_SUFFIXES):
        return _fetch_whole(place)
    files = hub.list_files(place)
    if place.file in files:
        return _fetch_whole(place)
    names = _likely_models(place, files)
    if len(names) == 1:
        return _fetch_whole(place._replace(file=names[0]))
    if len(names) <= _MOST_DOWNLOADS_TO_COMPARE and all(map(_is_onnx, names)):
        with suppress(MSMLError):  # Then the user chooses.
            pack = [_fetch_whole(place._replace(file=name)) for name in names]
            return _recogniser_in_pack(pack[0].parent, pack)
    raise MSMLError(
        f"{place} holds several models. Write {place._replace(file='FILE')}, with one of: "
        f"{', '.join(names[:20])}."
    )


def _likely_models(place: hub.HubName, files: list[str]) -> list[str]:
    """Those files of a repository, or of a folder in it, whose names could be the recogniser's."""
    folder = f"{place.file}/" if place.file else ""
    for name in _NAMES_IN_FOLDER:
        if folder + name in files:
            return [folder + name]
    models = sorted(n for n in files if n.startswith(folder) and n.lower().endswith(_SUFFIXES))
    if not models:
        raise MSMLError(f"{place} holds no file that ends in {', '.join(_SUFFIXES)}.")
    # `NAME_int8.onnx` and its like are made from `NAME.onnx`.
    derived = tuple(f"{name.rpartition('.')[0]}_{mark}" for name in models for mark in _PRECISIONS)
    originals = [name for name in models if not name.startswith(derived)]
    return [name for name in originals if not _OTHER_JOBS.search(name.lower())] or originals


def _fetch_whole(place: hub.HubName) -> Path:
    """A model's file, with the weights or the settings that lie beside it."""
    file, folder = hub.fetch(place), PurePosixPath(str(place.file)).parent
    if _is_onnx(file.name):
        from msml.models.onnx.graph import weight_files

        try:
            beside = weight_files(file)
        except MSMLError:  # Opening the file will say what is wrong.
            beside = []
    else:
        present = hub.list_files(place)
        beside = [name for name in CONFIG_FILES if str(folder / name) in present]
    for name in beside:
        hub.fetch(place._replace(file=str(folder / name)))
    return file


def _is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


@contextmanager
def name_in_errors(file: Path) -> Iterator[None]:
    """Put the file's name in front of the readers' messages, which say only "it"."""
    try:
        yield
    except MSMLError as error:
        error.args = (f"Cannot load {file}: {error}",)
        raise


def file_format(file: Path) -> Format:
    """A model file's format, by its first bytes. ONNX has no mark, so it goes by its name."""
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
    if _is_onnx(file.name):
        return "onnx"
    raise MSMLError(
        f"{file} is damaged or is no model. A model is a run folder, a .safetensors weight file, "
        "a published MSML or InsightFace checkpoint, or an .onnx file."
    )
