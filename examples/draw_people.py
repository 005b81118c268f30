"""Draw made-up people to try calibration and galleries on: python examples/draw_people.py OUT

OUT/people is for calibrating, OUT/known for enrolling, and OUT/visitors for identifying.
"""

import sys
from pathlib import Path

import numpy as np

import masks
from msml.drawn_people import draw_face
from msml.images import write_image

KNOWN = ("Ada", "Bruno", "Chloé")
# Training draws the people of seed 0, so the model has seen none of these.
CALIBRATION_SEED, VISITOR_SEED = 1, 2
ENROLLED_PHOTOS = (0, 1, 2, 6, 7, 8)  # Visitors come as their photos 3 to 5.


def main(out: Path) -> None:
    for person in range(100):
        for photo in range(3):
            face = draw_face(person, photo, CALIBRATION_SEED)
            write_image(out / f"people/{person}/{photo}.png", face)
    rng = np.random.default_rng(0)
    for person, name in enumerate((*KNOWN, "stranger")):
        for photo in ENROLLED_PHOTOS if name in KNOWN else ():
            write_image(out / f"known/{name}/{photo}.png", draw_face(person, photo, VISITOR_SEED))
        for photo, (wearing, kind) in enumerate([("bare", "none"), ("masked", "surgical_mask")], 3):
            face, _ = masks.occluder(kind)(draw_face(person, photo, VISITOR_SEED), rng)
            write_image(out / f"visitors/{name}-{wearing}.png", face)
    hidden, _ = masks.occluder("block", share=0.7)(draw_face(0, 5, VISITOR_SEED), rng)
    write_image(out / f"visitors/{KNOWN[0]}-hidden.png", hidden)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
