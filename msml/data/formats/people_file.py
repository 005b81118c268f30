"""`people.json`, which names the classes of a record set."""

import json
from pathlib import Path

from msml.errors import MSMLError
from msml.files import read_text, write_file

PEOPLE_FILE = "people.json"
_FORMAT_VERSION = 1


def read_names(folder: Path) -> list[str]:
    """The people's names in class order, if the set in `folder` was packed with them."""
    path = folder / PEOPLE_FILE
    if not path.is_file():
        return []
    try:
        listing = json.loads(read_text(path))
        if listing["format_version"] != _FORMAT_VERSION:
            raise MSMLError(f"{path} is in a newer format. Upgrade MSML.")
        return [str(name) for name in listing["people"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise MSMLError(f"{path} is damaged. Delete it to go on without names.") from None


def write_names(folder: Path, people: list[str], held_out: list[str]) -> None:
    listing = {"format_version": _FORMAT_VERSION, "people": people, "held_out": held_out}
    # Bytes of a file name that are not UTF-8 become JSON escapes, and so survive.
    write_file(folder / PEOPLE_FILE, json.dumps(listing, indent=1, ensure_ascii=False) + "\n")
