"""The flags of every command that takes a MODEL."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from msml.inference import Recognizer


def add_backbone_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backbone",
        metavar="MODULE:CLASS",
        help="allow importing this backbone, for a model that was trained with your own",
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_backbone_flag(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_threshold_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="the cosine above which two faces are one person (default: the model's own)",
    )


def load_recognizer(path: str | Path, args: argparse.Namespace) -> Recognizer:
    from msml.inference import Recognizer

    return Recognizer.load(path, device=args.device, backbone=args.backbone)
