"""Opening a training set from the path that a user gives."""

from pathlib import Path

from msml.data.folders import FolderSet, missing_data_error
from msml.data.records import RecordSet
from msml.errors import MSMLError


def open_faces(root: str | Path) -> RecordSet | FolderSet:
    """Open a folder with `train.rec`, a `.rec` file, a folder per person or a folder of images."""
    root = Path(root).expanduser()
    records = find_records(root)
    if records is not None:
        return RecordSet(records)
    if root.is_dir():
        return FolderSet(root)
    if root.exists():
        raise MSMLError(f"{root} is no training set. Give a .rec file, or a folder.")
    raise missing_data_error(root)


def find_records(path: Path) -> Path | None:
    """The `.rec` file that `path` stands for, if it means a record set, even a broken one."""
    if path.is_dir():
        has_records = (path / "train.rec").exists() or (path / "train.idx").exists()
        return path / "train.rec" if has_records else None
    if path.suffix == ".idx":
        return path.with_suffix(".rec")
    return path if path.suffix.lower() == ".rec" else None
