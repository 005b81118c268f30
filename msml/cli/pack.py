"""msml-pack: folders, OFRecord or WebDataset to a record set."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from msml.cli._alignment import add_detector_flag, add_ignore_flag, load_reader, refuse_search_flags
from msml.cli._common import add_json_flag, print_json, run_command
from msml.errors import MSMLError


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
    parser.add_argument(
        "--people",
        choices=["top", "deepest"],
        help="which folders are people, where there are several levels",
    )
    parser.add_argument(
        "--same-people",
        action="store_true",
        help="a label means the same person in every series of parts or shards",
    )
    parser.add_argument(
        "--no-align",
        dest="align",
        action="store_false",
        default=None,
        help="pack the images as they are, even if they look like photos",
    )
    add_detector_flag(parser)
    add_ignore_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _pack, argv)


def _pack(args: argparse.Namespace) -> None:
    from msml.data.formats import find_stream
    from msml.data.packing import open_people, pack, pack_folders
    from msml.inference.photos.crops import ANY_MODEL

    if len(args.sources) > 1 or find_stream(args.sources) is not None:
        refuse_search_flags(args, "on parts or shards")
        packed = pack(
            args.sources,
            args.out,
            args.holdout,
            people=args.people,
            ignore=args.ignore,
            same_people=args.same_people,
        )
    elif args.same_people:
        raise MSMLError("--same-people is for parts or shards. Leave it out.")
    else:
        faces = open_people(args.sources[0].expanduser(), args.people, args.ignore)
        way_out = "Run msml-align first, or add --no-align to pack the images as they are."
        load_reader(args).require_crops(faces, ANY_MODEL, way_out)
        packed = pack_folders(faces, args.out, args.holdout, any_size=args.align is False)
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
