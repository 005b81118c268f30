"""msml-embed: write the embeddings of many faces to one NumPy file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from msml.cli._alignment import add_alignment_flags, load_aligner
from msml.cli._common import INPUT_HELP, MODEL_HELP, add_json_flag, print_json, run_command
from msml.cli._model import add_model_flags, load_recognizer
from msml.errors import MSMLError
from msml.files import check_writable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-embed",
        description="Write unit-length embeddings, as the arrays `embeddings` and `names`, with "
        "each face's path and person.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE.npz", help="where to write them"
    )
    parser.add_argument(
        "--flip",
        action="store_true",
        help="add each mirror image's embedding, as msml-verify and msml-eval do",
    )
    parser.add_argument(
        "--skip-failed",
        action="store_true",
        help="list the images that are unreadable or show no face, instead of stopping",
    )
    add_alignment_flags(parser, every_face=True)
    add_model_flags(parser)
    add_json_flag(parser)
    return run_command(parser, _embed, argv)


def _embed(args: argparse.Namespace) -> None:
    from msml.data.inputs import open_inputs
    from msml.inference.input_embedding import embed_inputs
    from msml.inference.photos.unaligned import warn_if_unaligned

    _check_output(args.output, [Path(args.model), *args.inputs])
    inputs, aligner = open_inputs(args.inputs), load_aligner(args)
    if aligner is None:
        source = str(args.inputs[0]) if len(args.inputs) == 1 else "The input"
        warn_if_unaligned(len(inputs), inputs.image, source, detector=args.detector)
    skipped: dict[str, str] = {}
    result = embed_inputs(
        load_recognizer(args.model, args),
        inputs,
        aligner=aligner,
        flip=args.flip,
        skipped=skipped if args.skip_failed else None,
    )
    result.save(args.output)
    count, size = result.embeddings.shape
    if args.json:
        print_json(
            {
                "output": str(args.output),
                "images": count,
                "embedding_size": size,
                "space": result.space,
                "skipped": skipped,
            }
        )
        return
    for cause in skipped.values():
        print(f"Left out: {cause}")
    print(f"Wrote {args.output}: embeddings of shape ({count}, {size}), and their names.")


def _check_output(output: Path, sources: list[Path]) -> None:
    if output.suffix.lower() != ".npz" or output.is_dir():
        raise MSMLError(f"Cannot write {output}: name a file that ends in .npz.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in sources):
        raise MSMLError(f"{output} is one of the inputs. Choose another name.")
    check_writable(output)


if __name__ == "__main__":
    sys.exit(main())
