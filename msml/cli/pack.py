"""msml-pack: a folder per person to a record set."""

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
    parser.add_argument("folders", type=Path, metavar="FOLDERS", help="holds a folder per person")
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
    from msml.data.packing import pack_folders

    packed = pack_folders(args.folders, args.out, args.holdout)
    if args.json:
        print_json(asdict(packed))
        return
    print(f"{args.out / 'train.rec'}: {packed.images:,} images of {packed.classes:,} people")
    if packed.pairs:
        print(
            f"{args.out / 'pairs.bin'}: {packed.pairs:,} pairs "
            f"of {packed.held_out_people:,} other people"
        )


if __name__ == "__main__":
    raise SystemExit(main())
