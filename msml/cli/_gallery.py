"""What the commands that name people share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msml.matching import Gallery

GALLERY_HELP = "the gallery's file, such as people.db"
ESTIMATE_NOTE = (
    "That is an estimate from synthetic faces: for the four recognisers that we measured, the "
    "true rate was up to about twice as high, and more for a minority in a gallery."
)


def add_same_space_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--same-space",
        action="store_true",
        help="accept a model or an embedding file that you know embeds like the gallery's model",
    )


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def plain(row: Any) -> Any:
    """Named tuples, within each other too, as JSON objects."""
    if not hasattr(row, "_asdict"):
        return row
    return {key: plain(each) for key, each in row._asdict().items()}


def describe_risk(gallery: Gallery, threshold: float | None) -> str:
    """How many strangers a search of the gallery names, as a sentence."""
    from msml.models.files.calibration import describe_rate

    expected = gallery.false_matches_per_search(threshold)
    if expected is None:
        return (
            "Under a fixed threshold, more strangers get a name as the gallery grows. "
            "Without one, thresholds follow the gallery, and aim at 1 in 100."
        )
    if not expected:
        return "No face gets a name."
    words = f"Expect up to {describe_rate(min(expected, 1))} strangers to get a name."
    if gallery.threshold_source(threshold) == "estimated":
        words += f" {ESTIMATE_NOTE} msml-identify --score measures it on your own visitors."
    return words
