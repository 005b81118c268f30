"""msml-enroll: add people to a gallery, and look after it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msml.cli._common import (
    GALLERY_HELP,
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    add_same_space_flag,
    counted,
    describe_risk,
    print_json,
    run_command,
)
from msml.cli._flags import (
    add_alignment_flags,
    add_model_flags,
    add_threshold_flag,
    load_reader,
    load_recognizer,
    refuse_search_flags,
)
from msml.errors import MSMLError
from msml.terminal import format_table, printable

if TYPE_CHECKING:
    from msml.matching import Enrolment, Gallery

_ACTIONS = ("list", "photos", "doubtful", "rename", "merge", "remove", "remove_photo", "export")


class _Parser(Parser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Otherwise a flag between two of the optional paths would cut the later ones off.
        return self.parse_intermixed_args(args, namespace)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="msml-enroll",
        usage="%(prog)s MODEL GALLERY PEOPLE [options]\n"
        "       %(prog)s [MODEL] GALLERY (--list | --doubtful | --remove NAME | ...)",
        description="Add people to a gallery file, which is made if need be. "
        "It holds embeddings, and never pictures.",
    )
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="MODEL GALLERY PEOPLE",
        help=f"MODEL is {MODEL_HELP}. GALLERY is {GALLERY_HELP}. PEOPLE is a folder with a folder "
        "for each person, a record set, or a file of msml-embed",
    )
    parser.add_argument("--name", help="PEOPLE is an image or a folder of this one person")
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="KIND",
        help="enrol the faces that would be left out as poor, covered, not_a_face, unlike or "
        "someone_else, or all of them; may be repeated",
    )
    instead = parser.add_argument_group("looking after a gallery").add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="list the people")
    instead.add_argument("--photos", metavar="NAME", help="list this person's faces")
    instead.add_argument(
        "--doubtful", action="store_true", help="list the faces that enrolment would leave out"
    )
    instead.add_argument("--rename", nargs=2, metavar=("OLD", "NEW"), help="rename a person")
    instead.add_argument(
        "--merge", nargs=2, metavar=("NAME", "INTO"), help="give one person's faces to another"
    )
    instead.add_argument(
        "--remove-photo",
        action="append",
        metavar="PHOTO",
        help="erase one face, by the id or file that --photos shows; may be repeated",
    )
    instead.add_argument(
        "--remove",
        action="append",
        metavar="NAME",
        help="erase this person or, as FOLDER/, everyone in a folder; may be repeated",
    )
    instead.add_argument(
        "--export", type=Path, metavar="FILE.npz", help="write the embeddings, as msml-embed does"
    )
    add_threshold_flag(parser)
    add_same_space_flag(parser)
    add_alignment_flags(parser)
    add_model_flags(parser)
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _run, argv)


def _run(args: argparse.Namespace) -> None:
    from msml.matching import Gallery

    action = next((name for name in _ACTIONS if getattr(args, name) not in (None, False)), None)
    if action is None:
        if len(args.paths) != 3:
            raise MSMLError(f"Give MODEL, GALLERY and PEOPLE, and not {len(args.paths)} paths.")
        return _enroll(args.paths[0], args.paths[1], Path(args.paths[2]), args)
    flag = f"--{action.replace('_', '-')}"
    if len(args.paths) > 2 or args.name or args.keep:
        raise MSMLError(f"{flag} takes only GALLERY. Enrol in another call.")
    refuse_search_flags(args, f"with {flag}")
    model = load_recognizer(args.paths[0], args) if args.doubtful and args.paths[1:] else None
    with Gallery(args.paths[-1], model, create=False, same_space=args.same_space) as gallery:
        result, lines = _look_after(gallery, args)
        if args.json:
            print_json(result)
        else:
            print(*lines, _size(gallery), sep="\n")


def _look_after(gallery: Gallery, args: argparse.Namespace) -> tuple[Any, list[str]]:
    """Do the action, and give its result as JSON values and as text."""
    if args.list:
        people = gallery.people().items()
        lines = [printable(f"{name}: {counted(faces, 'face')}") for name, faces in people]
        return [{"name": name, "faces": faces} for name, faces in people], lines
    if args.photos is not None:
        photos = gallery.photos(args.photos)
        rows = [(p.source, p.id, None if p.quality is None else f"{p.quality:.2f}") for p in photos]
        return [p._asdict() for p in photos], [format_table(("File", "Id", "Quality"), rows)]
    if args.doubtful:
        doubts = gallery.doubtful(args.threshold)
        lines = [printable(f"Id {photo.id}: {why.reason}") for photo, why in doubts]
        result = [photo._asdict() | why._asdict() for photo, why in doubts]
        return result, [*lines, f"{counted(len(doubts), 'doubtful face')}."]
    if args.export:
        count = gallery.export_embeddings(args.export, overwrite=args.overwrite)
        line = f"Wrote {counted(count, 'face')} to {args.export}."
        return {"output": str(args.export), "faces": count}, [line]
    if names := args.rename or args.merge:
        (gallery.rename if args.rename else gallery.merge)(*names)
        return {"old": names[0], "new": names[1]}, [printable("{} is now {}.".format(*names))]
    before = gallery.people()
    if args.remove:
        count = gallery.remove(*args.remove)
    else:
        count = gallery.remove_photo(*(int(p) if p.isdecimal() else p for p in args.remove_photo))
    lines = [
        printable(f"Erased {name}.") for name in sorted(before.keys() - gallery.people().keys())
    ]
    return {"removed_faces": count}, [*lines, f"Removed {counted(count, 'face')}."]


def _enroll(model: str, path: str, people: Path, args: argparse.Namespace) -> None:
    from msml.inference.embedding_file import Embeddings
    from msml.matching import Gallery

    is_import = people.suffix.lower() == ".npz"
    if is_import:
        refuse_search_flags(args, "with a file of embeddings")
        if args.align or args.name:
            raise MSMLError(f"--align and --name are for images, and {people} holds embeddings.")
    reader, checks = load_reader(args), {"threshold": args.threshold, "keep": args.keep}
    # Before the gallery is made, so that a mistyped PEOPLE leaves no file.
    given = Embeddings.load(people) if is_import else reader.open(people)
    recognizer = load_recognizer(model, args, 0 if isinstance(given, Embeddings) else len(given))
    with Gallery(path, recognizer, same_space=args.same_space) as gallery:
        if isinstance(given, Embeddings):
            report = gallery.import_embeddings(given, **checks)
        else:
            report = gallery.enroll(given, name=args.name, aligner=reader, face=args.face, **checks)
        if args.json:
            print_json(_as_json(report, gallery, args.threshold))
        else:
            risk = describe_risk(gallery, args.threshold)
            print(*_summary(report), _size(gallery), risk, sep="\n")
    if report.left_out and not (report.added or report.already_there):
        raise MSMLError(f"None of the images in {people} could be enrolled.")


def _summary(report: Enrolment) -> list[str]:
    from msml.matching.gallery.enrolment import OVERRULABLE

    others = {
        "already there": report.already_there,
        "covered": len(report.covered),
        "like someone else": len(report.look_alikes),
        "left out": len(report.left_out),
    }
    notes = "".join(f", {count:,} {what}" for what, count in others.items() if count)
    whose = f" of {counted(len(report.added), 'person', 'people')}" if report.added else ""
    lines = [f"{counted(report.added.total(), 'new face')}{whose}{notes}."]
    if kinds := [kind for kind in OVERRULABLE if any(e.kind == kind for e in report.left_out)]:
        lines.append(f"To enrol such faces all the same, add --keep {' --keep '.join(kinds)}.")
    return lines


def _size(gallery: Gallery) -> str:
    people = counted(len(gallery.people()), "person", "people")
    return f"{gallery.path} holds {counted(len(gallery), 'face')} of {people}."


def _as_json(report: Enrolment, gallery: Gallery, threshold: float | None) -> dict[str, Any]:
    return {
        "gallery": str(gallery.path),
        "added": report.added.total(),
        "already_there": report.already_there,
        "covered": [face._asdict() for face in report.covered],
        "look_alikes": [pair._asdict() for pair in report.look_alikes],
        "skipped": report.skipped,
        "left_out": [each._asdict() for each in report.left_out],
        "people": len(gallery.people()),
        "faces": len(gallery),
        "false_matches_per_search": gallery.false_matches_per_search(threshold),
        "threshold_source": gallery.threshold_source(threshold),
    }


if __name__ == "__main__":
    sys.exit(main())
