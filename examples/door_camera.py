"""A door camera: python examples/door_camera.py MODEL GALLERY VIDEO

VIDEO is a file, or a camera's number such as 0. It follows the largest face, and prints one line
for each visit, as soon as the visit's frames together name someone or else when it ends.
"""

import argparse
import sys
from collections.abc import Iterator

import cv2
import numpy as np

from msml import Gallery, MSMLError, Recognizer
from msml.inference import Aligner, NoFaceError

LOOKS_PER_SECOND = 4
# Each decision is another chance for a stranger, so a visit gets only these, by its frames so far.
DECISIONS_AT = (3, 10)
STRANGERS_PER_VISIT = 0.01
EMPTY_LOOKS_AFTER_A_VISIT = 2
# Below this cosine to the last frame, someone else has stepped up.
SAME_VISITOR = 0.2


def looks(source: str) -> Iterator[tuple[float, np.ndarray]]:
    """A few RGB frames of each second, with their times."""
    video = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    if not video.isOpened():
        raise MSMLError(f"Cannot open the video or camera {source}.")
    rate, number = video.get(cv2.CAP_PROP_FPS) or 30, 0
    while video.grab():
        if number % max(1, round(rate / LOOKS_PER_SECOND)) == 0:
            yield number / rate, cv2.cvtColor(video.retrieve()[1], cv2.COLOR_BGR2RGB)
        number += 1
    video.release()


class Visit:
    """The aligned faces of one visitor, from a time in seconds."""

    def __init__(self, gallery: Gallery, threshold: float | None, start: float) -> None:
        self.gallery, self.threshold, self.start = gallery, threshold, start
        self.usable: list[np.ndarray] = []
        self.last: np.ndarray | None = None
        self.is_answered = False

    def takes(self, face: np.ndarray) -> bool:
        """Add a face, unless it is someone else's."""
        verdict = self.gallery.model.verify(face, self.usable[-1] if self.usable else face)
        if verdict.reasons[0] is None:
            if verdict.similarity < SAME_VISITOR:
                return False
            self.usable = [*self.usable[-DECISIONS_AT[-1] :], face]
            if len(self.usable) in DECISIONS_AT:
                self.answer(is_final=len(self.usable) == DECISIONS_AT[-1])
        self.last = face
        return True

    def answer(self, is_final: bool = True) -> None:
        if self.is_answered:
            return
        match = self.gallery.identify_together(self.usable or [self.last], self.threshold)
        if match.name or is_final:
            self.is_answered = True
            print(f"{self.start:.1f} s: {match.name or match.reason or 'unknown'}", flush=True)


def watch(gallery: Gallery, aligner: Aligner, source: str, threshold: float | None) -> None:
    visit, empty = None, 0
    for seconds, picture in looks(source):
        try:
            face, empty = aligner.faces(picture)[0].image, 0
        except NoFaceError:
            face, empty = None, empty + 1
        if visit and (
            empty >= EMPTY_LOOKS_AFTER_A_VISIT if face is None else not visit.takes(face)
        ):
            visit.answer()
            visit = None
        if visit is None and face is not None:
            visit = Visit(gallery, threshold, seconds)
            visit.takes(face)
    if visit:
        visit.answer()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "gallery", "video"):
        parser.add_argument(name, metavar=name.upper())
    parser.add_argument("--threshold", type=float, help="for a model without a calibration")
    parser.add_argument("--detector", help="YuNet's ONNX file (default: downloaded)")
    parser.add_argument("--smallest-face", type=int, default=80, help="in pixels (default: 80)")
    args = parser.parse_args(argv)
    rate = None if args.threshold is not None else STRANGERS_PER_VISIT / len(DECISIONS_AT)
    try:
        model = Recognizer.load(args.model)
        aligner = Aligner(args.detector, smallest_face=args.smallest_face)
        with Gallery(args.gallery, model, create=False, stranger_rate=rate) as gallery:
            gallery.identify([], args.threshold)  # A missing threshold should show now.
            watch(gallery, aligner, args.video, args.threshold)
    except MSMLError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
