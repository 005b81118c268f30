"""msml-inspect: describe and check a data set, a pair file or a model."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msml.cli._common import add_json_flag, print_json, run_command
from msml.cli._model import add_model_flags, declared_input
from msml.errors import MSMLError
from msml.hub import is_hub_name

_MODEL_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".pth.tar", ".onnx")
_SENTENCES = ("input_fault", "input_scores", "best_model_input")
_MOST_LINES = 20


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-inspect",
        description="Describe a data set, a pair file or a model, and check every image. "
        "The exit code is 1 if any is damaged.",
    )
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a record set, image folder, OFRecord or WebDataset set, pair file or model",
    )
    parser.add_argument(
        "--unpack", type=Path, metavar="DIR", help="also write out the packed images, as they are"
    )
    parser.add_argument(
        "--pairs",
        type=Path,
        metavar="FILE",
        help="score each usual kind of model input on these aligned pairs, and name the best",
    )
    add_model_flags(parser, bfloat16=False)
    add_json_flag(parser)
    return run_command(parser, _inspect, argv)


def _inspect(args: argparse.Namespace) -> None:
    if not _is_model(args.path):
        if args.pairs or args.model_input:
            raise MSMLError(f"--pairs and --model-input need a model, and {args.path} is none.")
        from msml.data import inspect_data

        report = inspect_data(args.path, unpack=args.unpack)
    elif args.unpack:
        raise MSMLError(f"--unpack needs a record set or a pair file, and {args.path} is neither.")
    else:
        report = _describe_model(args)
    # With --pairs, the scores say the same, and better.
    fault = None if args.pairs else report.get("input_fault")
    if args.json:
        print_json(report)
    else:
        _print_fields({name: value for name, value in report.items() if name not in _SENTENCES})
        if args.pairs:
            _print_scores(report["input_scores"], report["model_input"])
    if fault:
        raise MSMLError(f"{args.path}: {fault}")
    if report.get("damaged"):
        raise MSMLError(
            f"{len(report['damaged']):,} of the {report['images']:,} images in {args.path} "
            "cannot be used. Copy the data again, or pack it without them."
        )


def _is_model(name: str) -> bool:
    if is_hub_name(name):
        return True
    path = Path(name)
    if not path.exists():
        raise MSMLError(f"{path} does not exist.")
    # The models package loads torch, so data sets and pair files never reach it.
    if not any(each.name.lower().endswith(_MODEL_SUFFIXES) for each in (path, *path.glob("*"))):
        return False
    from msml.data.formats import find_records
    from msml.models.files.formats import looks_like_model

    return looks_like_model(path) and find_records(path) is None


def _describe_model(args: argparse.Namespace) -> dict[str, Any]:
    from msml.models.description import describe_model
    from msml.models.files.formats import find_model_file

    file = find_model_file(args.path)
    settings = {"model_input": declared_input(args.path, args), "backbone": args.backbone}
    if args.pairs is None:
        return describe_model(file, **settings)
    from msml.data.pairs import load_pairs
    from msml.evaluation.model_inputs import rank_model_inputs

    pairs, report = load_pairs(args.pairs), describe_model(file, **settings)
    scores = rank_model_inputs(file, pairs, device=args.device, **settings)
    return report | {
        "best_model_input": scores[0].model_input,
        "input_scores": [score._asdict() for score in scores],
    }


def _print_scores(scores: list[dict[str, Any]], in_use: str) -> None:
    width = max(len(score["model_input"]) for score in scores)
    print(f"\n{'input':<{width}}  separation  accuracy")
    for score in scores:
        kind, separation, accuracy = score.values()
        print(
            f"{kind:<{width}}  {separation:10.2f}  {accuracy:8.1%}" + "  in use" * (kind == in_use)
        )
    best = scores[0]["model_input"]
    advice = "which is in use." if best == in_use else f"so pass --model-input {shlex.quote(best)}"
    print(f"\nPeople are told apart best with {best}, {advice}")


def _print_fields(fields: dict[str, Any], indent: str = "") -> None:
    for name, value in fields.items():
        label = f"{indent}{name.replace('_', ' ')}:"
        if isinstance(value, dict) and value:
            print(label)
            _print_fields(dict(list(value.items())[:_MOST_LINES]), indent + "  ")
        elif name == "damaged" and value:
            print(label, *value[:_MOST_LINES], sep=f"\n{indent}  ")
        else:
            print(label, _format(value))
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
