"""msml-embed: write the embeddings of many faces to one NumPy file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from msml.cli._common import (
    INPUT_HELP,
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    print_json,
    run_command,
)
from msml.cli._flags import add_alignment_flags, add_model_flags, load_reader, load_recognizer
from msml.errors import MSMLError
from msml.files import check_outside, check_replaceable, check_writable
from msml.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-embed",
        usage="%(prog)s MODEL INPUT... --output FILE.npz [options]",
        description="Write each face's unit-length embedding, name, path and person to one file.",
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
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _embed, argv)


def _embed(args: argparse.Namespace) -> None:
    from msml.image_files import why_not_read
    from msml.inference.embedding import embed_inputs

    _check_output(args.output, [Path(args.model), *args.inputs], args.overwrite)
    reader = load_reader(args)
    inputs = reader.open(args.inputs)
    skipped: dict[str, str] = {}
    result = embed_inputs(
        load_recognizer(args.model, args, len(inputs)),
        inputs,
        aligner=reader,
        flip=args.flip,
        skipped=skipped if args.skip_failed else None,
    )
    skipped |= {path: why_not_read(path) for path in inputs.unread}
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
        print(f"Left out: {printable(cause)}")
    print(f"Wrote {args.output}: embeddings of shape ({count}, {size}), and their names.")


def _check_output(output: Path, sources: list[Path], overwrite: bool) -> None:
    from msml.inference.embedding_file import is_embedding_file

    if output.suffix.lower() != ".npz" or output.is_dir():
        raise MSMLError(f"Cannot write {output}: name a file that ends in .npz.")
    check_outside(output, [source for source in sources if source.is_file()])
    check_replaceable(output, is_embedding_file, overwrite)
    check_writable(output)


if __name__ == "__main__":
    sys.exit(main())
