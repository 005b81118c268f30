"""A door camera: python examples/door_camera.py MODEL GALLERY VIDEO

VIDEO is a file, or a camera's number such as 0. It follows every face, and prints one line for
each visit, as soon as the visit's frames together name someone or else when it ends.
"""

import argparse
import sys
from collections.abc import Iterator

import cv2
import numpy as np

from msml import Gallery, MSMLError, Recognizer
from msml.inference import AlignedFace, Aligner, NoFaceError

LOOKS_PER_SECOND = 4
# Each decision is another chance for a stranger, so a visit gets only these, by its frames so far.
DECISIONS_AT = (3, 10)
STRANGERS_PER_VISIT = 0.01
MISSED_LOOKS_AFTER_A_VISIT = 2
# Below this cosine to the last frame, a face is someone else's.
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

    def __init__(
        self, gallery: Gallery, threshold: float | None, start: float, face: AlignedFace
    ) -> None:
        self.gallery, self.threshold, self.start = gallery, threshold, start
        self.usable: list[np.ndarray] = []
        self.embedding: np.ndarray | None = None
        self.last, self.looks_missed, self.is_answered = face, 0, False

    def likeness(self, face: AlignedFace, embedding: np.ndarray | None) -> float:
        """The cosine to this visitor. Where either face is too poor to tell, its place decides."""
        if embedding is not None and self.embedding is not None:
            return float(embedding @ self.embedding)
        is_near = np.hypot(*(face.centre - self.last.centre)) < self.last.size
        return SAME_VISITOR if is_near else -1

    def add(self, face: AlignedFace, embedding: np.ndarray | None) -> None:
        self.last, self.looks_missed = face, 0
        if embedding is not None:
            self.embedding = embedding
            self.usable = [*self.usable[-DECISIONS_AT[-1] :], face.image]
            if len(self.usable) in DECISIONS_AT:
                self.answer(is_final=len(self.usable) == DECISIONS_AT[-1])

    def answer(self, is_final: bool = True) -> None:
        if self.is_answered:
            return
        match = self.gallery.identify_together(self.usable or [self.last.image], self.threshold)
        if match.name or is_final:
            self.is_answered = True
            print(f"{self.start:.1f} s: {match.name or match.reason or 'unknown'}", flush=True)


def faces_in(
    picture: np.ndarray, aligner: Aligner, model: Recognizer
) -> dict[AlignedFace, np.ndarray | None]:
    """Each face with its embedding, or with None if it is too poor or too covered to judge."""
    try:
        faces = aligner.faces(picture)
    except NoFaceError:
        return {}
    crops, model = [face.image for face in faces], model.for_crops()
    reasons, _ = model.compare(crops, crops).reasons
    return {
        face: None if reason else embedding
        for face, embedding, reason in zip(faces, model.embed(crops), reasons, strict=True)
    }


def watch(gallery: Gallery, aligner: Aligner, source: str, threshold: float | None) -> None:
    visits: list[Visit] = []
    for seconds, picture in looks(source):
        faces = faces_in(picture, aligner, gallery.model)
        for visit in visits:
            visit.looks_missed += 1
        # The most alike go together first, and a visit gets one face of a frame.
        pairs = [(v.likeness(face, faces[face]), v, face) for v in visits for face in faces]
        for likeness, visit, face in sorted(pairs, key=lambda pair: -pair[0]):
            if likeness >= SAME_VISITOR and visit.looks_missed and face in faces:
                visit.add(face, faces.pop(face))
        for visit in [each for each in visits if each.looks_missed >= MISSED_LOOKS_AFTER_A_VISIT]:
            visit.answer()
            visits.remove(visit)
        for face, embedding in faces.items():
            visits.append(Visit(gallery, threshold, seconds, face))
            visits[-1].add(face, embedding)
    for visit in visits:
        visit.answer()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "gallery", "video"):
        parser.add_argument(name, metavar=name.upper())
    parser.add_argument("--threshold", type=float, help="a fixed cosine, in place of the gallery's")
    parser.add_argument("--detector", help="YuNet's ONNX file (default: downloaded)")
    parser.add_argument("--smallest-face", type=int, default=80, help="in pixels (default: 80)")
    args = parser.parse_args(argv)
    rate = None if args.threshold is not None else STRANGERS_PER_VISIT / len(DECISIONS_AT)
    try:
        model = Recognizer.load(args.model)
        aligner = Aligner(args.detector, "all", smallest_face=args.smallest_face)
        with Gallery(args.gallery, model, create=False, stranger_rate=rate) as gallery:
            gallery.identify([], args.threshold)  # A missing threshold should show now.
            watch(gallery, aligner, args.video, args.threshold)
    except MSMLError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
