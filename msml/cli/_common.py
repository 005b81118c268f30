"""What all commands share: the parser, one clear message for a mistake, clean JSON, and wording."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import json
import logging
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msml.errors import MSMLError
from msml.plugins import needs_full_install
from msml.terminal import at_level, printable

if TYPE_CHECKING:
    from msml.matching import Gallery

MODEL_HELP = "a run folder, a weight file, a checkpoint, ONNX, a pack, or hf://OWNER/NAME[/FILE]"
INPUT_HELP = (
    "an image, a folder, a pattern in quotes, a .txt list of images, a record set or a .bin"
)
WEARING = {"sunglasses": "in sunglasses", "mask": "in a mask", "other": "partly covered"}
GALLERY_HELP = "the gallery's file, such as people.db"
ESTIMATE_NOTE = (
    "That is an estimate from synthetic faces: for the four recognisers that we measured, the "
    "true rate was up to about twice as high, and more for a minority in a gallery."
)


class Parser(argparse.ArgumentParser):
    """A command's parser, in which a flag's second mention cannot quietly overrule its first.

    A flag that is added as `"--x", "--no-x", nargs=0` gives True, False or None.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _StoreOnce)
        self._titled: dict[str, Any] = {}

    def group(self, title: str) -> Any:
        """The group of flags that `--help` lists under `title`, after the everyday flags."""
        if title not in self._titled:
            self._titled[title] = self.add_argument_group(title)
        return self._titled[title]


def run_command(
    parser: Parser,
    action: Callable[[argparse.Namespace], int | None],
    argv: Sequence[str] | None,
) -> int:
    """Parse `argv`, run `action` with log lines on standard error, and give the exit code."""
    if argv is None:
        # The process is ours. Collecting among the libraries' objects, while they load and at
        # exit, takes a tenth of a short command.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    shown = "show the versions of MSML and PyTorch"
    parser.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help=shown
    )
    args = parser.parse_args(argv)
    vars(args).pop("_given", None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot spell.
    logger = logging.getLogger("msml")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_AsText())
    logger.addHandler(handler)
    try:
        with at_level(logging.INFO, logger), needs_full_install():
            return action(args) or 0
    except MSMLError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
    print(f"{parser.prog}: error: {_as_text(message)}", file=sys.stderr)
    return 1


class _Version(argparse.Action):
    """Unlike argparse's own, it asks git only when it is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from msml.provenance import present_versions

        print(present_versions())
        parser.exit()


class _AsText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _as_text(super().format(record))


def _as_text(message: str) -> str:
    """Messages quote users' names, which may hold a terminal's escape codes."""
    return "\n".join(map(printable, message.split("\n")))


class _StoreOnce(argparse.Action):
    """Stores a flag's value. A second mention adds to a list, and must otherwise agree."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        given = vars(namespace).setdefault("_given", {})
        if self.dest in given and self.nargs in ("+", "*"):
            values = [*given[self.dest], *values]
        elif self.nargs == 0:
            values = option_string is not None and not option_string.startswith("--no-")
        if self.nargs not in ("+", "*") and given.get(self.dest, values) != values:
            raise argparse.ArgumentError(self, "given twice, with different values. Keep one.")
        given[self.dest] = values
        setattr(namespace, self.dest, values)


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that this command did not write"
    )


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value and nothing else")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def add_same_space_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--same-space",
        action="store_true",
        help="accept a model or an embedding file that you know embeds like the gallery's model",
    )


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def plain(row: Any) -> Any:
    """Named tuples, within each other too, as JSON objects."""
    if not hasattr(row, "_asdict"):
        return row
    return {key: plain(each) for key, each in row._asdict().items()}


def describe_risk(gallery: Gallery, threshold: float | None) -> str:
    """How many strangers a search of the gallery names, as a sentence."""
    from msml.models.files.calibration import describe_rate

    expected = gallery.false_matches_per_search(threshold)
    if expected is None:
        return (
            "Under a fixed threshold, more strangers get a name as the gallery grows. "
            "Without one, thresholds follow the gallery, and aim at 1 in 100."
        )
    if not expected:
        return "No face gets a name."
    words = f"Expect up to {describe_rate(min(expected, 1))} strangers to get a name."
    if gallery.threshold_source(threshold) == "estimated":
        words += f" {ESTIMATE_NOTE} msml-identify --score measures it on your own visitors."
    return words
