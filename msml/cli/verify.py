"""msml-verify: do two faces show the same person, and how much of each is covered?"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._alignment import add_alignment_flags, face_reader
from msml.cli._common import MODEL_HELP, add_json_flag, print_json, run_command
from msml.cli._model import add_model_flags, add_threshold_flag, load_recognizer

if TYPE_CHECKING:
    from msml.inference import Verification

_SOURCES: dict[str | None, str] = {
    "given": " (as given)",
    "calibrated": " (calibrated for what is covered)",
    "calibrated_for_bare": " (calibrated for bare faces)",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-verify",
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
    from msml.images import read_image

    paths, to_face = (args.a, args.b), face_reader(args)
    a, b = (to_face(read_image(path), str(path)) for path in paths)
    result = load_recognizer(args.model, args).verify(a, b, args.threshold)
    if args.json:
        print_json(asdict(result))
        return
    print(_verdict(result))
    if result.covered is None or result.covered_parts is None:
        return
    hopeless = result.too_covered_each or (False, False)
    for face in zip(paths, result.covered, result.covered_parts, hopeless, strict=True):
        print(_describe_cover(*face))


def _describe_cover(path: Path, share: float, parts: Sequence[str], too_covered: bool) -> str:
    line = f"{path}: {share:.0%} covered" + (f" ({', '.join(parts)})" if parts else "")
    return f"{line}. Too covered to tell: ask for another photo." if too_covered else line


def _verdict(result: Verification) -> str:
    similarity = f"cosine similarity {result.similarity:.3f}"
    if result.threshold is None:
        return (
            f"No verdict: {similarity}, and the model has no threshold. "
            "Pass --threshold; msml-eval or msml-calibrate finds one."
        )
    answer = "Same person" if result.same else "Different people"
    if result.too_covered and not result.same:
        answer = "Too covered to tell"
    source = _SOURCES.get(result.threshold_source, "")
    return f"{answer}: {similarity}, cosine threshold {result.threshold:.3f}{source}."


if __name__ == "__main__":
    sys.exit(main())
