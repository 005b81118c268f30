"""The one rule for what is a photo and what a crop: by size, and by where the face is.

The detector measures a sample's faces against the template. Where it has not been downloaded, a
comparison with the mean aligned face says whether it is needed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal, NamedTuple

import cv2
import numpy as np

from masks import TEMPLATE
from msml.assets import faces_of_nobody
from msml.data.faces import even_sample
from msml.drawn_people import draw_face
from msml.errors import MSMLError
from msml.images import resize
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.alignment import TEMPLATE_SIZE, align_face, similarity_transform
from msml.inference.photos.detector import FaceDetector
from msml.inference.photos.yunet import NoDetectorError
from msml.parallel import map_in_threads

Shape = tuple[int, int]
"""Height and width."""
SAMPLE = 32
"""So many images of a set decide for all of it."""
_DOUBLED = (2 * TEMPLATE_SIZE, 2 * TEMPLATE_SIZE)
_NARROW_CROPS = ((112, 96), (224, 192))
_FEW, _SMALLEST_PHOTO = 4, 80
_SMALL_FACE, _CLEAR_GAIN = 0.87, 0.26
_ALIGNED_BOX_HEIGHT = 100
_MARGIN = 24  # The detector places its points better with some room around the face.
_Company = Literal["crops", "photos"] | None
_GOOD_FIT = 0.45  # To the mean face. Most clean crops reach this, and hardly a photo does.
_SIDE, _PLAY = 56, 2
_TOP, _BOTTOM, _LEFT, _RIGHT = 16, 52, 10, 46
# At these sides a face of 140% down to 40% of the template's size fits the mean face.
_OTHER_SIDES = (40, 44, 70, 80, 92, 106, 122, 140)


@dataclass(frozen=True)
class CropSizes:
    """What counts as a crop of a model's size. The template's 112 × 112 always does."""

    sides: tuple[int, ...] = (TEMPLATE_SIZE,)
    """Of the squares that it takes. Other crops are resized to the first."""
    narrow: Shape | None = None
    """What the model sees, if that is only the middle columns."""

    def __contains__(self, shape: Shape) -> bool:
        height, width = shape
        return shape == self.narrow or (height == width and height in (*self.sides, TEMPLATE_SIZE))

    def is_surely_crop(self, shape: Shape) -> bool:
        """Whether it is of the model's size, or a square too small to be a whole photo."""
        return shape in self or shape[0] == shape[1] <= TEMPLATE_SIZE

    def squared(self, image: np.ndarray) -> np.ndarray:
        """The image as a square that is surely a crop. A narrow crop is widened, not stretched."""
        if any(missing := self.missing_columns(*image.shape[:2])):
            image = np.pad(image, [(0, 0), missing, (0, 0)], "edge")
        return image if self.is_surely_crop(shape_of(image)) else resize(image, self.sides[0])

    def missing_columns(self, height: int, width: int) -> tuple[int, int]:
        """The columns that a narrow model's crop lacks at the left and right of a square."""
        is_cropped = self.narrow and height * self.narrow[1] == width * self.narrow[0]
        spare = max(0, height - width) if is_cropped else 0
        return spare // 2, spare - spare // 2


ANY_MODEL = CropSizes((TEMPLATE_SIZE, 128, 224, *range(1, TEMPLATE_SIZE)), narrow=(112, 96))
"""For a job that has no model: the sizes that recognisers usually take."""


def shape_of(image: np.ndarray) -> Shape:
    return image.shape[0], image.shape[1]


class _Sampled(NamedTuple):
    """An image of the sample: its own shape, and its pixels as a square crop."""

    shape: Shape
    square: np.ndarray


@dataclass(frozen=True)
class Framing:
    """Which of some images are photos, for a model with these crop `sizes`."""

    sizes: CropSizes
    aligner: Aligner
    in_memory: bool = False
    """Whether a program hands them over, and not as files. It may have framed them itself."""
    photos: Mapping[Shape, bool] = field(default_factory=dict)
    """What a sample says of all the images of a shape. Others are tested one by one."""
    evidence: str | None = None
    """Why the sample holds photos."""
    company: _Company = None
    """What a few loose images are as a whole, which weighs in when each is tested."""

    @property
    def holds_only_crops(self) -> bool:
        """Whether the sample showed crops, and no photo."""
        return bool(self.photos) and not self.evidence

    def is_photo(self, image: np.ndarray) -> bool:
        """Whether to align an image. Raises `NoDetectorError` if only a detector could tell."""
        if (shape := shape_of(image)) in self.photos:
            return self.photos[shape]
        if self.in_memory and shape in _NARROW_CROPS:
            return False
        if not self._may_be_crop(shape) or (self.evidence and shape not in self.sizes):
            return True
        seen = self._seen(image)
        return not self._fits_well(seen) and self._why_photos([seen]) is not None

    def of_set(self, rows: Sequence[int], image: Callable[[int], np.ndarray]) -> "Framing":
        """The framing of a folder or a packed set, whose images were all made in one way."""
        own: list[_Sampled] = []
        others: list[_Sampled] = []
        for seen in self._sample_of(rows, image):
            if not self._may_be_crop(seen.shape):
                height, width = seen.shape
                return replace(self, evidence=f"it has a picture of {width}×{height} pixels")
            (own if seen.shape in self.sizes else others).append(seen)
        if others and (evidence := self._why_photos(others)):
            return replace(self, evidence=evidence)
        evidence = self._why_photos(own) if own else None
        shapes = [seen.shape for seen in own + others] + [(side, side) for side in self.sizes.sides]
        return replace(self, photos=dict.fromkeys(shapes, bool(evidence)), evidence=evidence)

    def of_loose(self, rows: Sequence[int], image: Callable[[int], np.ndarray]) -> "Framing":
        """The framing of single files, or of a program's pictures.

        Several say more than one does, so those of the first one's shape are tested together.
        """
        sample = self._sample_of(rows, image)
        first = next(sample, None) if len(rows) > 1 else None
        if first is None or not self._may_be_crop(first.shape):
            return self
        alike = [first, *(each for each in sample if each.shape == first.shape)]
        if len(rows) > SAMPLE:
            evidence = self._why_photos(alike)
            return replace(self, photos={first.shape: bool(evidence)}, evidence=evidence)
        doubtful = [seen for seen in alike if not self._fits_well(seen)]
        if not doubtful:
            return replace(self, photos={first.shape: False})
        evidence, are_few = self._why_photos(doubtful), len(alike) <= _FEW
        if not evidence and not are_few:
            return replace(self, company="crops")
        # To align only one of two photos that are framed alike is worse than to align neither.
        if not evidence and not any(self._why_photos([seen]) for seen in doubtful):
            return replace(self, photos={first.shape: False})
        if are_few or 4 * len(doubtful) <= 3 * len(alike):  # Some may be crops.
            return replace(self, company="photos")
        return replace(self, photos={first.shape: True}, evidence=evidence)

    def _sample_of(
        self, rows: Sequence[int], image: Callable[[int], np.ndarray]
    ) -> Iterator[_Sampled]:
        """Images from the first to the last, read on demand. Unreadable ones are passed over."""
        for at in even_sample(len(rows), SAMPLE):
            with suppress(MSMLError):
                yield self._seen(image(rows[at]))

    def _seen(self, image: np.ndarray) -> _Sampled:
        return _Sampled(shape_of(image), self.sizes.squared(image))

    def _may_be_crop(self, shape: Shape) -> bool:
        return shape[0] == shape[1] or shape in self.sizes

    def _is_usual(self, shape: Shape) -> bool:
        """Whether crops often have this shape, so that they should need no detector."""
        return self.sizes.is_surely_crop(shape) or shape == _DOUBLED

    def _fits_well(self, seen: _Sampled) -> bool:
        return self._is_usual(seen.shape) and _fit_in_place([seen.square]) >= _GOOD_FIT

    def _why_photos(self, sample: list[_Sampled]) -> str | None:
        """Why these are no crops. Either all or none of them are of the model's sizes."""
        shapes, images = {seen.shape for seen in sample}, [seen.square for seen in sample]
        height, width = largest = max(shapes)
        is_usual = largest in self.sizes or (len(shapes) == 1 and self._is_usual(largest))
        detector = self._detector_for_usual(images, largest) if is_usual else self.aligner.detector
        if detector is None:
            return None
        measure = partial(_measure_all, detector=detector, company=self.company)
        if largest in self.sizes:
            misfits = [
                _off_template(measure(each), doubt=1) for each in _on_either_template(images)
            ]
            return misfits[0] if all(misfits) else None
        faces = measure(images)
        if not is_usual and 2 * len(faces) < len(images):
            return f"its pictures of {width}×{height} pixels are not filled by a face"
        # Aligning a crop again costs little, and scoring a photo costs everything.
        return _off_template(faces, doubt=0.25 if is_usual or len(faces) >= SAMPLE // 4 else 0)

    def _detector_for_usual(self, images: list[np.ndarray], shape: Shape) -> FaceDetector | None:
        """The detector for images of a usual crop size, or None to take them as crops.

        It is downloaded only if the mean face raises a doubt, so that crops need no network.
        """
        detector = self.aligner.detector_at_hand()
        if detector or self.company == "crops" or shape[0] < _SMALLEST_PHOTO:
            return detector
        elsewhere, chance = _fit_elsewhere(images), len(images) ** -0.5
        lead = elsewhere - max(map(_fit_in_place, _on_either_template(images)))
        if lead < 0.04 or elsewhere < 0.45 - 0.2 * chance:
            return None
        try:
            return self.aligner.detector
        except NoDetectorError as error:
            # A covered face or a profile raises such a doubt too, but never this much of it.
            if elsewhere >= 0.5 and lead > 0.04 + 0.35 * chance and not self.in_memory:
                raise
            self.aligner.warn_once(
                f"Images of {shape[1]}×{shape[0]} pixels are taken as aligned crops, "
                "though some may be photos, whose results would be wrong. If they are crops, say "
                f"so with --no-align, or model.align = False. {error}"
            )
        return None


def _on_either_template(images: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """The images and, if they may be on InsightFace's template, their part that is on ours."""
    yield images
    if len(images[0]) % 128 == 0:
        yield [resize(image, 128)[:TEMPLATE_SIZE, 8:-8] for image in images]


def _measure_all(
    images: list[np.ndarray], detector: FaceDetector, company: _Company
) -> list[tuple[float, ...]]:
    each = map_in_threads if len(images) > SAMPLE // 4 else map
    measures = each(partial(_measure, detector=detector, company=company), images)
    return [face for face in measures if face]


def _measure(
    image: np.ndarray, detector: FaceDetector, company: _Company
) -> tuple[float, ...] | None:
    """The face's size as a share of the template's, its distance from there, and its tilt.

    Last comes what aligning would gain. The detector finds covered faces and profiles too small
    as well, but those fit the mean face no better for being aligned again.
    """
    image = resize(image, TEMPLATE_SIZE)
    view = cv2.copyMakeBorder(image, *(_MARGIN,) * 4, cv2.BORDER_CONSTANT)
    face = max(detector.glance(view), key=lambda face: face.size, default=None)
    if face is None:
        return None
    # The points of a profile lie close together, but its box is as high as ever.
    spread = np.sqrt(face.points.var(axis=0).sum() / TEMPLATE.var(axis=0).sum())
    shift = face.points.mean(axis=0) - _MARGIN - TEMPLATE.mean(axis=0)
    size = np.sqrt(spread * face.box[3] / _ALIGNED_BOX_HEIGHT)
    cosine, sine = similarity_transform(face.points)[:, 0]
    gain = 0.0
    if size < _SMALL_FACE and company == "photos":
        gain = 1.0
    elif size < _SMALL_FACE and company is None:
        gain = _fit_in_place([align_face(image, face.points - _MARGIN)]) - _fit_in_place([image])
        gain += 2 * (_SMALL_FACE - size)
    return size, np.hypot(*shift), abs(np.degrees(np.arctan2(sine, cosine))), gain


def _off_template(faces: list[tuple[float, ...]], doubt: float) -> str | None:
    """Why faces with these measures are not on the template, or None if they are.

    `doubt`, from 0 to 1, is how far the limits widen for a small sample.
    """
    if not faces:
        return None
    # Aligned sets have median sizes of 0.9 to 1 and shifts of 2 to 6, masks and profiles included.
    # Single faces stray much further.
    noise = doubt / np.sqrt(len(faces))
    size, shift, tilt, gain = np.median(faces, axis=0)
    if not _SMALL_FACE - 0.2 * noise < size < 1.2 + 0.4 * noise or gain > _CLEAR_GAIN:
        return f"the faces are {size:.0%} of the template's size"
    if shift > 6 + 32 * noise:
        return f"the faces lie {shift / TEMPLATE_SIZE:.0%} of the image from the template's place"
    if doubt < 1 and tilt > 8 + 20 * noise:
        return f"the faces are tilted by {tilt:.0f}°"
    small = sum(face[0] < 0.72 for face in faces)
    if small >= max(4, len(faces) / 5):
        return f"{small} of {len(faces)} faces are far smaller than the template"
    return None


def _fit_in_place(images: Sequence[np.ndarray]) -> float:
    """The correlation of their mean edges with the mean aligned face's, from −1 to 1."""
    edges = _mean_edges(images, _SIDE)
    around = edges[_TOP - _PLAY : _BOTTOM + _PLAY, _LEFT - _PLAY : _RIGHT + _PLAY]
    fit = _fits(around, _mean_face()).max()
    return float(fit if fit >= _GOOD_FIT else max(fit, _fits(around, _mean_face(drawn=True)).max()))


def _fit_elsewhere(images: Sequence[np.ndarray]) -> float:
    """The same for a face of any other size or place."""
    moved = _fits(_mean_edges(images, _SIDE), _mean_face())
    moved[_TOP - 2 * _PLAY : _TOP + 2 * _PLAY + 1, _LEFT - 2 * _PLAY : _LEFT + 2 * _PLAY + 1] = -1
    resized = (_fits(_mean_edges(images, side), _mean_face()) for side in _OTHER_SIDES)
    return float(max(fits.max() for fits in (moved, *resized)))


def _fits(edges: np.ndarray, face: np.ndarray) -> np.ndarray:
    return cv2.matchTemplate(edges, face, cv2.TM_CCOEFF_NORMED)


@cache
def _mean_face(drawn: bool = False) -> np.ndarray:
    """The demo's drawn people have other proportions than real ones."""
    faces = [draw_face(person, 0) for person in range(16)] if drawn else faces_of_nobody()[:64]
    return _mean_edges(list(faces), _SIDE)[_TOP:_BOTTOM, _LEFT:_RIGHT]


def _mean_edges(images: Sequence[np.ndarray], side: int) -> np.ndarray:
    return np.mean([_edges(image, side) for image in images], axis=0)


def _edges(image: np.ndarray, side: int) -> np.ndarray:
    """(side, side, 4): the gradient whatever the contrast, with and without its sign."""
    grey = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY).astype(np.float32)
    small = cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
    smooth = cv2.GaussianBlur(small, (0, 0), 0.8)
    across, down = cv2.Sobel(smooth, -1, 1, 0), cv2.Sobel(smooth, -1, 0, 1)
    length = cv2.magnitude(across, down)
    contrast = length + 0.5 * cv2.GaussianBlur(length, (0, 0), 4) + 4
    x, y = across / contrast, down / contrast
    return cv2.merge([x, y, x * x - y * y, 2 * x * y])
