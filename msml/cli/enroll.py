"""msml-enroll: add people to a gallery, list them, remove them, or export their embeddings."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msml.cli._alignment import add_alignment_flags, load_aligner
from msml.cli._common import MODEL_HELP, add_json_flag, print_json, run_command
from msml.cli._gallery import GALLERY_HELP, add_same_space_flag, counted, describe_risk
from msml.cli._model import add_model_flags, add_threshold_flag, load_recognizer
from msml.errors import MSMLError

if TYPE_CHECKING:
    from msml.matching import Enrolment, Gallery


class _Parser(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Otherwise a flag between two of the optional paths would cut the later ones off.
        return self.parse_intermixed_args(args, namespace)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="msml-enroll",
        usage="%(prog)s MODEL GALLERY PEOPLE [options]\n"
        "       %(prog)s GALLERY (--list | --remove NAME | --export FILE.npz)",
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
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="list the people")
    instead.add_argument(
        "--remove", action="append", metavar="NAME", help="erase this person; may be repeated"
    )
    instead.add_argument(
        "--export", type=Path, metavar="FILE.npz", help="write the embeddings, as msml-embed does"
    )
    add_threshold_flag(parser)
    add_same_space_flag(parser)
    add_alignment_flags(parser)
    add_model_flags(parser)
    add_json_flag(parser)
    return run_command(parser, _run, argv)


def _run(args: argparse.Namespace) -> None:
    manages = args.list or args.remove or args.export
    if manages and len(args.paths) > 2:
        raise MSMLError("--list, --remove and --export take only GALLERY. Enrol in another call.")
    if not manages and len(args.paths) != 3:
        raise MSMLError(f"Give MODEL, GALLERY and PEOPLE, and not {len(args.paths)} paths.")
    if manages:
        _manage(args.paths[-1], args)
    else:
        _enroll(args.paths[0], args.paths[1], Path(args.paths[2]), args)


def _manage(path: str, args: argparse.Namespace) -> None:
    from msml.matching import Gallery

    result: Any
    with Gallery(path) as gallery:
        if args.remove:
            result = {"removed_faces": gallery.remove(*args.remove)}
            lines = [f"Removed {counted(result['removed_faces'], 'face')}.", _size(gallery)]
        elif args.export:
            result = {"output": str(args.export), "faces": gallery.export_embeddings(args.export)}
            lines = [f"Wrote {counted(result['faces'], 'face')} to {args.export}."]
        else:
            people = gallery.people().items()
            result = [{"name": name, "faces": faces} for name, faces in people]
            lines = [*(f"{name}: {counted(n, 'face')}" for name, n in people), _size(gallery)]
    if args.json:
        print_json(result)
    else:
        print(*lines, sep="\n")


def _enroll(model: str, path: str, people: Path, args: argparse.Namespace) -> None:
    from msml.data.inputs import open_inputs
    from msml.inference.embedding_file import Embeddings
    from msml.inference.photos.unaligned import warn_if_unaligned
    from msml.matching import Gallery

    embeddings = aligner = None
    if people.suffix.lower() == ".npz":
        if args.align or args.name:
            raise MSMLError(f"--align and --name are for images, and {people} holds embeddings.")
        embeddings = Embeddings.load(people)
    else:
        inputs, aligner = open_inputs([people]), load_aligner(args)
        if aligner is None:
            warn_if_unaligned(len(inputs), inputs.image, str(people), detector=args.detector)
    with Gallery(path, load_recognizer(model, args), same_space=args.same_space) as gallery:
        if embeddings is not None:
            report = gallery.import_embeddings(embeddings, threshold=args.threshold)
        else:
            report = gallery.enroll(
                people,
                name=args.name,
                aligner=aligner,
                threshold=args.threshold,
                on_added=None if args.json else _announce,
            )
        if report.skipped and not (report.added or report.already_there):
            raise MSMLError(f"None of the images in {people} could be enrolled.")
        if args.json:
            print_json(_as_json(report, gallery, args.threshold))
        else:
            print(
                _summary(report), _size(gallery), describe_risk(gallery, args.threshold), sep="\n"
            )


def _announce(added: Mapping[str, int]) -> None:
    print(
        *(f"Added {name}: {counted(n, 'face')}" for name, n in added.items()), sep="\n", flush=True
    )


def _summary(report: Enrolment) -> str:
    others = {
        "already there": report.already_there,
        "covered": len(report.covered),
        "like someone else": len(report.look_alikes),
        "skipped": len(report.skipped),
    }
    notes = "".join(f", {count:,} {what}" for what, count in others.items() if count)
    return f"{counted(report.added.total(), 'new face')}{notes}."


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
        "people": len(gallery.people()),
        "faces": len(gallery),
        "false_matches_per_search": gallery.false_matches_per_search(threshold),
    }


if __name__ == "__main__":
    sys.exit(main())
