"""The public names: the manual shows them, and the packages export them."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def listed_names():
    """By module, the names in the first column of its table in docs/api.md."""
    _, *parts = re.split(r"^## `(.+)`$", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.M)
    return {
        module: re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.M)))
        for module, table in zip(parts[0::2], parts[1::2], strict=True)
    }


def names_shown_in(text):
    """Dotted names, from import statements and from running text."""
    statement = r"^ *(from (?:msml|masks)\b\S* import (?:\([^)]*\)|.*))"
    for source in re.findall(statement, text, re.M):
        [node] = ast.parse(source).body
        yield from (f"{node.module}.{each.name}" for each in node.names)
    rest = re.sub(statement, "", text, flags=re.M)
    yield from re.findall(r"(?<![\w/.-])(?<!-m )(?:msml|masks)(?:\.\w+)+", rest)


LISTED = listed_names()


@pytest.mark.parametrize("name", LISTED)
def test_a_module_exports_what_the_manual_lists(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(LISTED[name])
    assert all(hasattr(module, each) for each in module.__all__)
    assert not hasattr(module, "no_such_name")


def test_every_package_of_the_library_is_listed():
    packages = {f"msml.{file.parent.name}" for file in ROOT.glob("msml/*/__init__.py")}
    assert packages - LISTED.keys() == {"msml.assets", "msml.cli", "msml.metrics"}


@pytest.mark.parametrize("file", [*PAGES, *ROOT.glob("examples/*.py")], ids=lambda file: file.name)
def test_the_manual_shows_only_public_names(file):
    public = tuple(f"{module}.{name}." for module, names in LISTED.items() for name in names)
    shown = set(names_shown_in(file.read_text("utf-8"))) - LISTED.keys()
    assert not [name for name in shown if not f"{name}.".startswith(public)]


def test_names_are_found_in_imports_and_in_text():
    text = "from msml.a import (\n b,\n c)\nUse `masks.d(1)`, msml/e.py or python -m msml.cli.f"
    assert list(names_shown_in(text)) == ["msml.a.b", "msml.a.c", "masks.d"]


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code_blocks(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", without_code_blocks(target), re.M)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, link
