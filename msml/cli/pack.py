"""msml-pack: one or more sets of any kind to a record set."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from msml.cli._common import Parser, add_json_flag, print_json, run_command
from msml.cli._flags import add_detector_flag, add_ignore_flag, load_reader, refuse_search_flags


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-pack",
        usage="%(prog)s SOURCE... OUT [options]",
        description="Pack aligned faces into train.rec, in InsightFace's layout, as they are. "
        "Several sets are joined, with their people kept apart.",
    )
    parser.add_argument(
        "sources",
        type=Path,
        nargs="+",
        metavar="SOURCE",
        help="a folder that holds a folder per person, a record set, OFRecord parts or WebDataset "
        "shards; or the parts or shards themselves",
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
    joining = parser.group("joining sets")
    joining.add_argument(
        "--same-people",
        action="store_true",
        help="a name or label means the same person in every set",
    )
    for flag, effect in (
        ("--leave-out", "leave out everyone in"),
        ("--join", "make one person of each row of"),
    ):
        joining.add_argument(
            flag,
            type=Path,
            action="append",
            default=[],
            metavar="LIST",
            help=f"{effect} this list of shared people, from msml-inspect; may be repeated",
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
    from msml.data.formats import FolderSet
    from msml.data.packing import pack_sets
    from msml.data.sources import open_sets
    from msml.inference.photos.framing import ANY_MODEL

    sets = open_sets(args.sources, args.people, args.ignore, args.same_people)
    folders = [each.faces for each in sets if isinstance(each.faces, FolderSet)]
    if not folders:
        refuse_search_flags(args, "on sets that are packed already")
    for faces in folders:
        advice = "Run msml-align first, or add --no-align to pack the images as they are."
        load_reader(args).require_crops(faces, ANY_MODEL, advice)
    any_size = args.align is False
    packed = pack_sets(
        sets, args.out, args.holdout, any_size, args.same_people, args.leave_out, args.join
    )
    if args.json:
        print_json(asdict(packed))
        return
    people = f"of {packed.classes:,} people" if packed.classes else "without labels"
    print(f"{args.out / 'train.rec'}: {packed.images:,} images {people}")
    if args.leave_out or args.join:
        print(f"People left out: {packed.left_out_people:,}. Joined: {packed.joined_people:,}.")
    if packed.pairs:
        print(
            f"{args.out / 'pairs.bin'}: {packed.pairs:,} pairs "
            f"of {packed.held_out_people:,} other people"
        )


if __name__ == "__main__":
    raise SystemExit(main())
