"""msml-inspect: describe and check a data set, a pair file or a model."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msml.cli._common import add_json_flag, print_json, run_command
from msml.errors import MSMLError

_PAIR_SUFFIXES = (".bin", ".txt", ".csv", ".tsv")
_MODEL_SUFFIXES = (".safetensors", ".pth", ".pt")
_MOST_LINES = 20


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-inspect",
        description="Describe a data set, a pair file or a model, and check every image. "
        "The exit code is 1 if any is damaged.",
    )
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="a record set, image folder, pair file or model"
    )
    parser.add_argument(
        "--unpack", type=Path, metavar="DIR", help="also write out the packed images, as they are"
    )
    add_json_flag(parser)
    return run_command(parser, _inspect, argv)


def _inspect(args: argparse.Namespace) -> None:
    report = _describe(args.path, args.unpack)
    if args.json:
        print_json(report)
    else:
        _print_fields(report)
    if report.get("damaged"):
        raise MSMLError(
            f"{len(report['damaged']):,} of the {report['images']:,} images in {args.path} "
            "cannot be used. Copy the data again, or pack it without them."
        )


def _describe(path: Path, unpack: Path | None) -> dict[str, Any]:
    from msml.data.inspection import inspect_faces, inspect_pairs
    from msml.data.pairs import load_pairs
    from msml.data.records import RecordSet
    from msml.data.sources import find_records, open_faces
    from msml.data.unpacking import unpack_pairs, unpack_records

    if not path.exists():
        raise MSMLError(f"{path} does not exist.")
    if (records_path := find_records(path)) is not None:
        records = RecordSet(records_path)
        unpacked = {"unpacked": unpack_records(records, unpack)} if unpack else {}
        return inspect_faces(records) | unpacked
    if path.is_file() and path.suffix.lower() in _PAIR_SUFFIXES:
        pairs = load_pairs(path)
        unpacked = {"unpacked": unpack_pairs(pairs, unpack)} if unpack else {}
        return inspect_pairs(pairs) | unpacked
    if unpack:
        raise MSMLError(f"--unpack needs a record set or a pair file, and {path} is neither.")
    # The models package loads torch, so a folder of nothing but images never reaches it.
    if path.is_file() or any(entry.suffix in _MODEL_SUFFIXES for entry in path.iterdir()):
        from msml.models.description import describe_model, looks_like_model

        if looks_like_model(path):
            return describe_model(path)
    if path.is_file():
        raise MSMLError(f"{path} is no record set (.rec), pair file (.bin, .txt) or model.")
    return inspect_faces(open_faces(path))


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
