"""msml-pack: folders, OFRecord or WebDataset to a record set."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from msml.cli._common import add_json_flag, print_json, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-pack",
        description="Pack aligned faces into train.rec, in InsightFace's layout, as they are.",
    )
    parser.add_argument(
        "sources",
        type=Path,
        nargs="+",
        metavar="SOURCE",
        help="a folder that holds a folder per person, OFRecord parts or WebDataset shards; "
        "or the parts or shards themselves",
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for the record set")
    parser.add_argument(
        "--holdout",
        type=float,
        metavar="SHARE",
        help="leave out this share of the people, such as 0.1, and make pairs.bin from them",
    )
    add_json_flag(parser)
    return run_command(parser, _pack, argv)


def _pack(args: argparse.Namespace) -> None:
    from msml.data.packing import find_stream, pack
    from msml.data.sources import open_faces
    from msml.inference.photos.unaligned import warn_if_unaligned

    packed = pack(args.sources, args.out, args.holdout)
    if find_stream(args.sources) is None:
        faces = open_faces(args.out)
        warn_if_unaligned(
            len(faces), lambda i: faces.face(i)[0], str(args.sources[0]), "Run msml-align first."
        )
    if args.json:
        print_json(asdict(packed))
        return
    people = f"of {packed.classes:,} people" if packed.classes else "without labels"
    print(f"{args.out / 'train.rec'}: {packed.images:,} images {people}")
    if packed.pairs:
        print(
            f"{args.out / 'pairs.bin'}: {packed.pairs:,} pairs "
            f"of {packed.held_out_people:,} other people"
        )


if __name__ == "__main__":
    raise SystemExit(main())
