"""Finding the images in a folder, among all else that people and their systems keep there."""

import logging
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from msml.errors import MSMLError
from msml.files import fold_name, nearby_hint

logger = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".gif", ".heic", ".heif", ".hif", ".avif"),
)
_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".3gp"),
    *(".mts", ".m2ts", ".flv"),
)
_RAW_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".raf", ".orf", ".rw2"),
    *(".pef", ".srw", ".x3f", ".3fr", ".iiq", ".raw"),
)
_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz")
# Notes, lists, programs and MSML's own files. Any other file may be somebody's picture.
_NO_PICTURE_SUFFIXES = (
    *(".txt", ".md", ".csv", ".tsv", ".lst", ".list", ".json", ".jsonl", ".xml", ".yaml", ".yml"),
    *(".xlsx", ".html", ".log", ".ini", ".xmp", ".aae", ".pts", ".mat", ".npy", ".npz", ".pkl"),
    *(".db", ".db-wal", ".db-shm", ".bin", ".idx", ".onnx", ".safetensors", ".pt", ".pth"),
    *(".py", ".sh", "readme", "license", "licence", "property", "icon\r"),
)
_MOST_NAMED = 10
# The bins, snapshots and thumbnails of macOS, Windows, Linux, Synology, QNAP and others.
_SYSTEM_FOLDERS = frozenset(
    (
        *("__macosx", "network trash folder", "temporary items", "$recycle.bin", "recycler"),
        *("recycled", "system volume information", "lost+found", "#recycle", "#snapshot"),
        *("@eadir", "@tmp", "@sharebin", "@recycle", "@recently-snapshot", "@__thumb"),
        *("@transcode", "~snapshot", "__pycache__"),
    )
)


def list_media(
    folder: str | Path, ignore: Sequence[str] = (), but_not: Path | None = None
) -> list[str]:
    """The POSIX path within `folder` of every image and video, in the same order on all systems.

    Whatever else may hold somebody's picture is listed too, so that callers can say that it was
    not read: files of unknown kinds, and folders with nothing to list, which end in `/`.

    Hidden files are left out, and so are systems' own folders, the subfolder `but_not`, and
    whatever matches a pattern in `ignore`, by its name or by its path below `folder`.
    """
    folder = Path(folder)
    given = [ignore] if isinstance(ignore, str) else ignore
    patterns = [fold_name(pattern).replace("\\", "/").strip("/") for pattern in given]

    def is_ignored(name: str, above: str) -> bool:
        return any(
            fold_name(text) == pattern or fnmatchcase(fold_name(text), pattern)
            for pattern in patterns
            for text in (name, above + name)
        )

    def walk(here: Path, above: str, closed: set[Path]) -> Iterator[str]:
        real = here.resolve()
        if real in closed:  # Such as a link back up the tree.
            return
        with os.scandir(here) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        stems = cache(lambda: _stems(entries))
        is_empty = True
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FOLDERS:
                continue
            if is_ignored(entry.name, above):
                pass
            # Unlike `entry.is_dir`, this takes a broken link for a file, to fail when it is read.
            elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                yield from walk(here / entry.name, f"{above}{entry.name}/", closed | {real})
            elif is_media_name(entry.name) or not (
                entry.name.lower().endswith(_NO_PICTURE_SUFFIXES)
                or Path(entry.name).stem in stems()
            ):
                yield above + entry.name
            else:
                continue
            is_empty = False
        if is_empty and above:
            yield above

    try:
        return list(
            walk(folder, "", {but_not.resolve()} - {folder.resolve()} if but_not else set())
        )
    except OSError as error:
        raise MSMLError(f"Cannot list {error.filename}: {error.strerror}.") from None


def find_images(folder: str | Path) -> list[Path]:
    return [Path(folder, name) for name in list_media(folder) if is_image_name(name)]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_video_name(name: str) -> bool:
    return name.lower().endswith(_VIDEO_SUFFIXES)


def is_media_name(name: str) -> bool:
    """Whether it is a picture or a video, even of a kind that is not read."""
    return name.lower().endswith(_IMAGE_SUFFIXES + _VIDEO_SUFFIXES + _RAW_SUFFIXES)


def why_not_read(path: str) -> str:
    """A sentence that says why an entry of `list_media` was not read, and what to do."""
    if path.endswith("/"):
        return f"{path} holds no images."
    if is_video_name(path):
        return (
            f"{path} is a video, and was not read. Save its frames as images, or name the people "
            "in it with examples/door_camera.py, from MSML's source."
        )
    for suffixes, kind, advice in (
        (_RAW_SUFFIXES, "a raw photo", "Export it as a JPEG."),
        (_ARCHIVE_SUFFIXES, "an archive", "Unpack it or, if it is a shard, give it to msml-pack."),
        ((".rec",), "a record set", "To use it, give its own path."),
    ):
        if path.lower().endswith(suffixes):
            return f"{path} is {kind}, and was not read. {advice}"
    return f"{path} was not read. If it is a picture, save it as .jpg or .png."


def unread_paths(folder: Path, listed: Sequence[str]) -> list[str]:
    """The entries of `list_media` that are no images, as paths that start with `folder`."""
    others = (name for name in listed if not is_image_name(name))
    return [(folder / name).as_posix() + "/" * name.endswith("/") for name in others]


def warn_of_unread(folder: Path, listed: Sequence[str]) -> None:
    """Warn of the entries of `list_media` that are no images, and of folders that give none."""
    if not (unread := [name for name in listed if not is_image_name(name)]):
        return
    lost = {name.rpartition("/")[0] for name in unread} - {""}
    for name in filter(is_image_name, listed):
        while lost and (name := name.rpartition("/")[0]):
            lost.discard(name)
    if files := [name for name in unread if not name.endswith("/")]:
        logger.warning("Not read in %s, being no images of a known kind: %s.", folder, _some(files))
    if lost:
        logger.warning("Folders in %s that give no image: %s.", folder, _some(sorted(lost)))


def no_images_hint(folder: Path, listed: Sequence[str]) -> str:
    """The end of a message about a folder without images: what it holds instead."""
    if hint := nearby_hint(folder, (".rec", ".bin", ".tar", ".tar.gz", "part-00000")):
        return hint
    files = (path for path in unread_paths(folder, listed) if not path.endswith("/"))
    return next((f" {why_not_read(path)}" for path in files), "")


def _stems(entries: Sequence[os.DirEntry[str]]) -> set[str]:
    """The stems of files that would go with these entries' photos, such as their landmarks."""
    photos = [entry.name for entry in entries if is_image_name(entry.name)]
    return {*photos, *(Path(name).stem for name in photos)}


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
