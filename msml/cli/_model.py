"""The flags of every command that takes a MODEL."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from msml.errors import MSMLError
from msml.hub import is_hub_name

if TYPE_CHECKING:
    from msml.inference import Recognizer
    from msml.models.files.opening import Model, OpenedModel


def add_backbone_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backbone",
        metavar="MODULE:CLASS",
        help="allow importing this backbone, for a model that was trained with your own",
    )
    parser.add_argument(
        "--trust",
        type=lambda names: [name.strip() for name in names.split(",")],
        action="extend",
        default=[],
        metavar="MODULE:CLASS,...",
        help="allow importing these parts of your own: FM operator, segmentation branch, backbone",
    )


def add_model_input_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model-input",
        action="append",
        default=[],
        metavar="KIND",
        help="what the model is fed, where its file does not say: insightface, raw, unit, "
        "imagenet, per-image or 'mean=M std=S', and perhaps bgr, as in unit,bgr. For one of "
        "several models, write MODEL=KIND",
    )


def declared_input(model: str | Path, args: argparse.Namespace) -> str | None:
    """What --model-input says about `model`, for the keyword `model_input`."""
    for_all, for_this = [], []
    for entry in args.model_input:
        name, _, kind = entry.partition("=")
        if not kind or re.search(r"(^|[\s,;+])(mean|std)\s*$", name, re.IGNORECASE):
            for_all.append(entry)
        elif not (is_hub_name(name) or Path(name).expanduser().exists()):
            raise MSMLError(f"--model-input {entry}: there is no model at {name}.")
        elif Path(name).expanduser().resolve() == Path(model).expanduser().resolve():
            for_this.append(kind)
    return " ".join(for_this or for_all) if for_this or for_all else None


def add_model_flags(parser: argparse.ArgumentParser, bfloat16: bool = True) -> None:
    """`bfloat16` is for a command that calls `load_recognizer`."""
    add_model_input_flag(parser)
    add_backbone_flag(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    if bfloat16:
        parser.add_argument(
            "--bfloat16",
            action="store_true",
            help="on a CPU that has bfloat16, use it, if it keeps a cosine of 0.999 with float32",
        )


def add_threshold_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="the cosine above which two faces are one person (default: the model's own)",
    )


def open_from_flags(
    model: Model, args: argparse.Namespace, images: int | None = None
) -> OpenedModel:
    from msml.models.files.opening import OpenedModel, open_model

    if isinstance(model, OpenedModel):
        return model
    return open_model(
        model,
        model_input=declared_input(model, args),
        backbone=args.backbone,
        trust=args.trust,
        images=images,
    )


def load_recognizer(
    model: Model, args: argparse.Namespace, images: int | None = None
) -> Recognizer:
    """`images` is `open_model`'s."""
    from msml.inference import Recognizer
    from msml.inference.runners import open_runner

    opened = open_from_flags(model, args, None if args.bfloat16 else images)
    return Recognizer(open_runner(opened, device=args.device, bfloat16=args.bfloat16))
