"""msml-identify: who is this, if anyone?"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._alignment import add_alignment_flags, load_aligner
from msml.cli._common import INPUT_HELP, MODEL_HELP, add_json_flag, print_json, run_command
from msml.cli._gallery import GALLERY_HELP, add_same_space_flag, counted, describe_risk
from msml.cli._model import add_model_flags, add_threshold_flag, load_recognizer
from msml.errors import MSMLError

if TYPE_CHECKING:
    from msml.matching import Match

logger = logging.getLogger("msml.cli.identify")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-identify",
        description="Name each face from a gallery of msml-enroll, or call it unknown. "
        "With --align, every face in a photo is named.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("gallery", type=Path, metavar="GALLERY", help=GALLERY_HELP)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="write copies with the names drawn on them"
    )
    add_threshold_flag(parser)
    add_same_space_flag(parser)
    add_alignment_flags(parser, every_face=True)
    add_model_flags(parser)
    add_json_flag(parser)
    return run_command(parser, _identify, argv)


def _identify(args: argparse.Namespace) -> None:
    from msml.data.inputs import open_inputs
    from msml.inference.photos.aligner import NoFaceError
    from msml.inference.photos.unaligned import warn_if_unaligned
    from msml.matching import Gallery
    from msml.matching.identifying import check_output_folder, identify_inputs

    inputs, aligner = open_inputs(args.inputs), load_aligner(args, default="all")
    if args.output:
        check_output_folder(args.output, args.inputs)
    if aligner is None:
        warn_if_unaligned(len(inputs), inputs.image, str(args.inputs[0]), detector=args.detector)
    model = load_recognizer(args.model, args)
    faces, unreadable = [], 0
    with Gallery(args.gallery, model, create=False, same_space=args.same_space) as gallery:
        if not len(gallery):
            logger.warning("%s holds no faces, so everyone is unknown.", args.gallery)
        results = identify_inputs(gallery, inputs, aligner, args.threshold, args.output)
        for file, matches in zip(inputs.paths, results, strict=True):
            if isinstance(matches, NoFaceError):
                logger.warning("No face found in %s.", file)
            elif isinstance(matches, MSMLError):
                logger.warning("%s", matches)
                unreadable += 1
            elif args.json:
                faces += [{"file": file} | asdict(match) for match in matches]
            else:
                print(*(_describe(file, match) for match in matches), sep="\n")
        logger.info("%s", describe_risk(gallery, args.threshold))
    if args.json:
        print_json(faces)
    if unreadable:
        raise MSMLError(f"{counted(unreadable, 'image')} could not be read, and got no answer.")


def _describe(file: str, match: Match) -> str:
    place = "" if match.box is None else " at {:.0f},{:.0f} {:.0f}×{:.0f}".format(*match.box)
    notes = []
    if match.similarity is not None:
        notes.append(f"cosine {match.similarity:.3f}, threshold {match.threshold:.3f}")
    if match.covered_parts:
        notes.append(f"covered: {', '.join(match.covered_parts)}")
    if match.too_covered:
        notes.append("too covered to tell")
    return f"{file}{place}: {match.name or 'unknown'}" + (f" ({'; '.join(notes)})" if notes else "")


if __name__ == "__main__":
    sys.exit(main())
