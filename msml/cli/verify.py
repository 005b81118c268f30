"""msml-verify: do two faces show the same person, and how much of each is covered?"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._common import (
    ESTIMATE_NOTE,
    MODEL_HELP,
    WEARING,
    Parser,
    add_json_flag,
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
from msml.terminal import printable

if TYPE_CHECKING:
    from msml.inference import Verification

logger = logging.getLogger("msml.cli.verify")

_SOURCES: dict[str | None, str] = {
    "given": " (as given)",
    "calibrated": " (calibrated)",
    "estimated": " (estimated)",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-verify",
        usage="%(prog)s MODEL A B [options]",
        description="Say whether two faces show the same person, and what is covered in each. "
        "The exit code is 0 for either answer.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("a", type=Path, metavar="A", help="an image of a face")
    parser.add_argument("b", type=Path, metavar="B", help="another one")
    add_threshold_flag(parser)
    add_alignment_flags(parser)
    add_model_flags(parser)
    add_json_flag(parser)
    return run_command(parser, _verify, argv)


def _verify(args: argparse.Namespace) -> None:
    reader, paths = load_reader(args), (args.a, args.b)
    inputs = reader.open(paths)
    if [source.size for source, _ in inputs.by_source()] != [1, 1]:
        raise MSMLError("A and B must be one image each. For many, see msml-identify.")
    model = load_recognizer(args.model, args, images=2)
    a, b = reader.read(inputs, model.crop_sizes).strictly()
    result = model.for_crops().verify(a.image, b.image, args.threshold)
    if args.json:
        print_json(asdict(result))
    else:
        print(_verdict(result), *map(printable, _describe_faces(result, paths)), sep="\n")
    if result.threshold_source == "estimated":
        logger.info("The threshold aims to accept 1 in 1,000 strangers. %s", ESTIMATE_NOTE)


def _verdict(result: Verification) -> str:
    similarity = f"cosine similarity {result.similarity:.3f}"
    if result.threshold is None:
        return (
            f"No verdict: {similarity}, and the model has no threshold, nor can one be estimated. "
            "Pass --threshold; msml-eval or msml-calibrate finds one."
        )
    answer = "Same person" if result.same else "Different people"
    if result.too_covered or result.too_poor:
        answer = "Too covered to tell" if result.too_covered else "Too poor to tell"
    source = _SOURCES.get(result.threshold_source, "")
    return f"{answer}: {similarity}, cosine threshold {result.threshold:.3f}{source}."


def _describe_faces(result: Verification, paths: Sequence[Path]) -> Iterator[str]:
    for side, path in enumerate(paths):
        line = f"{path}: quality {result.quality[side]:.2f}"
        if result.worn and result.worn[side] in WEARING:
            line += f", {WEARING[result.worn[side]]}"
        elif not (result.covered_parts and result.covered_parts[side]):
            line += ", bare"
        if result.covered and result.covered_parts:
            parts = ", ".join(result.covered_parts[side])
            line += f", {result.covered[side]:.0%} covered" + (f" ({parts})" if parts else "")
        reason = result.reasons[side]
        yield f"{line}. {reason.capitalize()}. Ask for another photo." if reason else line


if __name__ == "__main__":
    sys.exit(main())
