"""Telling a checkpoint's maker from its keys, and reading those of MSML and InsightFace."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from msml.config import ModelConfig
from msml.config.published import model_from_published
from msml.config.reading import read_yaml
from msml.config.section import parse_section
from msml.errors import MSMLError
from msml.models.assembly import assemble
from msml.models.backbones.iresnet import DEPTHS
from msml.models.importers import names
from msml.models.importers.adaface import holds_adaface, import_adaface
from msml.models.importers.lightcnn import holds_lightcnn, import_lightcnn
from msml.models.network import Network

# The head, the teacher, the face decoder and the teacher's projection P2.
_TRAINING_ONLY = re.compile(r"classification\.|frb\.(peer|decoder|fm_ops\.\d\.conv2)\.")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


def import_checkpoint(file: Path, tensors: Mapping[str, Tensor]) -> Network:
    tensors = {_WRAPPER_PREFIXES.sub("", name): tensor for name, tensor in tensors.items()}
    parts = {name.partition(".")[0] for name in tensors}
    if holds_adaface(tensors):
        return import_adaface(file, tensors)
    if holds_lightcnn(tensors):
        return import_lightcnn(tensors)
    if parts & {"frb", "osb"}:
        return _import_published(file.with_name("config.yaml"), tensors)
    if parts & {"layer1", "layer2", "layer3", "layer4"} and any("prelu" in n for n in tensors):
        return _import_insightface(_iresnet_settings(tensors), names.IRESNET, tensors, "fc.weight")
    if "conv_sep" in parts or "layers.0.layers.0.weight" in tensors:
        settings: dict[str, object] = {"backbone": "mobilefacenet"}
        return _import_insightface(
            settings, names.MOBILEFACENET, tensors, "features.layers.2.weight"
        )
    raise MSMLError(
        f"its keys ({', '.join(list(tensors)[:3]) or 'none'}, ...) are not those of an MSML model, "
        "of InsightFace's IResNet or MobileFaceNet, of AdaFace's or CVLface's IResNet, or of "
        "LightCNN-29 v2. Export other networks to ONNX first."
    )


def _import_published(config_file: Path, tensors: Mapping[str, Tensor]) -> Network:
    if not config_file.is_file():
        raise MSMLError(
            f"a published MSML checkpoint needs its run's config.yaml, and {config_file} "
            "is missing. The weights alone do not say how the masking operators work."
        )
    config = model_from_published(read_yaml(config_file), str(config_file))
    if config.backbone not in (*DEPTHS, "lightcnn29"):
        raise MSMLError(f"{config_file} names '{config.backbone}', which is no published backbone.")
    branches = {
        "backbone": ("frb.", names.IRESNET if config.backbone in DEPTHS else names.LIGHTCNN),
        "masking": ("frb.", names.MASKING),
        "segmentation": ("osb.", names.SEGMENTATION),
    }

    def published_name(key: str) -> str:
        branch, _, rest = key.partition(".")
        prefix, rules = branches[branch]
        return prefix + names.respell(rest, rules)

    used = {
        name: tensor
        for name, tensor in tensors.items()
        if not _TRAINING_ONLY.match(name)
        and (config.segmentation.enabled or not name.startswith("osb."))
    }
    return assemble(lambda: Network(config), used, name_in_file=published_name)


def _iresnet_settings(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    """The shallowest standard depth that has room for every block, so that lost ones show."""
    found = [re.match(r"layer([1-4])\.(\d{1,4})\.", name) for name in tensors]
    for name, blocks in DEPTHS.items():
        if all(int(match[2]) < blocks[int(match[1]) - 1] for match in found if match):
            return {"backbone": name}
    return {"backbone": "iresnet200"}


def _import_insightface(
    settings: dict[str, object], rules: names.Rules, tensors: Mapping[str, Tensor], last_layer: str
) -> Network:
    if last_layer in tensors and tensors[last_layer].ndim == 2:
        settings = settings | {"embedding_size": len(tensors[last_layer])}
    config = parse_section(ModelConfig, settings | {"segmentation": {"enabled": False}}, last_layer)
    return assemble(
        lambda: Network(config),
        tensors,
        name_in_file=lambda key: names.respell(key.removeprefix("backbone."), rules),
    )
