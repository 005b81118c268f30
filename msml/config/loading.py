"""From a recipe's name or a file, and overrides, to a checked config."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msml.config.published import Departure, is_published, translate_published
from msml.config.reading import parse_yaml, read_yaml
from msml.config.run import PUBLISHED_MIX, Config, Origin
from msml.config.section import parse_section
from msml.errors import MSMLError, choices_hint

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the recipes inside the package, and a checkout beside it.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_WHOLE_VALUES = {"mix", "options"}
_PATHS = {"init", "distillation.teacher", "hardening.real", "data.root", "data.detector"}


class _Layer(NamedTuple):
    """One file's own values."""

    values: dict[str, Any]
    recipe: str | None = None
    """The shipped recipe that they come from. None if the user stated them."""
    departures: tuple[Departure, ...] = ()


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config.

    Args:
        source: A YAML file, the name of a shipped recipe such as "demo", or a `config.yaml` of
            the published trainer.
        overrides: Changes as `--set` takes them, such as "train.lr=0.05". Values are YAML.

    Raises:
        MSMLError: The file cannot be read, or has an unknown key or a value out of range.
    """
    path = _find(str(source), Path())
    values: dict[str, Any] = {}
    stated: dict[str, Any] = {}
    changes = [_split(override) for override in overrides]
    layers = _read_layers(path, (), has_init=bool(dict(changes).get("init")))
    for layer in layers:
        if layer.recipe is None:
            _merge(stated, copy.deepcopy(layer.values))
        _merge(values, layer.values)
    # A new kind of head goes first, since it drops the old kind's constants.
    for key, value in sorted(changes, key=lambda change: change[0] != "head.kind"):
        _assign(stated, key, copy.deepcopy(value))
        _assign(values, key, value)
    config = parse_section(Config, values, f"{path} with --set" if overrides else str(path))
    if recipes := [layer.recipe for layer in layers if layer.recipe]:
        flat = config.flat()
        inherited = {key: value for key, value in flat.items() if not _holds(stated, key)}
        not_followed = tuple(
            line
            for layer in layers
            for line, setting in layer.departures
            if setting is None or setting in flat.items()
        )
        config._origin = Origin(recipes[-1], copy.deepcopy(inherited), not_followed)
    return config


def _holds(values: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(values, dict) or name not in values:
            return False
        values = values[name]
    return True


def _find(name: str, folder: Path) -> Path:
    # A checkout's path to a recipe holds without the checkout, unless `configs/` is the user's own.
    recipe = name if (folder / "configs").exists() else name.removeprefix("configs/")
    for path in (folder / name, RECIPES / recipe, RECIPES / f"{recipe}.yaml"):
        if path.is_file():
            return path
    recipes = sorted(path.stem for path in RECIPES.glob("*.yaml"))
    raise MSMLError(f"'{name}' is no config file or recipe. {choices_hint(name, recipes)}")


def _read_layers(path: Path, extended_by: tuple[Path, ...], has_init: bool) -> list[_Layer]:
    """From the file that extends no other up to `path`."""
    if path.resolve() in extended_by:
        raise MSMLError(f"{path} extends itself. Point `extends` at another config.")
    values = read_yaml(path)
    has_init = has_init or bool(values.get("init"))
    if is_published(values):
        recipe, implied, stated, departures = translate_published(values, str(path), has_init)
        base = _read_layers(RECIPES / f"{recipe}.yaml", (), has_init)
        return [*base, _Layer(implied, recipe), _Layer(stated, None, departures)]
    own = _Layer(values, path.stem if path.resolve().parent == RECIPES.resolve() else None)
    if "extends" not in values:
        return [own]
    parent = _find(str(values.pop("extends")), path.parent)
    return [*_read_layers(parent, (*extended_by, path.resolve()), has_init), own]


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> None:
    if "kind" in changes and changes["kind"] != base.get("kind"):
        base.pop("options", None)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict) and key not in _WHOLE_VALUES:
            _merge(base[key], value)
        else:
            base[key] = value


def _split(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise MSMLError(f"--set takes KEY=VALUE, such as train.lr=0.05, but got '{override}'.")
    if key in _PATHS and text not in ("", "null"):
        return key, text  # YAML would read `007` as a number, and cut `a #1` short.
    return key, parse_yaml(text, f"--set {override}")


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = dict(PUBLISHED_MIX) if section == "mix" else {}
        values = values[section]
        if not isinstance(values, dict):
            raise MSMLError(f"--set {key}: '{section}' is a value, and has no settings inside.")
    _merge(values, {name: value})
