"""The published trainer's `config.yaml`, in our terms."""

from typing import Any, Literal

from pydantic import ConfigDict

from msml.config.model import ModelConfig
from msml.config.section import Section, parse_section

_HEADS = {"Softmax": "softmax", "AMArcFace": "arcface", "AMCosFace": "cosface"}


class _Peer(Section):
    model_config = ConfigDict(extra="ignore")
    use_ori: bool = False
    use_conv: bool = False
    mask_trans: Literal["conv", "invert"] = "conv"


class _Network(Section):
    model_config = ConfigDict(extra="ignore")
    frb_type: str
    use_osb: bool = True
    fm_layers: tuple[int, int, int, int] = (1, 1, 1, 1)
    fm_params: tuple[int, int, str, str] = (3, 2, "sigmoid", "mul")
    peer_params: _Peer = _Peer()


class _Training(_Network):
    dataset: Literal["ms1m-retinaface-t2", "webface"]
    fp16: bool = True
    batch_size: int = 256
    header_type: Literal["Softmax", "AMArcFace", "AMCosFace"] = "AMArcFace"
    header_params: tuple[float, float, float, float] = (64.0, 0.48, 0.0, 0.0)


def is_published(values: dict[str, Any]) -> bool:
    return "frb_type" in values


def model_from_published(values: dict[str, Any], source: str = "config.yaml") -> ModelConfig:
    published = parse_section(_Network, values, source)
    kernel, blocks, activation, combine = published.fm_params
    settings = {
        "backbone": "lightcnn29" if published.frb_type == "lightcnn" else published.frb_type,
        "segmentation": {"enabled": published.use_osb},
        "masking": {
            "stages": [stage for stage, used in enumerate(published.fm_layers, 1) if used],
            "kernel": kernel,
            "blocks": blocks,
            "activation": activation,
            "combine": combine,
            "guided": published.peer_params.use_ori,
            "guide_mask": published.peer_params.mask_trans,
            "guide_projection": published.peer_params.use_conv,
        },
    }
    return parse_section(ModelConfig, settings, source)


def translate_published(values: dict[str, Any], source: str) -> dict[str, Any]:
    """The same settings as a config of ours, on top of the recipe for its data set."""
    published = parse_section(_Training, values, source)
    recipe = "ms1m"
    if published.dataset == "webface":
        recipe = "webface-lightcnn" if published.frb_type == "lightcnn" else "webface"
    head = _HEADS[published.header_type]
    constants = dict(zip("smak", published.header_params, strict=True))
    return {
        "extends": recipe,
        "model": model_from_published(values, source).model_dump(exclude_unset=True),
        "head": {"kind": head, "options": {} if head == "softmax" else constants},
        "train": {
            "batch_size": published.batch_size,
            "precision": "auto" if published.fp16 else "float32",
        },
    }
