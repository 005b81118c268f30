"""msml-embed: write the embeddings of many faces to one NumPy file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from msml.cli._alignment import add_alignment_flags, face_reader
from msml.cli._common import INPUT_HELP, MODEL_HELP, add_json_flag, print_json, run_command
from msml.cli._model import add_model_flags, load_recognizer
from msml.errors import MSMLError
from msml.files import atomic_path

_FACES_PER_STEP = 256


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-embed",
        description="Write unit-length embeddings, as the arrays `embeddings` and `names`.",
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE.npz", help="where to write them"
    )
    parser.add_argument(
        "--flip",
        action="store_true",
        help="add each mirror image's embedding, as msml-verify and msml-eval do",
    )
    add_alignment_flags(parser)
    add_model_flags(parser)
    add_json_flag(parser)
    return run_command(parser, _embed, argv)


def _embed(args: argparse.Namespace) -> None:
    import numpy as np

    from msml.data.inputs import open_inputs
    from msml.progress import track

    output = args.output
    if output.suffix.lower() != ".npz" or output.is_dir():
        raise MSMLError(f"Cannot write {output}: name a file that ends in .npz.")
    sources = [path for path in (args.model, *args.inputs) if path.exists()]
    if output.exists() and any(map(output.samefile, sources)):
        raise MSMLError(f"{output} is one of the inputs. Choose another name.")
    inputs, to_face = open_inputs(args.inputs), face_reader(args)
    model = load_recognizer(args.model, args)
    embeddings = np.empty((len(inputs), model.embedding_size), np.float32)
    starts = range(0, len(inputs), _FACES_PER_STEP)
    # Opened first, so that an unwritable path shows before the long part.
    with atomic_path(output) as partial, partial.open("wb") as file:
        for start in track(starts, "Embedding", len(starts)):
            step = range(start, min(start + _FACES_PER_STEP, len(inputs)))
            faces = (to_face(inputs.image(index), inputs.names[index]) for index in step)
            embeddings[step.start : step.stop] = model.embed(faces, flip=args.flip)
        np.savez(file, embeddings=embeddings, names=np.array(list(inputs.names), dtype=str))
    count, size = embeddings.shape
    if args.json:
        print_json({"output": str(output), "images": count, "embedding_size": size})
    else:
        print(f"Wrote {output}: embeddings of shape ({count}, {size}), and their names.")


if __name__ == "__main__":
    sys.exit(main())
