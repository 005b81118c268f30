"""Files on the Hugging Face hub, named `hf://OWNER/NAME[@REVISION][/PATH]`.

`huggingface_hub` brings the cache, proxies, tokens and offline mode. Nothing fetched is ever run.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import quote, unquote

from msml.errors import MSMLError

# One slash is enough, since `Path` makes one of two.
_PREFIX = "hf:/"
# What ends so is a file, such as `m@2x.onnx`, and no revision.
_FILE_ENDING = r"\.(?i:onnx|safetensors|pth?|ckpt|tar|bin|json|yaml)$"
_NAME = re.compile(
    r"hf://?(?:(?P<kind>model|dataset|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)(?:/(?P<file>.*))?"
    rf"|(?:/(?P<file_first>.*?)(?:@(?!.*{_FILE_ENDING})(?P<revision_last>[^@]+))?)?)"
)


class HubName(NamedTuple):
    """A repository of this `kind` (model, dataset or space), and perhaps a file in it."""

    repository: str
    file: str | None = None
    revision: str | None = None
    kind: str = "model"

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{kind}{self.repository}{revision}" + (f"/{self.file}" if self.file else "")


def is_hub_name(name: str | PurePath) -> bool:
    return _as_text(name).startswith(_PREFIX)


def parse_hub_name(name: str | PurePath) -> HubName:
    """Split an `hf://` name. Unlike in `huggingface_hub`, the revision may also come last."""
    match = _NAME.fullmatch(_as_text(name))
    file = (match["file"] or match["file_first"] or "").strip("/") if match else ""
    if match is None or ".." in file.split("/"):
        raise MSMLError(f"'{name}' is no hub name. Write hf://OWNER/NAME[@REVISION][/PATH].")
    revision = unquote(match["revision"] or match["revision_last"] or "")
    return HubName(match["repository"], file or None, revision or None, match["kind"] or "model")


def fetch(name: str | HubName) -> Path:
    """The named file in the hub's cache, downloaded unless it is there."""
    from huggingface_hub import hf_hub_download

    place = name if isinstance(name, HubName) else parse_hub_name(name)
    if place.file is None:
        raise MSMLError(f"{place} names no file. Write {place}/FILE.")
    with _explained(place):
        return Path(
            hf_hub_download(
                place.repository, place.file, repo_type=place.kind, revision=place.revision
            )
        )


def list_files(place: HubName) -> list[str]:
    """A repository's files or, where the hub cannot be reached, those in the cache."""
    from huggingface_hub import list_repo_files

    try:
        with _explained(place):
            return list_repo_files(place.repository, repo_type=place.kind, revision=place.revision)
    except MSMLError:
        if cached := _cached_files(place):
            return cached
        raise


def _cached_files(place: HubName) -> list[str]:
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    try:
        repositories = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return []
    return [
        file.file_path.relative_to(revision.snapshot_path).as_posix()
        for repository in repositories
        if (repository.repo_type, repository.repo_id) == (place.kind, place.repository)
        for revision in repository.revisions
        if (place.revision or "main") in (revision.commit_hash, *revision.refs)
        for file in revision.files
    ]


def _as_text(name: str | PurePath) -> str:
    return name.as_posix() if isinstance(name, PurePath) else str(name)


@contextmanager
def _explained(place: HubName) -> Iterator[None]:
    """Turn the hub client's errors into ours."""
    try:
        yield
    except Exception as error:  # The hub client and its HTTP library share no narrower base.
        cause = " ".join(str(error).split())
        raise MSMLError(
            f"Cannot fetch {place}: {cause:.400}\nCheck the name and the connection. A private or "
            "gated repository needs `hf auth login`. Or download the file and give its path."
        ) from error
