"""Builds msml-light with setuptools, which takes no files from outside a project's own folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setuptools import build_meta

HERE = Path(__file__).resolve().parent
# An sdist holds all that a checkout has one folder up.
ROOT = HERE if (HERE / "PKG-INFO").exists() else HERE.parent


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    output = str(Path(wheel_directory).resolve())
    with _gathered():
        return build_meta.build_wheel(output, config_settings)


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    output = str(Path(sdist_directory).resolve())
    with _gathered():
        return build_meta.build_sdist(output, config_settings)


@contextmanager
def _gathered() -> Iterator[None]:
    """Work in a temporary folder that holds the whole project."""
    before = Path.cwd()
    with TemporaryDirectory() as folder:
        for name in ("configs", "masks", "msml"):
            shutil.copytree(ROOT / name, Path(folder, name))
        for file in (
            HERE / "backend.py",
            HERE / "pyproject.toml",
            ROOT / "LICENSE",
            ROOT / "README.md",
        ):
            shutil.copy(file, folder)
        Path(folder, "MANIFEST.in").write_text("include backend.py\n")
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)
