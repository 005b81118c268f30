"""What msml-enroll and msml-identify share."""

from __future__ import annotations

import argparse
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
    """How many strangers a search of the gallery names, as a sentence."""
    from msml.models.files.calibration import describe_rate

    expected = gallery.false_matches_per_search(threshold)
    if expected is None:
        return (
            "Under a fixed threshold, more strangers get a name as the gallery grows. "
            "A model from msml-calibrate keeps them at 1 in 100."
        )
    if not expected:
        return "No face gets a name."
    return f"Expect up to {describe_rate(min(expected, 1))} strangers to get a name."
