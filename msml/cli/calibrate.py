"""msml-calibrate: give a model thresholds that keep a false-accept rate when faces are covered."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from msml.cli._common import (
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    plain,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._flags import (
    add_alignment_flags,
    add_model_flags,
    load_reader,
    load_recognizer,
    open_from_flags,
)
from msml.terminal import format_table

if TYPE_CHECKING:
    from msml.matching.calibration.run import CalibrationReport

# The conditions that each printed row sums up. The rest are other covers, or poor pictures.
_ROWS = {
    "bare": "bare",
    "sunglasses": "sunglasses",
    "surgical_mask": "masks",
    "worn_mask": "masks",
    "real cover": "their own covers",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-calibrate",
        usage="%(prog)s MODEL PEOPLE OUT [options]",
        description="Measure how alike the model finds strangers, bare, covered and in poor "
        "pictures, and save it with thresholds that let in a chosen share of them.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "people",
        type=Path,
        metavar="PEOPLE",
        help="photos of many people whom the model was not trained on. Labels are not needed: a "
        "folder per person or a record set only adds the rates of true accepts",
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
        help="the false-accept rate: the share of impostor pairs to accept (default: 1e-3)",
    )
    experts = parser.group("the faces to calibrate on (for experts)")
    experts.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="OCCLUDER",
        help="leave out surgical_mask, glasses, scarf, hand, object, worn_mask, sunglasses, worn, "
        "shapes or block; may be repeated",
    )
    experts.add_argument(
        "--cutouts", type=Path, metavar="DIR", help="also cover faces with these RGBA pictures"
    )
    experts.add_argument(
        "--limit",
        type=positive_int,
        metavar="N",
        help="use at most N people (default: 300, or 1,000 photos without labels)",
    )
    add_alignment_flags(parser)
    add_model_flags(parser)
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _calibrate, argv)


def _calibrate(args: argparse.Namespace) -> None:
    from msml.matching import calibrate, save_calibrated
    from msml.matching.calibration.run import check_calibrated_output, people_needed

    people_needed(args.far)
    model, reader = open_from_flags(args.model, args), load_reader(args)
    check_calibrated_output(model, args.output, args.overwrite, args.backbone, args.trust)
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
    inner = {"format_version", "cover", "quality", "tail", "strangers"}
    return report.calibration.model_dump(exclude=inner) | {
        "follows_cover": True,
        "faces": report.faces,
        "conditions": list(map(plain, report.conditions)),
        "merged": report.merged,
        "left_out": report.left_out,
    }


def _describe(report: CalibrationReport) -> Iterator[str]:
    from msml.matching.calibration.fit import LARGE_BLOCK, is_occlusion
    from msml.models.files.calibration import describe_rate

    calibration, per = report.calibration, 10 ** len(str(round(1 / report.calibration.far) - 1))
    yield (
        f"Calibrated to {describe_rate(calibration.far)} on {report.faces:,} faces of "
        f"{calibration.people:,} people. The cosine threshold is near "
        f"{calibration.threshold:.3f}, and rises where both faces are covered, poor or young."
    )
    groups = defaultdict(list)
    for row in report.conditions:
        rest = "other covers" if is_occlusion(row.condition) else "poor pictures"
        if row.condition != LARGE_BLOCK:
            groups[_ROWS.get(row.condition, rest)].append(row)
    table = []
    for name, rows in groups.items():
        fewest = min(row.faces_covered for row in rows)
        own = [row.true_accepts for row in rows if row.faces_covered == fewest]
        table.append(
            (
                name,
                f"{per * max(row.false_accepts.value for row in rows):.1f}",
                f"{fmean(min(row.too_poor + (row.too_covered or 0), 1) for row in rows):.0%}",
                f"{fmean(each.value for each in own if each):.0%}" if any(own) else None,
            )
        )
    header = ("Faces", f"Strangers accepted in {per:,}", "Refused", "True accepts")
    has_labels = report.conditions[0].true_accepts is not None
    yield f"\n{format_table(header[: 3 + has_labels], [row[: 3 + has_labels] for row in table])}\n"
    yield "These are the same people's rates; for strangers, those of each row's worst condition."
    if has_labels:
        yield "A cover's true accepts are against a bare photo. If they are low, try msml-harden."
    else:
        yield "To see true accepts too, give a folder for each person, with two photos or more."


if __name__ == "__main__":
    sys.exit(main())
