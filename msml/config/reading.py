"""YAML as people write it, read strictly and within limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from msml.errors import MSMLError
from msml.files import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        # YAML 1.1 reads 010 as 8 and 1:30 as 90. As text, they are left to the setting's type.
        is_number = isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float"))
        if is_number and re.fullmatch(r"[-+]?0[\d_]+|.*:.*", node.value):
            return node.value
        return super().construct_object(node, deep)


# YAML 1.1 takes 1e-4 for text. Published configs hold Python tuples.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"]
)


def read_yaml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise MSMLError(f"{path} is over {MAX_BYTES >> 20} MB, which is too large for a config.")
    values = parse_yaml(read_text(path), str(path))
    if not isinstance(values, dict):
        raise MSMLError(f"{path} is not a config: expected `key: value` lines.")
    return values


def parse_yaml(text: str, source: str) -> Any:
    try:
        _check_size(text, source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MSMLError(f"{source}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise MSMLError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _check_size(text: str, source: str) -> None:
    """Count as if aliases were written out, since a few lines of them can fill any memory."""
    count = 0
    sizes: dict[str | None, int] = {}
    nesting: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            nesting.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # An alias from inside itself has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = nesting.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(nesting) > MAX_DEPTH:
            raise MSMLError(f"{source} is nested over {MAX_DEPTH} levels deep, the limit.")
        if count > MAX_VALUES:
            raise MSMLError(f"{source} holds over {MAX_VALUES:,} values, the limit.")
