"""What all commands share: one clear message for a mistake, and clean JSON."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from msml.errors import MSMLError
from msml.log_levels import at_level

MODEL_HELP = "a run folder, a weight file, a checkpoint, ONNX, a pack, or hf://OWNER/NAME[/FILE]"
INPUT_HELP = "an image, a folder of images, a record set or a .bin pair file"


def run_command(
    parser: argparse.ArgumentParser,
    action: Callable[[argparse.Namespace], int | None],
    argv: Sequence[str] | None,
) -> int:
    """Parse `argv`, run `action` with log lines on standard error, and give the exit code."""
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell.
    logger = logging.getLogger("msml")
    handler = logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    try:
        with at_level(logging.INFO, logger):
            return action(args) or 0
    except MSMLError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
    print(f"{parser.prog}: error: {message}", file=sys.stderr)
    return 1


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value and nothing else")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)
