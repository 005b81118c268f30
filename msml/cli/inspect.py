"""msml-inspect: describe and check a data set, a pair file, a model or a config."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msml.cli._common import (
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    print_json,
    run_command,
)
from msml.cli._flags import (
    add_detector_flag,
    add_model_flags,
    declared_input,
    load_reader,
    load_recognizer,
    open_from_flags,
)
from msml.errors import MSMLError
from msml.files import check_writable, write_file
from msml.hub import is_hub_name
from msml.models.files.formats import looks_like_model
from msml.plugins import UntrustedBackboneError
from msml.terminal import format_table, printable

_CONFIG_SUFFIXES = (".yaml", ".yml")
_HARDENING = {
    "inside": "yes, with repairs between its layers",
    "around": "yes, but only with a re-aligner in front of it",
}
_INPUT_SOURCES = {
    "declared": "as declared",
    "metadata": "as the file states",
    "graph": "as its graph shows",
    "tested": "found by a test",
    "assumed": "assumed",
}
# What is printed of a model, where it is known. --json has the rest.
_MODEL_FIELDS = (
    *("file", "backbone", "own_parts", "input", "embedding_size", "embedding_space"),
    *("cosine_threshold", "calibrated_far", "segmentation", "can_be_hardened"),
    *("seed", "step", "trained_with", "written_with"),
)
_MOST_LINES = 20
# Inputs that are all but the same, such as `imagenet` and `per-image`, swap places by chance.
_AS_GOOD = 0.95


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-inspect",
        usage="%(prog)s PATH [options]",
        description="Describe a data set or a pair file, and check every image: the exit code is "
        "1 if any is damaged. Or describe a model or a config, with its cost. Or list the "
        "people whom a set shares with others.",
    )
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a record set, image folder, OFRecord or WebDataset set, pair file, model, "
        "config file or recipe",
    )
    parser.add_argument(
        "--unpack",
        type=Path,
        metavar="DIR",
        help="also write out the packed images, as they are; with --shared-with, a picture of "
        "each match",
    )
    parser.add_argument(
        "--pairs",
        type=Path,
        metavar="FILE",
        help="score each usual kind of model input on these aligned pairs, and name the best",
    )
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="change a config's settings, as in model.backbone=iresnet50",
    )
    shared = parser.add_argument_group("shared people").add_argument
    shared(
        "--shared-with",
        type=Path,
        nargs="+",
        metavar="OTHER",
        help="list the people of PATH who are in these sets or pair files too",
    )
    shared("--model", metavar="MODEL", help=f"what recognises them: {MODEL_HELP}")
    shared("--output", type=Path, metavar="LIST", help="write them as CSV, to review for msml-pack")
    shared(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="the similarity above which two people are one (default: from the impostor pairs)",
    )
    shared("--images", type=Path, metavar="DIR", help="where a pair list's files are")
    shared("--align", "--no-align", nargs=0, help="align every image, or none")
    add_detector_flag(parser)
    add_overwrite_flag(parser)
    add_model_flags(parser, bfloat16=False)
    add_json_flag(parser)
    return run_command(parser, _inspect, argv)


def _inspect(args: argparse.Namespace) -> None:
    if args.shared_with:
        _list_shared(args)
        return
    for flag in ("model", "output", "threshold", "images", "align", "detector"):
        if getattr(args, flag) is not None:
            raise MSMLError(f"--{flag} has no effect by itself. Add --shared-with OTHER.")
    kind = _kind_of(args.path)
    flags = {
        "--pairs": (args.pairs, "model"),
        "--model-input": (args.model_input, "model"),
        "--unpack": (args.unpack, "data set"),
        "--set": (args.set, "config"),
    }
    for flag, (value, needed) in flags.items():
        if value and kind != needed:
            raise MSMLError(f"{flag} needs a {needed}, and {args.path} is none.")
    if kind == "config":
        show_config(args.path, args.set, args.json)
    elif kind == "model":
        (print_json if args.json else _print_model)(_describe_model(args))
    else:
        _inspect_data(args)


def _inspect_data(args: argparse.Namespace) -> None:
    from msml.data import inspect_data

    report = inspect_data(args.path, unpack=args.unpack)
    (print_json if args.json else _print_fields)(report)
    if report.get("damaged"):
        raise MSMLError(
            f"{len(report['damaged']):,} of the {report['images']:,} images in {args.path} "
            "cannot be used. Copy the data again, or pack it without them."
        )


def _list_shared(args: argparse.Namespace) -> None:
    from msml.data.shared_people import SharedPerson
    from msml.matching import find_shared_people
    from msml.tables import as_csv

    if args.model is None or args.pairs or args.set:
        raise MSMLError("--shared-with needs --model MODEL, and takes neither --pairs nor --set.")
    if args.output:
        # An earlier list may hold hours of review.
        if args.output.is_file() and args.output.stat().st_size and not args.overwrite:
            raise MSMLError(f"{args.output} exists. Choose another name, or add --overwrite.")
        check_writable(args.output)
    args.bfloat16 = False
    model, reader = load_recognizer(args.model, args), load_reader(args)
    model.aligner, model.align = reader.aligner, reader.align
    found = find_shared_people(
        model,
        args.path,
        args.shared_with,
        threshold=args.threshold,
        images=args.images,
        pictures=args.unpack,
    )
    if args.output:
        write_file(args.output, as_csv(SharedPerson._fields, found.shared))
    if args.json:
        print_json({"people": found.people, "shared": [row._asdict() for row in found.shared]})
        return
    (own, count), *others = found.people.items()
    for other, theirs in others:
        rows = [row for row in found.shared if row.other_set == other]
        print(
            f"{len({row.person for row in rows}):,} of the {count:,} people in {printable(own)} "
            f"seem to be among the {theirs:,} in {printable(other)}."
        )
        shown = rows[:_MOST_LINES] if args.output else rows
        if cells := [(row.person, row.other_person, f"{row.similarity:.2f}") for row in shown]:
            print(format_table(["person", "other person", "similarity"], cells, 2), end="\n\n")
    if args.output and found.shared:
        print(
            f"{printable(args.output)} lists all {len(found.shared):,} matches, the least sure "
            "last. Delete the wrong ones, and give it to msml-pack with --leave-out or --join."
        )


def show_config(name: str, settings: Sequence[str], as_json: bool) -> None:
    """Print the cost of each branch of a config's network."""
    from msml.config import load_config
    from msml.models import Network
    from msml.models.cost import count_cost

    config = load_config(name, settings).model
    network = Network(config.model_copy(update={"pretrained": False}))
    cost, side = count_cost(network), network.backbone.input.size
    if as_json:
        print_json(cost)
    else:
        print(f"{printable(config.backbone)}, for one face of {side}×{side}")
        print(_cost_table(**cost))


def _kind_of(name: str) -> str:
    if is_hub_name(name):
        return "model"
    path = Path(name).expanduser()
    if not path.exists():
        from msml.config.loading import RECIPES

        if not (RECIPES / f"{name}.yaml").is_file():
            raise MSMLError(f"{path} does not exist.")
        return "config"
    if path.is_file() and path.suffix.lower() in _CONFIG_SUFFIXES:
        return "config"
    from msml.data.formats import find_records

    return "model" if looks_like_model(path) and find_records(path) is None else "data set"


def _describe_model(args: argparse.Namespace) -> dict[str, Any]:
    from msml.models.description import describe_model, describe_network_of

    try:
        model = open_from_flags(args.path, args)
    except UntrustedBackboneError:
        if args.pairs:
            raise
        return describe_model(args.path, model_input=declared_input(args.path, args))
    report = describe_model(model)
    if args.pairs is None:
        return report | describe_network_of(model)
    from msml.data import load_pairs
    from msml.evaluation import rank_model_inputs

    scores = rank_model_inputs(model, load_pairs(args.pairs), device=args.device)
    return report | {
        "best_model_input": scores[0].model_input,
        "input_scores": [score._asdict() for score in scores],
    }


def _print_model(report: dict[str, Any]) -> None:
    fields = report | {"cosine_threshold": _format(report["cosine_threshold"])}
    side = report["input_size"]
    fields["input"] = f"{side}×{report.get('input_width', side)}"
    if kind := report.get("model_input"):
        fields["input"] += f", '{kind}' pixels ({_INPUT_SOURCES[report['scaling_source']]})"
        if report["channel_order_source"] == "assumed" != report["scaling_source"]:
            fields["input"] += f", and {report['channel_order']} is assumed"
    if answer := report.get("hardening"):
        reason = f" ({report['hardening_reason']})" if "hardening_reason" in report else ""
        fields["can_be_hardened"] = _HARDENING.get(answer, answer) + reason
    _print_fields({name: fields[name] for name in _MODEL_FIELDS if fields.get(name) is not None})
    if "macs" in report:
        print("\n" + _cost_table(report["macs"], report["branch_parameters"]))
    if "input_scores" in report:
        _print_scores(report["input_scores"], report["model_input"])


def _cost_table(macs: dict[str, int], parameters: dict[str, int]) -> str:
    branches = [name for name in macs if macs[name] or parameters[name]]
    rows = [(name, f"{macs[name] / 1e9:.3f} G", f"{parameters[name]:,}") for name in branches]
    return format_table(["branch", "multiply-accumulates", "parameters"], rows)


def _print_scores(scores: list[dict[str, Any]], in_use: str) -> None:
    rows = [
        (kind, f"{separation:.2f}", f"{accuracy:.1%}", "in use" * (kind == in_use))
        for kind, separation, accuracy in map(dict.values, scores)
    ]
    print("\n" + format_table(["input", "separation", "accuracy", ""], rows))
    separations = {score["model_input"]: score["separation"] for score in scores}
    best = scores[0]["model_input"]
    if separations[in_use] >= _AS_GOOD * separations[best]:
        print(f"\nNo input tells people apart clearly better than {in_use}, which is in use.")
    else:
        advice = f"so pass --model-input {shlex.quote(best)}"
        print(f"\nPeople are told apart best with {best}, {advice}")


def _print_fields(fields: dict[str, Any], indent: str = "") -> None:
    for name, value in fields.items():
        label = f"{indent}{printable(name).replace('_', ' ')}:"
        if isinstance(value, dict) and value:
            print(label)
            _print_fields(dict(list(value.items())[:_MOST_LINES]), indent + "  ")
        elif name == "damaged" and value:
            print(label, *map(printable, value[:_MOST_LINES]), sep=f"\n{indent}  ")
        else:
            print(label, printable(_format(value)))
            continue
        if len(value) > _MOST_LINES:
            print(f"{indent}  and {len(value) - _MOST_LINES:,} more, which --json lists")


def _format(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return "none" if value is None else str(value)


if __name__ == "__main__":
    raise SystemExit(main())
