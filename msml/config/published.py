"""Reading the `config.yaml` of the paper's published trainer, as settings of ours."""

from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict

from msml.config.model import ModelConfig
from msml.config.section import Section, parse_section

_HEADS = {"Softmax": "softmax", "AMArcFace": "arcface", "AMCosFace": "cosface"}


class Departure(NamedTuple):
    """A warning about something in a published config that a run here does otherwise."""

    line: str
    unless_changed: tuple[str, Any] | None = None
    """A setting of ours and its value. The warning holds only while it has that value."""


_DEPARTURES = {
    "fp16": Departure(
        "fp16: the precision follows the device. Set train.precision=float16 to insist",
        ("train.precision", "auto"),
    ),
    "peer_params.use_ori": Departure(
        "peer_params.use_ori: the operators are guided, but no teacher runs, since the published "
        "one gives no gradient. Set distillation.teacher=ema for one that does",
        ("distillation.teacher", "none"),
    ),
    "peer_params.use_decoder": Departure(
        "peer_params.use_decoder: there is no face decoder, as the published one gets no gradient"
    ),
}
_SCRATCH_RATE = 0.1
_FROM_SCRATCH = Departure(
    "dataset: the published WebFace rates are for a trained backbone. Without --init, train.lr is "
    f"{_SCRATCH_RATE}, as for MS1MV3",
    ("train.lr", _SCRATCH_RATE),
)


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
    osb_type: Literal["unet"] = "unet"
    fp16: bool = True
    batch_size: int = 256
    header_type: Literal["Softmax", "AMArcFace", "AMCosFace"] = "AMArcFace"
    header_params: tuple[float, float, float, float] = (64.0, 0.48, 0.0, 0.0)


class Translation(NamedTuple):
    """A published config, as settings of ours."""

    recipe: str
    """The shipped recipe for its data set."""
    implied: dict[str, Any]
    """The settings in which the published trainer differs from that recipe, whatever the file
    says."""
    stated: dict[str, Any]
    departures: tuple[Departure, ...]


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


def translate_published(values: dict[str, Any], source: str, has_init: bool) -> Translation:
    published = parse_section(_Training, values, source)
    head = _HEADS[published.header_type]
    recipe, departures = "ms1m", _departures(values, published)
    implied: dict[str, Any] = {
        "model": {"dropout": 0},
        "distillation": {"teacher": "none"},
        "train": {"warmup_epochs": 0, "keep_best": False},
    }
    if published.dataset == "webface":
        recipe = "webface-lightcnn" if published.frb_type == "lightcnn" else "webface"
        # Only the two published WebFace runs are known to start from trained weights.
        is_known = recipe != "webface" or (published.frb_type, head) == ("iresnet50", "cosface")
        if not (is_known or has_init):
            implied["needs_init"], implied["train"]["lr"] = False, _SCRATCH_RATE
            departures.append(_FROM_SCRATCH)
    constants = dict(zip("smak", published.header_params, strict=True))
    stated = {
        "model": model_from_published(values, source).model_dump(exclude_unset=True),
        "head": {"kind": head, "options": {} if head == "softmax" else constants},
        "train": {
            "batch_size": published.batch_size,
            "precision": "auto" if published.fp16 else "float32",
        },
    }
    return Translation(recipe, implied, stated, tuple(departures))


def _departures(values: dict[str, Any], published: _Training) -> list[Departure]:
    peer = {f"peer_params.{key}": value for key, value in values.get("peer_params", {}).items()}
    given = values | peer | {"fp16": published.fp16}
    found = [departure for key, departure in _DEPARTURES.items() if given.get(key)]
    if any(published.fm_layers) and not published.use_osb:
        found.append(Departure("fm_layers: without use_osb, there are no masking operators"))
    if naming := [key for key in ("exp_id", "output_prefix") if key in given]:
        found.append(Departure(f"{', '.join(naming)}: --output names the run folder"))
    known = {*_Training.model_fields, *(f"peer_params.{key}" for key in _Peer.model_fields)}
    unknown = [key for key in given if key not in {*known, *naming, *_DEPARTURES}]
    return found + [Departure(f"{key!r:.60}: unknown, and not used") for key in unknown]
