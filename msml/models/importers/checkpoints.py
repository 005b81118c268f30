"""Importing checkpoints of the published MSML code, InsightFace, AdaFace, CVLface and LightCNN.

A checkpoint's maker is told from its keys. Its rules then respell each of our state-dict keys as
that maker does, which finds the tensor.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from msml.config import ModelConfig
from msml.config.published import model_from_published
from msml.config.reading import read_yaml
from msml.config.section import parse_section
from msml.errors import MSMLError
from msml.files import read_text
from msml.models.backbones.iresnet import ADAFACE_DEPTHS, DEPTHS
from msml.models.files.formats import CONFIG_FILES
from msml.models.network import Network
from msml.models.weights import assemble

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Patterns and their replacements, which are applied to one of our keys in this order."""

# The published code's head, teacher, face decoder and the teacher's projection P2.
_TRAINING_ONLY = re.compile(r"classification\.|frb\.(peer|decoder|fm_ops\.\d\.conv2)\.")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
# AdaFace's prefix is `model.`. CVLface's is `net.` within any wrappers, and TFace's is empty.
_ADAFACE_STEM = re.compile(r"((?:\w+\.)*)input_layer\.0\.weight")
_CONFIG_SECTIONS = ("conf", "models")

_STEM = ("conv1", "bn1", "prelu")
_BLOCK = ("bn1", "conv1", "bn2", "prelu", "conv2", "bn3")
_BOTTLENECK = ("conv1", "bn1", "prelu1", "conv2", "bn2", "prelu2", "conv3", "bn3")
_LIGHTCNN_RUNS = {"1.0": 1, "1.1": 1, "2.0": 2, "2.1": 2, "3.0": 3, "3.1": 3, "3.2": 4, "3.3": 4}

_ENCODER: Rules = [
    (r"^stem\.(\d)", lambda m: _STEM[int(m[1])]),
    (r"^stages\.(\d)", lambda m: f"layer{int(m[1]) + 1}"),
    (r"body\.(\d)", lambda m: _BLOCK[int(m[1])]),
    ("shortcut", "downsample"),
]
_IRESNET: Rules = [
    *_ENCODER,
    (r"embedding\.input_norm", "bn2"),
    (r"embedding\.linear", "fc"),
    (r"embedding\.output_norm", "features"),
]
_LIGHTCNN: Rules = [
    ("^stem", "conv1"),
    (
        r"^stages\.(\d\.[02])\.(\d+)\.body\.(\d)",
        lambda m: f"block{_LIGHTCNN_RUNS[m[1]]}.{m[2]}.conv{int(m[3]) + 1}",
    ),
    (r"^stages\.(\d\.[13])\.0", lambda m: f"group{_LIGHTCNN_RUNS[m[1]]}.conv_a"),
    (r"^stages\.(\d\.[13])\.1", lambda m: f"group{_LIGHTCNN_RUNS[m[1]]}.conv"),
    (r"embedding\.1", "fc"),
]
_MOBILEFACENET: Rules = [
    ("^stem", "layers.0.layers"),
    (r"^stages\.0\.0", "layers.1.layers"),
    (r"^stages\.(\d)\.0", lambda m: f"layers.{2 * int(m[1])}"),
    (r"^stages\.(\d)\.(\d+)", lambda m: f"layers.{2 * int(m[1]) + 1}.layers.{int(m[2]) - 1}"),
    (r"body\.(\d)", r"layers.\1.layers"),
    (r"embedding\.widen", "conv_sep.layers"),
    (r"embedding\.pool", "features.layers.0.layers"),
    (r"embedding\.project\.(\d)", lambda m: f"features.layers.{int(m[1]) + 1}"),
]
_SEGMENTATION: Rules = [
    *_ENCODER,
    ("^norm", "bn2"),
    (r"large_kernels\.(\d)", lambda m: f"gcm{int(m[1]) + 1}"),
    (r"tall_first\.(\d)", lambda m: f"conv_l{int(m[1]) + 1}"),
    (r"wide_first\.(\d)", lambda m: f"conv_r{int(m[1]) + 1}"),
    (r"upsamples\.(\d)", lambda m: f"deconv{int(m[1]) + 1}"),
    ("^logits", "deconv5"),
]
_MASKING: Rules = [
    (r"^(\d)", lambda m: f"fm_ops.{int(m[1]) - 1}"),
    ("join", "same_conv"),
    ("blocks", "res_block"),
    (r"body\.(\d)", lambda m: _BOTTLENECK[int(m[1])]),
    ("activation", "prelu3"),
    (r"guide\.mask", "conv_m"),
    (r"guide\.projection", "conv1"),
]


def import_checkpoint(file: Path, tensors: Mapping[str, Tensor]) -> Network:
    """The network in someone's checkpoint, without its head. Settings may lie beside `file`."""
    tensors = {_WRAPPER_PREFIXES.sub("", name): tensor for name, tensor in tensors.items()}
    parts = {name.partition(".")[0] for name in tensors}
    if stem := next(filter(None, map(_ADAFACE_STEM.fullmatch, tensors)), None):
        return _import_adaface(file.parent, tensors, prefix=stem[1])
    if "conv1.filter.weight" in tensors:
        used = {name: tensor for name, tensor in tensors.items() if not name.startswith("fc2.")}
        return _import_backbone("lightcnn29", _LIGHTCNN, used)
    if parts & {"frb", "osb"}:
        return _import_published(file.with_name("config.yaml"), tensors)
    if parts & {"layer1", "layer2", "layer3", "layer4"} and any("prelu" in n for n in tensors):
        return _import_backbone(_iresnet_name(tensors), _IRESNET, tensors, "fc.weight")
    if "conv_sep" in parts or "layers.0.layers.0.weight" in tensors:
        return _import_backbone(
            "mobilefacenet", _MOBILEFACENET, tensors, "features.layers.2.weight"
        )
    raise MSMLError(
        f"its keys ({', '.join(list(tensors)[:3]) or 'none'}, ...) are not those of an MSML model, "
        "of InsightFace's IResNet or MobileFaceNet, of AdaFace's or CVLface's IResNet, or of "
        "LightCNN-29 v2. Export other networks to ONNX first."
    )


def _import_backbone(
    name: str, rules: Rules, tensors: Mapping[str, Tensor], last_layer: str = ""
) -> Network:
    """A plain recogniser. The weights of `last_layer` give the size of its embedding."""
    settings: dict[str, Any] = {"backbone": name, "segmentation": {"enabled": False}}
    if last_layer in tensors and tensors[last_layer].ndim == 2:
        settings["embedding_size"] = len(tensors[last_layer])
    config = parse_section(ModelConfig, settings, last_layer or name)
    network = assemble(
        lambda: Network(config),
        tensors,
        name_in_file=lambda key: _respell(key.removeprefix("backbone."), rules),
    )
    network.backbone.input_source = "assumed"
    return network


def _import_published(config_file: Path, tensors: Mapping[str, Tensor]) -> Network:
    if not config_file.is_file():
        raise MSMLError(
            f"a published MSML checkpoint needs its run's config.yaml, and {config_file} "
            "is missing. The weights alone do not say how the FM operators work."
        )
    config = model_from_published(read_yaml(config_file), str(config_file))
    if config.backbone not in (*DEPTHS, "lightcnn29"):
        raise MSMLError(f"{config_file} names '{config.backbone}', which is no published backbone.")
    branches = {
        "backbone": ("frb.", _IRESNET if config.backbone in DEPTHS else _LIGHTCNN),
        "masking": ("frb.", _MASKING),
        "segmentation": ("osb.", _SEGMENTATION),
    }

    def published_name(key: str) -> str:
        branch, _, rest = key.partition(".")
        prefix, rules = branches[branch]
        return prefix + _respell(rest, rules)

    used = {
        name: tensor
        for name, tensor in tensors.items()
        if not _TRAINING_ONLY.match(name)
        and (config.segmentation.enabled or not name.startswith("osb."))
    }
    network = assemble(lambda: Network(config), used, name_in_file=published_name)
    network.backbone.input_source = "assumed"
    return network


def _iresnet_name(tensors: Mapping[str, Tensor]) -> str:
    """The shallowest depth that has room for every block, so that missing ones are reported."""
    found = [re.match(r"layer([1-4])\.(\d{1,4})\.", name) for name in tensors]
    for name, blocks in DEPTHS.items():
        if all(int(match[2]) < blocks[int(match[1]) - 1] for match in found if match):
            return name
    return "iresnet200"


def _import_adaface(folder: Path, tensors: Mapping[str, Tensor], prefix: str) -> Network:
    """AdaFace, CVLface and TFace hold the same network, under different prefixes."""
    used = {name: tensor for name, tensor in tensors.items() if not name.startswith("head.")}
    if (bias := used.get(f"{prefix}output_layer.3.bias")) is not None:
        # Their last BN has neither weight nor bias, unless it was built with them.
        used.setdefault(f"{prefix}output_layer.4.weight", torch.ones(bias.numel()))
        used.setdefault(f"{prefix}output_layer.4.bias", torch.zeros(bias.numel()))
    is_adaface = prefix == "model."
    stated = None if is_adaface else _configured_order(folder)
    name = _adaface_name(used)
    rules = [*_adaface_rules(ADAFACE_DEPTHS[name]), ("^", prefix)]
    network = _import_backbone(name, rules, used, f"{prefix}output_layer.3.weight")
    backbone, order = network.backbone, stated or ("BGR" if is_adaface else "RGB")
    backbone.input = replace(backbone.input, channel_order=order)
    backbone.input_source = "metadata" if stated else "assumed"
    return Network(network.config, backbone).eval()


def _adaface_name(tensors: Mapping[str, Tensor]) -> str:
    """The shallowest depth that has room for every block, so that missing ones are reported."""
    found = (re.search(r"\bbody\.(\d{1,4})\.", name) for name in tensors)
    last = max((int(match[1]) for match in found if match), default=0)
    return next((name for name, blocks in ADAFACE_DEPTHS.items() if last < sum(blocks)), "ir101")


def _adaface_rules(blocks: tuple[int, ...]) -> Rules:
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
    """The channel order that CVLface's config files state, if they do."""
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


def _respell(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key
