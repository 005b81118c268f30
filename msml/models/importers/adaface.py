"""The checkpoints of AdaFace, CVLface and TFace, which hold the same network."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from msml.config import ModelConfig
from msml.config.reading import read_yaml
from msml.config.section import parse_section
from msml.errors import MSMLError
from msml.files import read_text
from msml.models.assembly import assemble
from msml.models.backbones.iresnet import ADAFACE_DEPTHS, AdaFaceIResNet
from msml.models.files.formats import CONFIG_FILES
from msml.models.importers.names import Rules, respell
from msml.models.network import Network

_CONFIG_SECTIONS = ("conf", "models")
# AdaFace's is `model.`. CVLface's is `net.` within any wrappers, and TFace's is empty.
_PREFIX = re.compile(r"((?:\w+\.)*)input_layer\.0\.weight")


def holds_adaface(tensors: Mapping[str, Tensor]) -> bool:
    return any(map(_PREFIX.fullmatch, tensors))


def import_adaface(file: Path, tensors: Mapping[str, Tensor]) -> Network:
    prefix = next(match[1] for match in map(_PREFIX.fullmatch, tensors) if match)
    used = {name: tensor for name, tensor in tensors.items() if not name.startswith("head.")}
    settings: dict[str, Any] = {"backbone": _backbone(used), "segmentation": {"enabled": False}}
    bias = used.get(f"{prefix}output_layer.3.bias")
    if bias is not None:
        settings["embedding_size"] = bias.numel()
        # Their last BN has neither weight nor bias, unless it was built with them.
        used.setdefault(f"{prefix}output_layer.4.weight", torch.ones(bias.numel()))
        used.setdefault(f"{prefix}output_layer.4.bias", torch.zeros(bias.numel()))
    config = parse_section(ModelConfig, settings, "its last layer")
    is_adaface = prefix == "model."
    stated = None if is_adaface else _configured_order(file.parent)
    order = stated or ("BGR" if is_adaface else "RGB")
    rules = _rules(ADAFACE_DEPTHS[config.backbone])

    def build() -> Network:
        backbone = AdaFaceIResNet(config)
        backbone.input = replace(backbone.input, channel_order=order)
        backbone.input_source = "metadata" if stated else "assumed"
        return Network(config, backbone)

    return assemble(
        build, used, name_in_file=lambda key: prefix + respell(key.removeprefix("backbone."), rules)
    )


def _backbone(tensors: Mapping[str, Tensor]) -> str:
    """The shallowest depth that has room for every block, so that lost ones show."""
    found = (re.search(r"\bbody\.(\d{1,4})\.", name) for name in tensors)
    last = max((int(match[1]) for match in found if match), default=0)
    return next((name for name, blocks in ADAFACE_DEPTHS.items() if last < sum(blocks)), "ir101")


def _rules(blocks: tuple[int, ...]) -> Rules:
    return [
        (r"\.body\.", ".res_layer."),
        (r"^stages\.(\d)\.(\d+)", lambda m: f"body.{sum(blocks[: int(m[1])]) + int(m[2])}"),
        ("^stem", "input_layer"),
        ("shortcut", "shortcut_layer"),
        (r"embedding\.input_norm", "output_layer.0"),
        (r"embedding\.linear", "output_layer.3"),
        (r"embedding\.output_norm", "output_layer.4"),
    ]


def _configured_order(folder: Path) -> Literal["RGB", "BGR"] | None:
    stated = {}
    for path in filter(Path.is_file, (folder / name for name in CONFIG_FILES)):
        config = _read_config(path)
        for section in (config, *map(config.get, _CONFIG_SECTIONS)):
            if isinstance(section, dict) and "color_space" in section:
                stated[str(section["color_space"]).upper()] = path
    if not stated:
        return None
    if stated.keys() not in ({"RGB"}, {"BGR"}):
        found = " and ".join(f"{order:.20} in {path}" for order, path in stated.items())
        raise MSMLError(f"its color_space must be either RGB or BGR, but is {found}.")
    return "BGR" if "BGR" in stated else "RGB"


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path)) if path.suffix == ".json" else read_yaml(path)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise MSMLError(f"{path}, which may give its color_space, is damaged. Copy it again.")
    return config
