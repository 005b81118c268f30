"""Print the cost of each branch of a config's network."""

import sys
from collections.abc import Sequence

from msml.cli._common import Parser, add_json_flag, run_command
from msml.cli.inspect import show_config


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="profile_flops.py", description=__doc__)
    parser.add_argument(
        "--config", default="ms1m", metavar="FILE", help="a YAML file or a recipe (default: ms1m)"
    )
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="change settings, as in model.backbone=iresnet50",
    )
    add_json_flag(parser)
    return run_command(parser, lambda args: show_config(args.config, args.set, args.json), argv)


if __name__ == "__main__":
    sys.exit(main())
