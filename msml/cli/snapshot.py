"""msml-snapshot: pictures of what a model takes to be covered."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from msml.cli._alignment import add_alignment_flags, face_reader
from msml.cli._common import (
    INPUT_HELP,
    MODEL_HELP,
    add_json_flag,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._model import add_model_flags, load_recognizer
from msml.errors import MSMLError

# Taken in turn, so that even a few faces show every kind.
_KINDS = ("surgical_mask", "glasses", "hand", "scarf", "object", "polygon", "rectangle", "ellipse")
_LARGEST_SIDE = 512


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-snapshot",
        description="Write each face's predicted mask and overlay, and one contact sheet.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "--output", required=True, type=Path, metavar="DIR", help="where the pictures go"
    )
    parser.add_argument(
        "--occ", action="store_true", help="cover the faces first, and report the masks' IoU"
    )
    parser.add_argument(
        "--limit", type=positive_int, metavar="N", help="take N faces, spread over the input"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for --occ (default: 0)")
    add_alignment_flags(parser)
    add_json_flag(parser)
    add_model_flags(parser)
    return run_command(parser, _snapshot, argv)


def _snapshot(args: argparse.Namespace) -> None:
    import masks
    from msml.data.inputs import open_inputs
    from msml.evaluation.embedding import Occlusion, check_seed
    from msml.evaluation.snapshots import SnapshotWriter, spread
    from msml.images import resize
    from msml.progress import track

    check_seed(args.seed)
    inputs = open_inputs(args.inputs)
    _check_apart(args.output, args.inputs)
    model = load_recognizer(args.model, args)
    if not model.has_segmentation:
        raise MSMLError(
            f"{args.model} has no segmentation branch, so it predicts no masks. Add one with "
            "`msml-train --occ --config harden --init MODEL`; an ONNX file also needs "
            "`msml-export --mask`."
        )
    read = face_reader(args)
    occlusions = [Occlusion(masks.occluder(kind), args.seed) for kind in _KINDS]
    chosen = spread(len(inputs), args.limit or len(inputs))
    writer = SnapshotWriter(model, args.output, len(chosen))
    for number, position in enumerate(track(chosen, "Snapshots", len(chosen))):
        name, truth = inputs.names[position], None
        face = read(inputs.image(position), name)
        if max(face.shape) > _LARGEST_SIDE:
            face = resize(face, _LARGEST_SIDE)
        if args.occ:
            face, covered = occlusions[number % len(occlusions)].cover(face, position)
            truth = [covered]
        writer.add([face], [name], truth)
    writer.write_sheet()
    _report(args, len(chosen), writer.overlap.iou)


def _check_apart(output: Path, inputs: Sequence[Path]) -> None:
    from msml.data.sources import find_records

    for path in inputs:
        if output.resolve().is_relative_to(path.resolve()) and find_records(path) is None:
            raise MSMLError(
                f"{output} lies within the input {path}, where its pictures would be taken "
                "for faces. Give --output a folder outside it."
            )


def _report(args: argparse.Namespace, count: int, iou: float | None) -> None:
    sheet = args.output / "sheet.png"
    if args.json:
        print_json({"faces": count, "iou": iou, "sheet": str(sheet)})
        return
    print(f"Wrote snapshots of {count:,} face(s), and the contact sheet {sheet}.")
    if iou is not None:
        print(f"IoU of the covered class: {iou:.3f}")


if __name__ == "__main__":
    sys.exit(main())
