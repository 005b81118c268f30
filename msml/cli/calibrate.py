"""msml-calibrate: give a model thresholds that keep a false-accept rate when faces are covered."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msml.cli._alignment import add_alignment_flags, load_reader
from msml.cli._common import (
    MODEL_HELP,
    add_json_flag,
    add_overwrite_flag,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._model import add_model_flags, load_recognizer, open_from_flags
from msml.printing import format_table

if TYPE_CHECKING:
    from msml.matching.calibration.calibrating import CalibrationReport
    from msml.metrics.intervals import Rate


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-calibrate",
        description="Cover and spoil the faces of known people, and save the model with thresholds "
        "that follow cover and quality, so that no larger a share of strangers gets in.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "people",
        type=Path,
        metavar="PEOPLE",
        help="a folder per person or a record set, of people whom the model was not trained on",
    )
    parser.add_argument(
        "output",
        type=Path,
        metavar="OUT",
        help="an .onnx file for an ONNX MODEL, else .safetensors",
    )
    parser.add_argument(
        "--far",
        type=float,
        default=1e-3,
        metavar="RATE",
        help="the share of pairs of strangers to accept (default: 1e-3)",
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="OCCLUDER",
        help="leave out surgical_mask, glasses, scarf, hand, object, worn_mask, sunglasses, worn, "
        "shapes or block; may be repeated",
    )
    parser.add_argument(
        "--cutouts", type=Path, metavar="DIR", help="also cover faces with these RGBA pictures"
    )
    parser.add_argument(
        "--limit",
        type=positive_int,
        metavar="N",
        help="use at most N people (default: 300, or twice as many as the rate needs)",
    )
    add_alignment_flags(parser)
    add_model_flags(parser)
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _calibrate, argv)


def _calibrate(args: argparse.Namespace) -> None:
    from msml.matching import calibrate, save_calibrated
    from msml.matching.calibration.people import people_needed
    from msml.matching.calibration.saving import check_output

    people_needed(args.far)
    model, reader = open_from_flags(args.model, args), load_reader(args)
    check_output(model, args.output, args.overwrite, args.backbone)
    people = reader.open(args.people)
    report = calibrate(
        load_recognizer(model, args),
        people,
        args.far,
        without=args.without,
        cutouts=args.cutouts,
        aligner=reader,
        limit=args.limit,
    )
    save_calibrated(model, args.output, report.calibration, overwrite=True)  # Checked above.
    if args.json:
        print_json({"output": str(args.output)} | _as_json(report))
    else:
        print(*_describe(report), f"Wrote {args.output}.", sep="\n")


def _as_json(report: CalibrationReport) -> dict[str, Any]:
    def plain(row: Any) -> Any:
        return (
            {key: plain(each) for key, each in row._asdict().items()}
            if hasattr(row, "_asdict")
            else row
        )

    return report.calibration.model_dump(exclude={"format_version", "cover", "quality", "tail"}) | {
        "follows_cover": report.calibration.cover is not None,
        "faces": report.faces,
        "conditions": list(map(plain, report.conditions)),
        "cost_of_cover": plain(report.cost_of_cover),
        "merged": report.merged,
        "left_out": report.left_out,
    }


def _describe(report: CalibrationReport) -> Iterator[str]:
    from msml.models.files.calibration import describe_rate

    calibration = report.calibration
    yield (
        f"Calibrated to {describe_rate(calibration.far)} on {report.faces:,} faces of "
        f"{calibration.people:,} people. The cosine threshold is {calibration.threshold:.3f} for "
        f"good faces, and follows quality{' and cover' if calibration.cover else ''}."
    )
    yield "Rates on these same people, with 95% intervals from resampling them:\n"
    per = 10 ** len(str(round(1 / calibration.far) - 1))
    header = ("Condition", "On", f"False accepts in {per:,}", "True accepts, %")
    rows = [
        (
            row.condition,
            ("", "one", "both")[row.faces_covered],
            _interval(row.false_accepts, per, 2),
            _interval(row.true_accepts, 100, 1),
            None if row.too_covered is None else f"{row.too_covered:.0%}",
            f"{row.too_poor:.0%}",
        )
        for row in report.conditions
    ]
    yield format_table((*header, "Too covered", "Too poor"), rows, text_columns=2) + "\n"
    cost, kept = report.cost_of_cover, report.conditions[0].true_accepts
    if cost:
        price = ""
        if cost.true_accepts and kept:
            price = (
                f", and accept {cost.true_accepts.value:.1%} of true pairs, not {kept.value:.1%}"
            )
        yield (
            "This model cannot see what is covered, so every face gets a threshold that holds "
            f"under cover. Bare faces alone would need {cost.bare_threshold:.3f}{price}. "
            "To win that back, harden the model with msml-harden, and calibrate the result."
        )


def _interval(rate: Rate | None, scale: int, digits: int) -> str | None:
    return rate and "{} ({} to {})".format(*(f"{scale * each:.{digits}f}" for each in rate))


if __name__ == "__main__":
    sys.exit(main())
