"""Print the cost of each branch of a config's network."""

import argparse
import sys
from collections.abc import Sequence

from msml.cli._common import add_json_flag, print_json, run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="profile_flops.py", description=__doc__)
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
    return run_command(parser, _profile, argv)


def _profile(args: argparse.Namespace) -> None:
    from msml.config import load_config
    from msml.models import Network
    from msml.models.cost import count_cost

    config = load_config(args.config, args.set).model
    network = Network(config.model_copy(update={"pretrained": False}))
    cost = count_cost(network)
    if args.json:
        print_json(cost)
        return
    side = network.backbone.input.size
    print(f"{config.backbone}, for one face of {side}×{side}")
    print(f"{'branch':<14}{'multiply-accumulates':>22}{'parameters':>14}")
    for branch, macs in cost["macs"].items():
        print(f"{branch:<14}{macs / 1e9:>20.3f} G{cost['parameters'][branch]:>14,}")


if __name__ == "__main__":
    sys.exit(main())
