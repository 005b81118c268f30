"""Finding the images in a folder, among all else that people and their systems keep there."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msml.errors import MSMLError
from msml.files import fold_name

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".gif", ".heic", ".heif", ".hif", ".avif"),
)
_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".3gp"),
    *(".mts", ".m2ts", ".flv"),
)
# The bins, snapshots and thumbnails of macOS, Windows, Linux, Synology, QNAP and others.
_SYSTEM_FOLDERS = frozenset(
    (
        *("__macosx", "network trash folder", "temporary items", "$recycle.bin", "recycler"),
        *("recycled", "system volume information", "lost+found", "#recycle", "#snapshot"),
        *("@eadir", "@tmp", "@sharebin", "@recycle", "@recently-snapshot", "@__thumb"),
        *("@transcode", "~snapshot", "__pycache__"),
    )
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_video_name(name: str) -> bool:
    return name.lower().endswith(_VIDEO_SUFFIXES)


def find_images(folder: str | Path, ignore: Sequence[str] = ()) -> list[Path]:
    return [Path(folder, name) for name in list_media(folder, ignore) if is_image_name(name)]


def list_media(
    folder: str | Path, ignore: Sequence[str] = (), but_not: Path | None = None
) -> list[str]:
    """The POSIX path within `folder` of every image and video, in the same order on all systems.

    Hidden files are left out, and so are systems' own folders, the subfolder `but_not`, and
    whatever matches a pattern in `ignore`, by its name or by its path below `folder`.
    """
    folder = Path(folder)
    given = [ignore] if isinstance(ignore, str) else ignore
    patterns = [fold_name(pattern).replace("\\", "/").strip("/") for pattern in given]

    def is_ignored(name: str, above: str) -> bool:
        if name.startswith(".") or name.lower() in _SYSTEM_FOLDERS:
            return True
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
        for entry in entries:
            if is_ignored(entry.name, above):
                continue
            # Unlike `entry.is_dir`, this takes a broken link for a file, to fail when it is read.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                yield from walk(here / entry.name, f"{above}{entry.name}/", closed | {real})
            elif is_image_name(entry.name) or is_video_name(entry.name):
                yield above + entry.name

    try:
        return list(
            walk(folder, "", {but_not.resolve()} - {folder.resolve()} if but_not else set())
        )
    except OSError as error:
        raise MSMLError(f"Cannot list {error.filename}: {error.strerror}.") from None
