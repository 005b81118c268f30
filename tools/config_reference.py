"""Rewrite the tables of docs/config.md from the config's own definitions."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from msml.config import Config
from msml.config.section import Section

PAGE = Path(__file__).parent.parent / "docs/config.md"
_MARK = "<!-- Written by tools/config_reference.py from here on. -->\n"


def _tables(section: type[Section], prefix: str) -> Iterator[str]:
    lines, inner = [], []
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)]
        nested = [kind for kind in kinds if type(kind) is type(Section)]
        each = "MODULE:CLASS." if get_origin(field.annotation) is dict else ""
        inner += [(kind, f"{prefix}{name}.{each}") for kind in nested]
        if isinstance(field.default, Section) or field.exclude:
            continue
        text = " ".join(str(field.description).split())
        choices = [f"`{choice}`" for choice in kinds[1:]]
        is_choice = get_origin(field.annotation) is Literal and len(choices) > 1
        if is_choice and not all(choice in text for choice in choices):
            text += f" One of {', '.join(choices)}."
        default = json.dumps(field.default).replace('"', "")
        lines.append(f"| `{prefix}{name}` | `{default}` | {text} |")
    title = prefix.rstrip(".") or "Top level"
    yield "\n".join([f"\n## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *lines, ""])
    for kind, inner_prefix in inner:
        yield from _tables(kind, inner_prefix)


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(_MARK)[0]
    return introduction + _MARK + "".join(_tables(Config, ""))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
