"""What msml-enroll and msml-identify share."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from msml.matching import Gallery

GALLERY_HELP = "the gallery's file, such as people.db"


def add_same_space_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--same-space",
        action="store_true",
        help="accept a model or an embedding file that you know embeds like the gallery's model",
    )


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def describe_risk(gallery: Gallery, threshold: float | None) -> str:
    """The false matches per search that the gallery's size implies, as a sentence."""
    from msml.models.files.calibration import describe_rate

    faces, expected = counted(len(gallery), "face"), gallery.false_matches_per_search(threshold)
    if expected is None:
        return (
            f"A search compares with {faces}, so its false matches are {len(gallery):,} times the "
            "threshold's false-accept rate. That rate is known only for a calibrated threshold: "
            "see msml-calibrate."
        )
    risk = f"With {faces}, expect {float(f'{expected:.2g}'):g} false matches per search"
    if not expected:
        return f"{risk}."
    advice = " Calibrate to a lower --far to name fewer." if expected > 0.05 else ""
    return f"{risk}: up to {describe_rate(-math.expm1(-expected))} strangers get a name.{advice}"
