"""What the re-aligner learns from: faces in their surroundings, covered, and then cropped badly."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

import masks
from masks import TEMPLATE
from masks.compose import Pose, paste_sprite
from masks.drawing import CENTRE
from masks.faces import middle_of_face
from masks.registry import WeightedPick
from masks.worn import GARMENTS, turned
from msml.inference.photos.alignment import similarity_transform
from msml.inference.photos.detector import FaceDetector

#: A portrait has the template's scale, and this much more of the photo on each side.
MARGIN = 32
_CROP, _SIDE = 112, 112 + 2 * MARGIN
_MIRRORED_POINTS = [1, 0, 2, 4, 3]
_LABEL_PASSES, _SMALLEST_FACE, _LEAST_SCORE, _MOST_DISAGREEMENT = 16, 32, 0.72, 5

# The spread of a detector's errors under a cover: zoom, turn, and shifts in half sides. The wide
# ones stand for other programs' framings, which the re-aligner has to recognise.
_ERRORS, _WIDE_ERRORS = np.array([0.11, 0.13, 0.08, 0.09]), np.array([0.2, 0.12, 0.1, 0.2])
_WIDE_SHARE = 0.2
# Real covers sit a little otherwise than drawn ones, and recognisers do best with these offsets.
_AIMS = {"mask": (0.01, 0, 0, 0.018), "sunglasses": (-0.012, 0, 0, 0)}
_FRAME_INSETS = ((0, 26), (-4, 34), (0, 26), (-16, 12))  # Left, top, right and bottom, of 112.

# The kind of cover, what is put on, and how often.
_OUTFITS = [
    ("bare", [], 0.17),
    ("bare", ["beard"], 0.03),
    ("bare", ["spectacles"], 0.045),
    ("bare", ["cap"], 0.04),
    ("bare", ["hat"], 0.015),
    ("sunglasses", ["sunglasses"], 0.2),
    ("sunglasses", ["beard", "sunglasses"], 0.05),
    ("sunglasses", ["sunglasses", "cap"], 0.035),
    ("sunglasses", ["sunglasses", "hat"], 0.015),
    ("mask", ["mask"], 0.23),
    ("mask", ["mask", "spectacles"], 0.04),
    ("mask", ["mask", "cap"], 0.045),
    ("mask", ["mask", "hood"], 0.015),
    ("mask", ["mask", "sunglasses"], 0.02),
    ("other", [], 0.085),
]
_PICK_OUTFIT = WeightedPick(share for *_, share in _OUTFITS)
_GLASSES = masks.occluder("glasses")
_OTHER_COVERS = masks.occluder(
    "mix",
    weights={"block": 2, "rectangle": 1, "hand": 4, "object": 4, "scarf": 0.7, "ellipse": 0.5},
)
_AXIS = np.arange(_SIDE, dtype=np.float32)
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)[:, None]


class Portrait(NamedTuple):
    image: np.ndarray
    """uint8 RGB, aligned, with `MARGIN` around the template."""
    points: np.ndarray
    """(5, 2): its landmarks."""


def portraits_in(photo: np.ndarray, detector: FaceDetector) -> list[Portrait]:
    """Each clear face, with the median landmarks of many slightly different views of it."""
    rng, found = np.random.default_rng(0), []
    for face in detector.detect(photo):
        if face.size < _SMALLEST_FACE or face.score < _LEAST_SCORE or face.turned:
            continue
        first, passes = _cut(photo, face.points), []
        for number in range(_LABEL_PASSES):
            matrix = _matrix(rng.normal(0, [0.1, 0.06, 0.05, 0.05]) - (0.25, 0, 0, 0), _SIDE)
            if number % 2:
                matrix[0] = np.array([0, 0, _SIDE - 1]) - matrix[0]
            seen = detector.glance(cv2.warpAffine(first.image, matrix, (_SIDE, _SIDE)))
            if seen:
                points = min(seen, key=lambda each: np.hypot(*(each.centre - _SIDE / 2))).points
                points = _moved(points, cv2.invertAffineTransform(matrix))
                passes.append(points[_MIRRORED_POINTS] if number % 2 else points)
        if 2 * len(passes) < _LABEL_PASSES:
            continue
        points = np.median(passes, 0)
        if np.median(np.linalg.norm(passes - points, axis=2)) < _MOST_DISAGREEMENT:
            to_photo = cv2.invertAffineTransform(_to_portrait(face.points))
            found.append(_cut(photo, _moved(points, to_photo)))
    return found


def draw_sample(
    portraits: Sequence[Portrait], side: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, str]:
    """A bad crop of `side` pixels, the move from the right crop to it, and the kind of cover."""
    kind, garments, _ = _OUTFITS[_PICK_OUTFIT(rng)]
    face, other, *more = (portraits[index] for index in rng.integers(len(portraits), size=12))
    if rng.random() < (0.3 if kind == "bare" else 0.1):  # Profiles are rare, and look covered.
        face = max(more, key=lambda each: abs(_head(each.points)[3]))
    image, points = _reshaped(face, rng)
    for name in garments:
        if name == "beard":
            image = _with_beard(image, points, rng)
        elif name == "spectacles":
            image = _with_spectacles(image, points, rng)
        else:
            image = _wearing(name, image, points, other.image, rng)
    if rng.random() < _WIDE_SHARE:
        error = rng.normal(0, _WIDE_ERRORS)
    else:
        error = rng.normal(0, _ERRORS) * rng.uniform(*((0, 0.8) if kind == "other" else (0.3, 1.3)))
    placing = _matrix(error, _CROP)
    matrix = _chained(similarity_transform(points), placing)
    image = cv2.warpAffine(image, matrix, (_CROP, _CROP), borderMode=cv2.BORDER_REFLECT)
    if kind == "other":
        image = _under_something(image, other.image, rng)
    image = _photographed(cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA), rng)
    if rng.random() < 0.5:
        image = _framed(image, placing, rng)
    zoom, turn, x, y = error + _AIMS.get(kind, 0)
    factor = math.exp(zoom)
    return image, np.array([factor * math.cos(turn), factor * math.sin(turn), x, y]), kind


def _to_portrait(points: np.ndarray) -> np.ndarray:
    return similarity_transform(points) + np.array([[0, 0, MARGIN]] * 2)


def _cut(photo: np.ndarray, points: np.ndarray) -> Portrait:
    matrix = _to_portrait(points)
    if (zoom := np.hypot(*matrix[0, :2])) < 0.7:
        photo = cv2.GaussianBlur(photo, (0, 0), 0.35 / zoom)
    image = cv2.warpAffine(photo, matrix, (_SIDE, _SIDE), flags=cv2.INTER_CUBIC)
    return Portrait(image, _moved(points, matrix))


def _matrix(error: np.ndarray, side: int) -> np.ndarray:
    """For the logarithm of a zoom, a turn, and shifts in half sides."""
    (zoom, turn, x, y), centre = error.tolist(), (side - 1) / 2
    target = (centre + x * side / 2, centre + y * side / 2)
    return np.reshape(Pose((centre, centre), target, (math.exp(zoom),) * 2, turn).affine(), (2, 3))


def _moved(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:, :2].T + matrix[:, 2]


def _chained(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return second @ np.vstack([first, (0, 0, 1)])


def _reshaped(face: Portrait, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Another person, as it were: mirrored or not, and stretched a little, band by band."""
    image, points = face
    if rng.random() < 0.5:
        image, points = cv2.flip(image, 1), points[_MIRRORED_POINTS] * (-1, 1) + (_SIDE - 1, 0)
    maps, moved = [], []
    for axis, knots in enumerate(([-32, 20, 38, 56, 74, 92, 144], [-32, 20, 42, 52, 72, 92, 144])):
        old = np.add(knots, MARGIN)
        new = np.cumsum([0, *np.diff(old) * np.exp(rng.normal(0, 0.07, len(old) - 1))])
        new += old[3] - new[3]
        maps.append(np.interp(_AXIS, new, old).astype(np.float32))
        moved.append(np.interp(points[:, axis], old, new))
    columns, rows = np.meshgrid(*maps)
    return cv2.remap(image, columns, rows, cv2.INTER_LINEAR), np.stack(moved, 1)


def _head(points: np.ndarray) -> tuple[np.ndarray, float, float, float]:
    """The middle of the eyes, the head's size as a share of the template's, its roll and yaw."""
    eyes, mouth = points[:2].mean(0), points[3:].mean(0)
    (across, up), (aside, down) = points[1] - points[0], mouth - eyes
    height = math.hypot(aside, down) / 40.7
    sine = float(np.clip((points[2, 0] - (eyes[0] + mouth[0]) / 2) / (21 * height), -0.93, 0.93))
    frontal = (1 - sine**2) ** 2
    size = height + 0.6 * frontal * (math.hypot(across, up) / 35.2 - height)
    roll = frontal * math.atan2(up, across) + (1 - frontal) * 0.5 * math.atan2(-aside, down)
    return eyes, size, roll, math.degrees(math.asin(sine))


def _wearing(
    name: str, image: np.ndarray, points: np.ndarray, scene: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Placed by the face's own landmarks, and in its light. A mask may be printed with `scene`."""
    sprites, surface, *_ = GARMENTS["worn_mask" if name == "mask" else name]
    eyes, size, roll, yaw = _head(points)
    yaw, flip = yaw + rng.normal(0, 4), rng.choice([-1, 1])
    sprite = turned(sprites.pick(rng.random()), surface, flip * yaw)
    play = 1 if name == "sunglasses" else 2
    x, y = eyes + rng.normal(0, (play, 1.5 * play)) + (3.6 * math.sin(math.radians(yaw)), 0)
    wider, taller = size * np.exp(rng.normal(0.02, 0.05, 2))
    pivot = (CENTRE - sprite.left, float(TEMPLATE[0, 1]) - sprite.top)
    pose = Pose(pivot, (x, y), (flip * wider, taller), roll + rng.normal(0, 0.015 * play))
    pixels = sprite.pixels
    if name == "sunglasses" and rng.random() < 0.1:
        pixels = cv2.convertScaleAbs(pixels, alpha=rng.uniform(0.75, 1))
    light = (image[MARGIN + 30 : MARGIN + 90, MARGIN + 36 : MARGIN + 76].mean() / 150) ** 0.6
    palette = sprite.palettes.pick(rng.random()) * np.float32(light * rng.uniform(0.7, 1.15))
    worn, covered = paste_sprite(image, pixels, palette, pose)
    if name == "mask" and rng.random() < 0.3:
        worn = _printed(worn, covered, scene, rng)
    elif name == "mask" and rng.random() < 0.15:
        worn = _with_slogan(worn, covered, points[3:].mean(0), rng)
    inside = covered.view(np.uint8)
    # It throws a shadow, and is no sharper than the photo.
    drop = rng.integers(1, 12 if name in ("cap", "hat") else 5)
    shadow = cv2.blur(np.roll(inside, drop, 0) * np.uint8(rng.uniform(0, 130)), (7, 7))
    shaded = cv2.multiply(image, cv2.cvtColor(255 - shadow, cv2.COLOR_GRAY2RGB), scale=1 / 255)
    return cv2.copyTo(cv2.GaussianBlur(worn, (3, 3), rng.uniform(0.2, 1.2)), inside, shaded)


def _printed(
    image: np.ndarray, covered: np.ndarray, scene: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """With the cover in part replaced by a piece from the edge of `scene`, where no face is."""
    size = rng.integers(16, 56)
    top, left = rng.integers(_SIDE - size), rng.integers(2) * (_SIDE - size)
    piece = scene[top : top + size, left : left + size]
    piece = cv2.resize(np.tile(piece, (*rng.integers(1, 4, 2), 1)), image.shape[1::-1])
    share = rng.uniform(0.3, 1)
    mixed = cv2.addWeighted(piece, share, image, 1 - share, 0)
    return cv2.copyTo(mixed, covered.view(np.uint8), image)


def _with_slogan(
    image: np.ndarray, covered: np.ndarray, mouth: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    written, size, colour = image.copy(), rng.uniform(0.35, 0.8), rng.choice([20, 240], 3).tolist()
    for row in range(rng.integers(1, 4)):
        word = "".join(map(chr, rng.integers(65, 91, 9)))
        x, y = (mouth - (rng.uniform(20, 50), rng.uniform(0, 10) - 26 * size * row)).astype(int)
        cv2.putText(written, word, (x, y), 0, size, colour, int(rng.integers(1, 3)), cv2.LINE_AA)
    return cv2.copyTo(written, covered.view(np.uint8), image)


def _with_spectacles(image: np.ndarray, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Clear ones, which are drawn from the front and so are left off a turned head."""
    eyes, _, _, yaw = _head(points)
    left, top = (eyes - TEMPLATE[:2].mean(0) + (0, rng.uniform(-1, 4))).round().astype(int)
    if abs(yaw) > 25 or not (0 <= left <= 2 * MARGIN and 0 <= top <= 2 * MARGIN):
        return image
    window = image[top : top + _CROP, left : left + _CROP]
    while True:
        worn, covered = _GLASSES(window, rng)
        if covered[50:58, 34:42].mean() < 0.5:
            window[:] = worn
            return image


def _with_beard(image: np.ndarray, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Few openly licensed portraits have one, and a beard is easily taken for a mask."""
    eyes, size, _, yaw = _head(points)
    mouth, area = points[3:].mean(0), np.zeros((_SIDE, _SIDE), np.uint8)
    width, length = size * rng.uniform(16, 42), size * rng.uniform(20, 34)
    centre = mouth - (0.2 * yaw, size * rng.uniform(9, 14) - length)
    cv2.ellipse(area, (centre, (2 * width, 2 * length), 0), 255, -1)
    if width > 28 * size:  # It runs up the cheeks.
        jaw = (eyes + mouth) / 2 - (0.25 * yaw, 0)
        cv2.ellipse(area, jaw.astype(int), (int(width), int(40 * size)), 0, 0, 180, 255, 10)
    lips = (max(points[4, 0] - points[3, 0], 10), rng.uniform(7, 13))
    cv2.ellipse(area, (np.add(mouth, (0, 1)), lips, 0), 0, -1)
    grain = cv2.resize(rng.uniform(0.5, 1.2, (50, 110)).astype(np.float32), (_SIDE, _SIDE))
    weight = (cv2.blur(area, (7, 7)) * grain * np.float32(rng.uniform(0.4, 1.1) / 255)).clip(0, 1)
    hair = cv2.convertScaleAbs(image, alpha=rng.uniform(0.1, 0.4))
    if rng.random() < 0.25:
        hair = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.blendLinear(hair, image, weight, 1 - weight)


def _under_something(crop: np.ndarray, scene: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    while True:
        image, covered = _OTHER_COVERS(crop, rng)
        if covered[middle_of_face(_CROP, _CROP)].mean() > 0.2:
            return _printed(image, covered, scene, rng) if rng.random() < 0.3 else image


def _photographed(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """In other light, through another camera."""
    side = len(image)
    lit, toned, faded, blurred, noisy = rng.random(5)
    if lit < 0.5:
        field = np.exp(rng.normal(0, rng.uniform(0.1, 0.35), (*rng.integers(2, 6, 2), 1)))
        field = cv2.resize(np.tile(field, 3).astype(np.float32), (side, side), None, 0, 0, 2)
        image = cv2.multiply(image, field, dtype=cv2.CV_8U)
    if toned < 0.8:
        darkest = 0.6 if image[side // 4 : -side // 4, side // 4 : -side // 4].mean() > 80 else 0
        gamma = np.exp(rng.uniform(-0.5, darkest) + rng.normal(0, 0.08, 3))
        gain = rng.uniform(0.75, 1.35) if toned > 0.12 else rng.uniform(1.3, 2)
        curves = 255 * (gain * (_LEVELS**gamma - 0.25) + 0.25 + rng.uniform(-0.06, 0.04))
        image = cv2.LUT(image, curves.clip(0, 255).astype(np.uint8)[None])
    if faded < 0.5:
        colour = 0 if faded < 0.06 else rng.uniform(0.5, 1.4)
        image = cv2.transform(image, colour * np.eye(3) + (1 - colour) / 3)
    if blurred < 0.25:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.1))
    elif blurred < 0.55:
        amount = rng.uniform(0.2, 1.2)
        image = cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), 1), -amount, 0)
    if noisy < 0.2:
        grain = rng.standard_normal(image.shape, np.float32) * np.float32(rng.uniform(1, 7))
        image = cv2.add(image, grain, dtype=cv2.CV_8U)
    return image


def _framed(image: np.ndarray, placing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As when the photo was a tight box around the face, of any size and tilt."""
    left, top, right, bottom = (rng.uniform(*inset) for inset in _FRAME_INSETS)
    right, bottom = _CROP - right, _CROP - bottom
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    corners = _moved(corners, _matrix(np.array([0, rng.normal(0, 0.12), 0, 0]), _CROP))
    corners = _moved(corners, placing) * len(image) / _CROP
    inside = np.zeros(image.shape, np.uint8)
    cv2.fillConvexPoly(inside, (16 * corners).astype(np.int32), (255,) * 3, cv2.LINE_AA, 4)
    return cv2.multiply(image, inside, scale=1 / 255)
