"""msml-calibrate: give a model thresholds that keep a false-accept rate when faces are covered."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msml.cli._alignment import add_alignment_flags, load_aligner
from msml.cli._common import MODEL_HELP, add_json_flag, positive_int, print_json, run_command
from msml.cli._model import add_model_flags, declared_input, load_recognizer

if TYPE_CHECKING:
    from msml.matching.calibrating import CalibrationReport
    from msml.matching.pairs import Rate


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-calibrate",
        description="Cover the faces of known people with drawn occluders, and save the model with "
        "thresholds that follow what is covered, so that the same share of strangers gets in.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "people",
        type=Path,
        metavar="PEOPLE",
        help="a folder per person or a record set: bare faces that the model was not trained on",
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
        help="leave out surgical_mask, glasses, scarf, hand, object, shapes or block; "
        "may be repeated",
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
    add_json_flag(parser)
    return run_command(parser, _calibrate, argv)


def _calibrate(args: argparse.Namespace) -> None:
    from msml.matching import calibrate, save_calibrated
    from msml.matching.saving import check_output

    check_output(args.model, args.output)
    report = calibrate(
        load_recognizer(args.model, args),
        args.people,
        args.far,
        without=args.without,
        cutouts=args.cutouts,
        aligner=load_aligner(args),
        limit=args.limit,
    )
    save_calibrated(
        args.model,
        args.output,
        report.calibration,
        backbone=args.backbone,
        model_input=declared_input(args.model, args),
    )
    if args.json:
        print_json({"output": str(args.output)} | _as_json(report))
    else:
        print(*_describe(report), f"Wrote {args.output}.", sep="\n")


def _as_json(report: CalibrationReport) -> dict[str, Any]:
    conditions = [
        row._asdict()
        | {"false_accepts": row.false_accepts._asdict()}
        | {"true_accepts": row.true_accepts and row.true_accepts._asdict()}
        for row in report.conditions
    ]
    return report.calibration.model_dump(exclude={"format_version", "cover"}) | {
        "follows_cover": report.calibration.cover is not None,
        "faces": report.faces,
        "conditions": conditions,
    }


def _describe(report: CalibrationReport) -> Iterator[str]:
    from msml.models.files.calibration import describe_rate

    calibration = report.calibration
    yield (
        f"Calibrated to {describe_rate(calibration.far)} on {report.faces:,} faces of "
        f"{calibration.people:,} people. The cosine threshold is {calibration.threshold:.3f}"
        + (" for bare faces, and follows what is covered." if calibration.cover else ".")
    )
    yield "Rates on these same people, with 95% intervals from resampling them:\n"
    per = 10 ** len(str(round(1 / calibration.far) - 1))
    line = "{:<15}{:<9}{:>26}{:>22}{:>13}".format
    yield line("Condition", "On", f"False accepts in {per:,}", "True accepts, %", "Too covered")
    for row in sorted(report.conditions, key=lambda row: row.faces_covered == 1):
        yield line(
            row.condition,
            ("", "one", "both")[row.faces_covered],
            _interval(row.false_accepts, per, 2),
            _interval(row.true_accepts, 100, 1),
            "-" if row.too_covered is None else f"{row.too_covered:.0%}",
        )
    yield ""


def _interval(rate: Rate | None, scale: int, digits: int) -> str:
    if rate is None:
        return "-"
    return "{} ({} to {})".format(*(f"{scale * each:.{digits}f}" for each in rate))


if __name__ == "__main__":
    sys.exit(main())
