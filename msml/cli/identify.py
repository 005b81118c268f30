"""msml-identify: who is this, if anyone?"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msml.cli._common import (
    GALLERY_HELP,
    INPUT_HELP,
    MODEL_HELP,
    WEARING,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    add_same_space_flag,
    counted,
    describe_risk,
    plain,
    print_json,
    run_command,
)
from msml.cli._flags import (
    add_alignment_flags,
    add_model_flags,
    add_threshold_flag,
    load_reader,
    load_recognizer,
)
from msml.errors import MSMLError
from msml.files import check_outside
from msml.terminal import printable

if TYPE_CHECKING:
    from msml.evaluation import VisitorScores
    from msml.inference.photos.reader import CropStream
    from msml.matching import Gallery, Match

logger = logging.getLogger("msml.cli.identify")

_VISITS_FOR_A_ROW = 20


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-identify",
        usage="%(prog)s MODEL GALLERY INPUT... [options]",
        description="Name every face from a gallery of msml-enroll, or call it unknown.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("gallery", type=Path, metavar="GALLERY", help=GALLERY_HELP)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="write copies with the names drawn on them or, with --score, a chart",
    )
    parser.add_argument(
        "--together", action="store_true", help="the images show one visitor: give one answer"
    )
    parser.add_argument(
        "--stranger-rate",
        type=float,
        metavar="RATE",
        help="the share of strangers who may get a name, or FPIR (default: 0.01)",
    )
    parser.add_argument(
        "--score",
        action="store_true",
        help="INPUT has a folder per visitor: give the shares of enrolled people and of strangers "
        "who get a name, at several stranger rates. --together takes three photos at a time",
    )
    add_threshold_flag(parser)
    add_same_space_flag(parser)
    add_alignment_flags(parser, every_face=True)
    add_model_flags(parser)
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, lambda args: (_score if args.score else _identify)(args), argv)


def _identify(args: argparse.Namespace) -> None:
    from msml.matching import Gallery

    if args.together and args.face == "all":
        raise MSMLError("--together takes one face from each image: the largest or the central.")
    reader = load_reader(args, default="largest" if args.together else "all")
    inputs, copies = reader.open(args.inputs), None
    if args.output:
        from msml.matching.gallery.labelled_copies import LabelledCopies

        check_outside(args.output, args.inputs)
        copies = LabelledCopies(args.output, inputs, args.overwrite)
    model = load_recognizer(args.model, args, len(inputs))
    options = {"same_space": args.same_space, "stranger_rate": args.stranger_rate}
    answers: list[dict[str, Any]] = []
    with Gallery(args.gallery, model, create=False, **options) as gallery:
        gallery.identify([], args.threshold)  # A missing threshold shows before the long part.
        if not len(gallery):
            logger.warning("%s holds no faces, so everyone is unknown.", args.gallery)
        reading = reader.read(inputs, model.crop_sizes, description="Identifying")
        for answer in (_together if args.together else _one_by_one)(gallery, reading, args):
            if args.json:
                answers += answer.objects
            else:
                print(*answer.lines, sep="\n")
            if copies:
                for row, shown in answer.drawn:
                    copies.write(row, shown)
        for each in reading.left_out:
            logger.warning("%s", each.reason)
        if copies and copies.numbers:
            logger.info("%s says whom the numbers in the pictures stand for.", copies.key)
        logger.info("%s", describe_risk(gallery, args.threshold))
    if args.json:
        print_json(answers)
    if unreadable := sum(each.kind == "unreadable" for each in reading.left_out):
        raise MSMLError(f"{counted(unreadable, 'image')} could not be read, and got no answer.")


def _score(args: argparse.Namespace) -> None:
    from msml.evaluation.visitors import RATES, chart_path, score_visitors
    from msml.matching import Gallery

    reader = load_reader(args)
    inputs = reader.open(args.inputs)
    if args.output:
        check_outside(args.output, args.inputs)
        chart_path(args.output, args.overwrite)
    model = load_recognizer(args.model, args, len(inputs))
    options = {"same_space": args.same_space, "stranger_rate": args.stranger_rate}
    with Gallery(args.gallery, model, create=False, **options) as gallery:
        scores = score_visitors(
            gallery,
            inputs,
            rates=[*RATES, args.stranger_rate] if args.stranger_rate else RATES,
            threshold=args.threshold,
            together=args.together,
            aligner=reader,
        )
    if args.json:
        print_json([plain(row) for row in scores.rows])
    else:
        print(_describe_scores(scores, args.stranger_rate))
    if args.output:
        logger.info("Wrote %s.", scores.write_chart(args.output, args.overwrite))


def _describe_scores(scores: VisitorScores, rate: float | None) -> str:
    """All visits at every rate, and at the rate in force each cover that has enough visits."""
    from msml.matching.gallery.gallery import STRANGER_RATE

    in_force = (rate or STRANGER_RATE, None)
    kinds = [row for row in scores.rows if row.worn != "all" and row.stranger_rate in in_force]
    few = [row for row in kinds if row.visits + row.strangers < _VISITS_FOR_A_ROW]
    rows = [row for row in scores.rows if row.worn == "all" or (row in kinds and row not in few)]
    text = f"{replace(scores, rows=rows)}\nIn brackets are 95% intervals. --json has every row."
    names = ", ".join(row.worn for row in few)
    return f"{text}\nToo few visits for a row of their own: {names}." if few else text


class _Answer(NamedTuple):
    """As JSON, as text, and as the matches to draw on each row of the inputs."""

    objects: list[dict[str, Any]]
    lines: list[str]
    drawn: list[tuple[int, list[Match]]]


def _one_by_one(
    gallery: Gallery, reading: CropStream, args: argparse.Namespace
) -> Iterator[_Answer]:
    """An answer for each image that shows any faces."""
    from msml.inference.embedding import examine_faces

    for step, seen in examine_faces(gallery.model, reading):
        found = iter(gallery.search(seen, args.threshold, photos=[face.row for face in step]))
        for (row, file), faces in groupby(step, lambda face: (face.row, face.path)):
            matches = [replace(next(found), box=face.box) for face in faces]
            objects = [{"file": file} | asdict(each) for each in matches if args.json]
            yield _Answer(objects, [_describe(file, each) for each in matches], [(row, matches)])


def _together(gallery: Gallery, reading: CropStream, args: argparse.Namespace) -> Iterator[_Answer]:
    """One answer for all the faces, if there are any."""
    from msml.inference.embedding import examine_faces
    from msml.inference.examination import Examination

    if not (steps := list(examine_faces(gallery.model, reading))):
        return
    faces = [face for step, _ in steps for face in step]
    frames = Examination.join(seen for _, seen in steps)
    match = gallery.identify_together(frames, args.threshold)
    files = [face.path for place, face in enumerate(faces) if place not in match.left_out]
    lines, left_out = [_describe(f"{counted(len(files), 'image')} together", match)], []
    shown: list[Match] = [match] * len(faces)
    alone = gallery.search(frames.take(list(match.left_out)), args.threshold)
    for (place, reason), own in zip(match.left_out.items(), alone, strict=True):
        shown[place] = replace(own, name=None, reason=reason)
        lines.append(_describe(faces[place].path, shown[place]))
        left_out.append({"file": faces[place].path, "reason": reason})
    answer = {"file": files[0], "files": files} | asdict(match) | {"left_out": left_out}
    drawn = [(f.row, [replace(each, box=f.box)]) for f, each in zip(faces, shown, strict=True)]
    yield _Answer([answer], lines, drawn)


def _describe(file: str, match: Match) -> str:
    place = "" if match.box is None else " at {:.0f},{:.0f} {:.0f}×{:.0f}".format(*match.box)
    notes = []
    if match.similarity is not None:
        notes.append(f"cosine {match.similarity:.3f}, threshold {match.threshold:.3f}")
    if match.worn in WEARING:
        notes.append(WEARING[match.worn])
    if match.covered_parts:
        notes.append(f"covered: {', '.join(match.covered_parts)}")
    if match.reason:
        notes.append(match.reason)
    details = f" ({'; '.join(notes)})" if notes else ""
    return printable(f"{file}{place}: {match.name or 'unknown'}{details}")


if __name__ == "__main__":
    sys.exit(main())
