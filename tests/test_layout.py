"""The source tree: what may import what, and that pyproject.toml names all of it."""

import ast
import runpy
import sys
from pathlib import Path

import pytest
from setuptools.config.pyprojecttoml import load_file

ROOT = Path(__file__).parent.parent
SOURCES = sorted([*ROOT.glob("msml/**/*.py"), *ROOT.glob("masks/**/*.py")])
COMMANDS = sorted(path.stem for path in ROOT.glob("msml/cli/[a-z]*.py"))
PROJECT = load_file(ROOT / "pyproject.toml")

# As in docs/architecture.md, from the top.
ROWS = [
    {"cli"},
    {"training"},
    {"evaluation"},
    {"matching"},
    {"inference"},
    {"data", "models", "losses"},
    {"config", "images", "metrics"},
    {
        "assets",
        "drawn_people",
        "files",
        "hub",
        "image_files",
        "parallel",
        "plugins",
        "terminal",
        "provenance",
        "tables",
        "errors",
    },
    {"masks"},
]
ROW_OF = {part: number for number, row in enumerate(ROWS) for part in row}
PLUMBING = ROWS[-2]


def imported_by(file):
    """Dotted names, wherever in the file they are imported."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{each.name}" for each in node.names)


def part_of(name):
    """`data` for `msml.data.pairs`, and None for another project's module or for plain `msml`."""
    top, *inner = name.split(".")
    return inner[0] if top == "msml" and inner else top if top == "masks" else None


def test_a_module_imports_only_from_the_rows_below_its_own():
    upward = []
    for file in set(SOURCES) - {ROOT / "msml/__init__.py"}:
        own = part_of(".".join(file.relative_to(ROOT).with_suffix("").parts))
        for name in set(imported_by(file)) - {"msml.__version__"}:
            other = part_of(name)
            if other in (None, own) or {own, other} <= PLUMBING:
                continue
            if ROW_OF.get(other, -1) <= ROW_OF[own]:
                upward.append(f"{file}: {name}")
    assert not upward


def test_pyproject_has_a_script_for_every_command():
    targets = sorted(PROJECT["project"]["scripts"].values())
    assert targets == [f"msml.cli.{name}:main" for name in COMMANDS]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(("script", "target"), PROJECT["project"]["scripts"].items())
def test_a_command_also_runs_as_a_module(script, target, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["-m", "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(target.removesuffix(":main"), run_name="__main__")
    assert stop.value.code == 0
    assert capsys.readouterr().out.split()[:2] == ["usage:", script]
