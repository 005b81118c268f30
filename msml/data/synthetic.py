"""Made-up training sets: drawn people for the demo, and noise for measuring a machine."""

from functools import lru_cache

import numpy as np

from msml.config.run import SyntheticConfig
from msml.data.faces import FaceSet
from msml.drawn_people import draw_face
from msml.images import encode_jpeg

_NOISE_IMAGES = 64
_UNSEEN_PEOPLE = 100
_UNSEEN_PHOTOS = 4

_drawn_face = lru_cache(maxsize=4096)(draw_face)


class SyntheticSet(FaceSet):
    num_classes: int

    def __init__(self, config: SyntheticConfig) -> None:
        self.config = config
        self.num_classes = config.classes
        shape = (_NOISE_IMAGES * (config.kind == "noise"), config.size, config.size, 3)
        self._noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def __len__(self) -> int:
        return self.config.images

    def face(self, index: int) -> tuple[np.ndarray, int]:
        person = self.class_of(index)
        if self.config.kind == "noise":
            return self._noise[index % _NOISE_IMAGES], person
        return _drawn_face(person, index // self.num_classes, size=self.config.size), person

    def class_of(self, index: int) -> int:
        if self.config.kind == "noise":
            # Spread over all the classes, even where there are more of them than images.
            return index * self.num_classes // len(self)
        return index % self.num_classes

    def describe(self, index: int) -> str:
        return f"synthetic image {index}"

    def fingerprint(self) -> str:
        return self.config.model_dump_json()

    def unseen_pairs(self) -> tuple[list[bytes], list[bool]]:
        """Images and flags for a pair file, of drawn people who are not in this set."""
        photos = [
            [
                encode_jpeg(draw_face(self.num_classes + person, photo, size=self.config.size))
                for photo in range(_UNSEEN_PHOTOS)
            ]
            for person in range(_UNSEEN_PEOPLE)
        ]
        images = []
        for person, own in enumerate(photos):
            for photo, image in enumerate(own):
                images += [image, own[photo - 1], image, photos[person - 1 - photo][photo]]
        return images, [True, False] * (len(images) // 4)
