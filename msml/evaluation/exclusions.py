"""A user's lists of images to leave out, such as MegaFace's known duplicates."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msml.errors import MSMLError
from msml.files import fold_name, read_text
from msml.image_files import is_image_name

logger = logging.getLogger(__name__)


class Exclusions:
    """Lists with a path on each line, or the end of one. Case and an image's suffix may differ."""

    def __init__(self, lists: Sequence[Path] = ()) -> None:
        self._listed = {
            path: {_key(_path_in(line)) for line in read_text(path).split("\n")} - {""}
            for path in lists
        }
        self._named: Counter[Path] = Counter()

    def __bool__(self) -> bool:
        return bool(self._listed)

    def __contains__(self, image: str) -> bool:
        parts = _key(image).split("/")
        endings = {"/".join(parts[start:]) for start in range(len(parts))}
        whole = {_key(str(Path(image).absolute()))} | endings
        naming = {path for path, listed in self._listed.items() if not whole.isdisjoint(listed)}
        self._named.update(naming)
        return bool(naming)

    def check_used(self) -> None:
        """Refuse a list that has named nothing, since its duplicates would then be scored."""
        for path, listed in self._listed.items():
            if not self._named[path]:
                raise MSMLError(
                    f"{path} names none of the images. Each line should be the end of an image's "
                    f"path, such as ann/1.jpg, and one is '{min(listed, default='')[:120]}'."
                )
            logger.info("%s leaves out %d image(s).", path, self._named[path])


def _path_in(line: str) -> str:
    """Without its quotes, and without the empty cells or the notes that may follow it."""
    line = line.strip().strip("\"',;\t ")
    starts = (line[: end.start()] for end in re.finditer(r"""[\s"',;|]""", line))
    return next(filter(is_image_name, starts), line)


def _key(path: str) -> str:
    path = fold_name(path).replace("\\", "/").removeprefix("./")
    return path.rpartition(".")[0] if is_image_name(path) else path
