"""The flags that commands share: those for a MODEL, and those for reading faces."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msml.cli._common import Parser, positive_int
from msml.errors import MSMLError
from msml.hub import is_hub_name

if TYPE_CHECKING:
    from msml.inference import Recognizer
    from msml.inference.photos.reader import FaceReader
    from msml.models.files.opened import Model, OpenedModel

_PHOTOS = "reading photos"
_DETECTION = "finding and aligning faces (for experts)"
_LOADING = "loading the model (for experts)"
_SEARCH_FLAGS = ("detector", "face", "smallest_face", "detector_score", "template", "realign")


def add_backbone_flag(parser: Parser) -> None:
    parser.group(_LOADING).add_argument(
        "--backbone",
        metavar="MODULE:CLASS",
        help="allow importing this backbone, for a model that was trained with your own",
    )
    parser.group(_LOADING).add_argument(
        "--trust",
        type=lambda names: [name.strip() for name in names.split(",")],
        action="extend",
        default=[],
        metavar="MODULE:CLASS,...",
        help="allow importing these parts of your own: FM operator, segmentation branch, backbone",
    )


def add_model_input_flag(parser: Parser) -> None:
    parser.group(_LOADING).add_argument(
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


def add_model_flags(parser: Parser, bfloat16: bool = True) -> None:
    """Add the flags that `open_from_flags` and, with `bfloat16`, `load_recognizer` read."""
    add_model_input_flag(parser)
    add_backbone_flag(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    if bfloat16:
        parser.group(_LOADING).add_argument(
            "--bfloat16",
            action="store_true",
            help="on a CPU that has bfloat16, use it, if it keeps a cosine of 0.999 with float32",
        )


def add_threshold_flag(parser: Parser) -> None:
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="the cosine above which two faces are one person (default: the model's own)",
    )


def open_from_flags(
    model: Model, args: argparse.Namespace, images: int | None = None
) -> OpenedModel:
    from msml.models.files.opened import OpenedModel, open_model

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
    """The model as the flags ask for it. `images`, the size of the job, guides its tuning."""
    from msml.inference import Recognizer

    opened = open_from_flags(model, args, None if args.bfloat16 else images)
    return Recognizer.load(opened, device=args.device, bfloat16=args.bfloat16)


def add_alignment_flags(parser: Parser, every_face: bool = False) -> None:
    """Add the flags that `load_reader` reads. With `every_face`, `--face` offers `all`."""
    parser.group(_PHOTOS).add_argument(
        "--align",
        "--no-align",
        nargs=0,
        help="align every image, or none (default: photos, and not crops)",
    )
    add_search_flags(parser, every_face)


def add_search_flags(parser: Parser, every_face: bool) -> None:
    choices = ["largest", "central"] + ["all"] * every_face
    parser.group(_PHOTOS).add_argument(
        "--face", choices=choices, help="which to take, of several in a photo"
    )
    parser.group(_DETECTION).add_argument(
        "--smallest-face",
        type=positive_int,
        metavar="PIXELS",
        help="the width of the smallest face to look for; a larger one is quicker",
    )
    parser.group(_DETECTION).add_argument(
        "--detector-score",
        type=float,
        metavar="SCORE",
        help="how sure the detector must be of a face, from 0.3 to 1 (default: 0.6)",
    )
    parser.group(_DETECTION).add_argument(
        "--template",
        choices=["scaled", "insightface"],
        help="insightface cuts crops of 128 pixels as InsightFace does (default: scaled)",
    )
    parser.group(_DETECTION).add_argument(
        "--realign",
        "--no-realign",
        nargs=0,
        help="put right the crops of covered faces, which mislead the detector (default: yes)",
    )
    add_detector_flag(parser)
    add_ignore_flag(parser)


def add_detector_flag(parser: Parser) -> None:
    parser.group(_DETECTION).add_argument(
        "--detector",
        type=Path,
        metavar="FILE",
        help="YuNet's ONNX file (default: downloaded on first use)",
    )


def add_ignore_flag(parser: Parser) -> None:
    parser.group(_PHOTOS).add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="pass over the files and folders that match, such as 'old*'; may be repeated",
    )


def load_reader(args: argparse.Namespace, default: str = "largest") -> FaceReader:
    """The reader that the flags ask for. `default` is the face to take without `--face`."""
    from msml.inference.photos.aligner import Aligner
    from msml.inference.photos.reader import FaceReader

    align = getattr(args, "align", None)
    if align is False:
        refuse_search_flags(args, "with --no-align")
    aligner = Aligner(**aligner_settings(args, default))
    return FaceReader(aligner, align, getattr(args, "ignore", ()))


def aligner_settings(args: argparse.Namespace, default: str = "largest") -> dict[str, Any]:
    """The keywords of `Aligner`, from whichever of their flags the command has."""
    flag = vars(args).get
    return {
        "detector": args.detector,
        "choose": flag("face") or default,
        "smallest_face": flag("smallest_face"),
        "detector_score": flag("detector_score"),
        "template": flag("template") or "scaled",
        "realign": flag("realign") is not False,
    }


def refuse_search_flags(args: argparse.Namespace, when: str, but: str = "") -> None:
    """Refuse the detector's flags, `but` one, in a use of the command that looks for no faces."""
    for flag in _SEARCH_FLAGS:
        if flag != but and getattr(args, flag, None) not in (None, False):
            raise MSMLError(f"--{flag.replace('_', '-')} has no effect {when}. Leave it out.")
