"""People's names, and which spellings are one person."""

import unicodedata

from msml.errors import MSMLError
from msml.files import fold_name


def clean_name(name: str) -> str:
    """One spelling for accents, which file systems disagree on, and no stray spaces."""
    if not isinstance(name, str) or not name.strip():
        raise MSMLError(f"A person's name must be some text, and {name!r:.60} is not.")
    if not name.isprintable() and any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
        raise MSMLError(f"The name {name!r:.60} holds a control character, or is not UTF-8.")
    return " ".join(unicodedata.normalize("NFC", name).split())


def name_key(name: str) -> str:
    """What is the same for `Ann`, `ann` and `Ann `."""
    return " ".join(fold_name(name).split())
