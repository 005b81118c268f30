"""What a result stems from: the versions of the software, and the run that trained a model."""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

import msml

logger = logging.getLogger(__name__)


class Versions(BaseModel, frozen=True):
    """The versions of MSML and PyTorch. All are None for a release that did not record them."""

    msml: str | None = None
    torch: str | None = None
    commit: str | None = None
    uncommitted_changes: bool = False

    def __str__(self) -> str:
        if self.msml is None:
            return "an MSML that recorded no version"
        changes = ", with uncommitted changes" * self.uncommitted_changes
        commit = f" (commit {self.commit[:12]}{changes})" if self.commit else ""
        return f"MSML {self.msml}{commit}, " + (
            f"PyTorch {self.torch}" if self.torch else "without PyTorch"
        )


class Provenance(BaseModel, frozen=True):
    """How a model came about. All but `versions` and `commands` is unset unless a run made it."""

    versions: dict[int, Versions] = {}
    """The versions that trained it, by the step at which each took over."""
    seed: int | None = None
    settings: dict[str, Any] = {}
    """All else that shaped the run, by dotted key. Digests stand for data and files."""
    step: int | None = None
    """The step at which these weights were saved."""
    last_step: int | None = None
    """How far the run had come."""
    is_best: bool = False
    """Whether validation chose these weights."""
    commands: tuple[str, ...] = ()
    """The commands that have converted it since."""
    written_with: Versions = Versions()
    """The versions that wrote the file."""

    def continued(self, step: int, settings: dict[str, Any]) -> "Provenance":
        """The record for a run that resumes at `step`. Settings that changed keep both values."""
        versions = {first: each for first, each in self.versions.items() if first < step}
        if [present_versions()] != [*versions.values()][-1:]:
            versions[step] = present_versions()
        earlier = {
            key if " until " in key else f"{key} until step {step}": value
            for key, value in self.settings.items()
            if step and (" until " in key or settings.get(key, value) != value)
        }
        return self.model_copy(update={"versions": versions, "settings": settings | earlier})

    def after(self, command: str | None) -> "Provenance":
        """The record for a file that `command` writes now."""
        commands = tuple(dict.fromkeys(filter(None, [*self.commands, command])))
        return self.model_copy(update={"commands": commands, "written_with": present_versions()})

    def described(self) -> dict[str, Any]:
        """What `msml-inspect` shows, with the whole record under `provenance`. May be empty."""
        if self.written_with.msml is None:
            return {}
        trained = {f"from_step_{step}": str(each) for step, each in self.versions.items()}
        run = {"seed": self.seed, "step": self.step, "trained_with": trained} if trained else {}
        whole = self.model_dump(mode="json")
        return run | {"written_with": str(self.written_with), "provenance": whole}


def parse_provenance(text: str | None) -> Provenance:
    """Read a record from JSON. A damaged one gets a warning, so that its model still opens."""
    try:
        return Provenance.model_validate_json(text or "{}")
    except ValidationError:
        logger.warning("A model's record of its run and versions is damaged, and is left out.")
        return Provenance()


@cache
def present_versions() -> Versions:
    """The versions in this process, found without importing PyTorch."""
    torch = getattr(sys.modules.get("torch"), "__version__", None)
    with suppress(metadata.PackageNotFoundError):
        torch = str(torch or metadata.version("torch"))
    commit, is_changed = _commit(Path(__file__).resolve().parent.parent)
    return Versions(
        msml=msml.__version__, torch=torch, commit=commit, uncommitted_changes=is_changed
    )


def _commit(root: Path) -> tuple[str | None, bool]:
    """The commit of MSML's source at `root`, and whether it has uncommitted changes.

    A repository that lies around `root`, or merely holds a copy of MSML, does not count.
    """

    def git(*words: str) -> str:
        own = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
        command = ["git", "--no-optional-locks", f"--git-dir={root / '.git'}", *words]
        return subprocess.check_output(
            command, cwd=root, env=own, stderr=subprocess.DEVNULL, timeout=20, errors="replace"
        ).strip()

    with suppress(OSError, subprocess.SubprocessError):
        if b'\nname = "msml"' in (root / "pyproject.toml").read_bytes():
            changed = git("status", "--porcelain", "--untracked-files=no")
            added = git("ls-files", "--others", "--exclude-standard", "msml", "masks")
            return git("rev-parse", "HEAD"), bool(changed or added)
    # pip notes the commit of what it installs from a repository.
    for note in root.glob("msml*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, KeyError):
            return json.loads(note.read_bytes())["vcs_info"]["commit_id"], False
    return None, False
