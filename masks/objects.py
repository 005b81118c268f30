"""Hands, and everyday things that are held in front of a face."""

import math

import numpy as np

from masks import palettes
from masks.compose import Pose, loose_pose, paste_sprite
from masks.drawing import (
    ACCENT,
    CENTRE,
    LIGHT,
    MAIN,
    Bank,
    Canvas,
    Sprite,
    Y,
    bank,
    blurred,
    bulge,
    clouds,
    edge,
    filled,
    lettering,
    mirrored,
    noise,
    oval,
    printed,
    ramp,
    rounded,
    slope,
    stroked,
)
from masks.faces import TEMPLATE_SIDE, Occluded, check_face

# The root's (x, y) and the length of each finger, from the little one to the index.
_FINGERS = ((39.0, 54.0, 33.0), (49.0, 49.0, 43.0), (60.0, 47.0, 47.0), (70.5, 49.0, 43.0))

# The areas of an object's parts, from back to front.
_Parts = list[np.ndarray]


def hand(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    check_face(face)
    entry, colours, side, x, y, size, turn, rare = rng.random(8).tolist()
    sprite = _hands.pick(entry)
    height, width = face.shape[:2]
    scale = (0.7 + 0.55 * size) * math.sqrt(height * width) / TEMPLATE_SIDE
    # Mostly the arm comes from below, and from the nearer side.
    angle = turn * math.tau if rare < 0.25 else (0.5 - x) * 2.2 + (turn - 0.5) * 1.4
    pose = Pose(
        pivot=(CENTRE - sprite.left, 52 - sprite.top),
        target=((0.15 + 0.7 * x) * width, (0.35 + 0.6 * y) * height),
        scale=(math.copysign(scale, side - 0.5), scale),
        angle=angle,
    )
    return paste_sprite(face, sprite.pixels, sprite.palettes.pick(colours), pose)


def held_object(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return _hold(_objects, face, rng)


def sprig(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    """Something thin and branching, through which the face shows."""
    return _hold(_sprigs, face, rng)


def _hold(sprites: Bank[Sprite], face: np.ndarray, rng: np.random.Generator) -> Occluded:
    check_face(face)
    entry, colours, size, *place = rng.random(7).tolist()
    sprite = sprites.pick(entry)
    scale = (0.55 + 0.5 * size) * math.sqrt(face.shape[0] * face.shape[1]) / TEMPLATE_SIDE
    pose = loose_pose(sprite.pixels, face, scale, place)
    return paste_sprite(face, sprite.pixels, sprite.palettes.pick(colours), pose)


# Hands.


@bank(128)
def _hands(rng: np.random.Generator) -> Sprite:
    """Hands that are open, pointing or closed, seen from the back or the palm."""
    canvas, light = Canvas(), rng.normal(0, 1.2)
    shows_back = rng.random() < 0.65
    flush = edge(0.13 * clouds(rng) - 0.3 + (50 - Y) * 0.004)
    skin = MAIN + (ACCENT - MAIN) * flush
    spread = rng.uniform(-0.03, 0.05) if rng.random() < 0.5 else rng.uniform(0.05, 0.24)
    curl, girth = rng.normal(0, 0.08), rng.uniform(4.6, 5.8)
    folded_share = rng.choice([0, 0.5, 1], p=[0.62, 0.26, 0.12])

    digits = [_digit((70, 82), rng.uniform(0.3, 1), rng.uniform(36, 44), rng.uniform(-0.3, 0.15))]
    for number, (x, y, length) in enumerate(_FINGERS):
        length *= rng.uniform(0.25, 0.4) if rng.random() < folded_share else rng.uniform(0.9, 1.05)
        digits.append(_digit((x, y), (number - 1.8) * spread + rng.normal(0, 0.03), length, curl))
    for number, joints in enumerate(digits):
        area = filled(_flesh(joints, girth * (1.35, 0.9, 1, 1, 1)[number]))
        canvas.paint(area, skin * bulge(area, 2, light))

    wrist = [(43, 94), (41, 122), (41, 122), (71, 122), (71, 122), (68, 95)]
    palm = filled(rounded([(33, 50), (33, 74), *wrist, (80, 80), (77, 46), (58, 42)]))
    # The palm fades into the fingers, while its free edges stay sharp.
    joined = np.minimum(blurred(palm, 2) * 1.3, 1) * canvas.opacity + palm * (1 - canvas.opacity)
    canvas.paint(joined, skin * bulge(np.maximum(palm, canvas.opacity), 4, light))
    _add_details(canvas, rng, digits, shows_back)
    canvas.shade(1 + noise(rng, 30) * 0.07 + noise(rng, 2) * rng.uniform(0, 0.025))
    canvas.shine(
        (bulge(canvas.opacity, 2, light) - 0.9 + noise(rng, 14) * 0.06) * rng.uniform(0, 0.6)
    )
    return canvas.sprite(palettes.skin, softness=rng.uniform(0.3, 0.8))


def _digit(root: tuple[float, float], lean: float, length: float, curl: float) -> np.ndarray:
    """A finger's root, two joints and tip, as (4, 2) points."""
    angles = lean + curl * np.arange(3)
    bones = np.column_stack([np.sin(angles), -np.cos(angles)]) * [[0.45], [0.3], [0.25]] * length
    return np.cumsum(np.vstack([root, bones]), axis=0)


def _flesh(joints: np.ndarray, radius: float) -> np.ndarray:
    along = np.gradient(joints, axis=0)
    along /= np.linalg.norm(along, axis=1, keepdims=True)
    outward = along[:, ::-1] * (1, -1) * radius * [[1.05], [1], [0.88], [0.78]]
    tip, root = joints[-1] + along[-1] * radius * 0.9, joints[0] - along[0] * radius * 2
    return rounded(np.vstack([root, joints + outward, tip, (joints - outward)[::-1]]), passes=2)


def _add_details(
    canvas: Canvas, rng: np.random.Generator, digits: list[np.ndarray], shows_back: bool
) -> None:
    """Creases at the joints, then nails and tendons, or the lines of the palm."""
    lines = [[(x - 3, y), (x + 3, y + 0.5)] for joints in digits for x, y in joints[1:3]]
    if shows_back:
        tendons = stroked(*([(x, y), (0.4 * x + 33, 86)] for x, y, _ in _FINGERS), width=2)
        canvas.shade(1 + blurred(tendons, 1) * rng.uniform(0, 0.12))
        tips = [0.85 * joints[3] + 0.15 * joints[2] for joints in digits]
        nails = filled(*(oval(x, y, 2.2, 2.9) for x, y in tips))
        polish = ACCENT * 0.6 if rng.random() < 0.15 else ACCENT * 0.55 + LIGHT * 0.4
        canvas.paint(nails * canvas.opacity * 0.7, polish)
    else:
        lines += [[(36, 62), (52, 60), (66, 53)], [(42, 72), (60, 65), (75, 62)]]
        lines += [[(74, 63), (62, 72), (57, 88)]]
    canvas.paint(stroked(*lines) * canvas.opacity * rng.uniform(0.1, 0.35), ACCENT * 0.6)


# Objects.


@bank(224)
def _objects(rng: np.random.Generator) -> Sprite:
    canvas, light = Canvas(), rng.uniform(0, math.tau)
    builds = (_slab, _vessel, _round_thing, _tool, _bunch, _jumble)
    build = builds[rng.integers(len(builds))]
    roundness = rng.uniform(1, 3) if build is _slab else rng.uniform(3, 12)
    for number, area in enumerate(build(rng)):
        ink = (MAIN, ACCENT, LIGHT, MAIN, ACCENT, MAIN * 0.3)[rng.integers(6) if number else 0]
        canvas.shade(1 - blurred(area, 2) * 0.5)
        canvas.paint(area, printed(rng, ink, plain_share=0.68) * bulge(area, roundness, light))
    if rng.random() < 0.3:
        text = lettering(rng, CENTRE, rng.uniform(40, 70), rng.uniform(0.3, 0.7), rows=2)
        canvas.paint(text * canvas.opacity, LIGHT * rng.choice([0.08, 0.9]))
    surface = clouds(rng)
    bumps = slope(surface, light) * rng.uniform(0, 0.7) ** 2
    canvas.shade(1 + surface * rng.uniform(0, 0.14) + bumps + ramp(rng) * rng.uniform(0, 0.005))
    gloss = edge(noise(rng, rng.uniform(8, 20), rng.uniform(15, 70)) * rng.uniform(0.5, 2) - 1.6)
    canvas.shine(gloss * max(0, rng.uniform(-0.3, 0.6)) + bumps * 0.2)
    return canvas.sprite(palettes.everyday, softness=0.3 + 1.1 * rng.random() ** 2)


@bank(256)
def _sprigs(rng: np.random.Generator) -> Sprite:
    canvas, light = Canvas(), rng.uniform(0, math.tau)
    for _ in range(rng.integers(2, 7)):
        joints = CENTRE + rng.uniform(-1, 1, (3, 2)) * [[16], [32], [54]]
        area = stroked(joints, width=3.2 * 5 ** rng.random())
        if rng.random() < 0.5:
            x, y = joints[rng.integers(3)]
            area = np.maximum(area, filled(_lump(rng, x, y, rng.uniform(7, 23))))
        ink = (MAIN, MAIN, ACCENT, LIGHT, MAIN * 0.3)[rng.integers(5)]
        roundness = rng.uniform(1, 5)
        canvas.paint(area, printed(rng, ink, plain_share=0.6) * bulge(area, roundness, light))
    canvas.shade(1 + clouds(rng) * rng.uniform(0, 0.2))
    return canvas.sprite(palettes.everyday, softness=rng.uniform(0.3, 0.9))


def _slab(rng: np.random.Generator) -> _Parts:
    """A phone, book or card, with a screen or label and a few buttons."""
    across, down, border = rng.uniform(22, 42), rng.uniform(36, 52), rng.uniform(2, 9)
    lean = rng.uniform(0, 0.003)

    def panel(y: float, half_width: float, half_height: float) -> np.ndarray:
        points = oval(0, y, half_width, half_height, squareness=rng.uniform(7, 30))
        return filled(points / (1 + lean * points[:, 1:]) + CENTRE)

    height = (down - border) * rng.uniform(0.4, 1)
    spots = CENTRE + rng.uniform(-0.7, 0.7, (rng.integers(1, 5), 2)) * (across, down)
    return [
        panel(0, across, down),
        panel(height + border - down, across - border, height),
        filled(*(oval(x, y, 4, 4) for x, y in spots)),
    ]


def _vessel(rng: np.random.Generator) -> _Parts:
    """A cup, can or bottle, with a band, a lid and perhaps a handle."""
    radius, top, bottom = rng.uniform(17, 35), rng.uniform(4, 22), rng.uniform(92, 110)
    neck = radius * (rng.uniform(0.3, 0.5) if rng.random() < 0.4 else rng.uniform(0.95, 1.15))
    foot = radius * rng.uniform(0.65, 1)
    widths = CENTRE - np.array([neck, neck, neck, radius, radius, foot, foot / 2])
    half = np.column_stack([widths, top + (bottom - top) * np.array([0, 0, 0.2, 0.4, 0.7, 1, 1])])
    body = filled(rounded(np.vstack([half, mirrored(half)])))
    band = filled(oval(CENTRE, rng.uniform(55, 78), 60, rng.uniform(6, 20), 4)) * body
    parts = [body, band, filled(oval(CENTRE, top + 1, neck + 1, rng.uniform(3, 9)))]
    if rng.random() < 0.4:
        parts.insert(0, stroked(oval(CENTRE + radius, 58, 17, 21), width=7, closed=True))
    return parts


def _lump(rng: np.random.Generator, x: float, y: float, radius: float) -> np.ndarray:
    angles = np.linspace(0, math.tau, rng.integers(6, 16), endpoint=False) + rng.random()
    radii = radius * (1 + rng.uniform(-1, 1, (len(angles), 1)) * rng.uniform(0.03, 0.3))
    ring = np.column_stack([np.cos(angles) * rng.uniform(0.65, 1), np.sin(angles)])
    return rounded(ring * radii + (x, y))


def _round_thing(rng: np.random.Generator) -> _Parts:
    """Fruit, a ball or a bun, with a stalk or a patch."""
    body = filled(_lump(rng, CENTRE, CENTRE + 3, rng.uniform(38, 50)))
    extra = filled(_lump(rng, CENTRE + rng.normal(0, 8), rng.uniform(16, 60), rng.uniform(6, 20)))
    return [body, extra] if rng.random() < 0.6 else [body]


def _tool(rng: np.random.Generator) -> _Parts:
    """A microphone, brush or lollipop: a head on a handle."""
    handle = stroked([(CENTRE, 40), (CENTRE + rng.normal(0, 5), 108)], width=rng.uniform(7, 22))
    head = oval(CENTRE, 32, rng.uniform(16, 36), rng.uniform(20, 32), rng.uniform(1.6, 5))
    return [handle, filled(oval(CENTRE, 62, rng.uniform(8, 18), 8, 6)), filled(head)]


def _bunch(rng: np.random.Generator) -> _Parts:
    """Leaves, petals or berries, in layers."""
    radius, count = rng.uniform(11, 24), rng.integers(2, 6)
    layers = []
    for reach in (54 - radius, 42 - radius, 30 - radius):
        spots = CENTRE + rng.uniform(-reach, reach, (count, 2))
        layers.append(filled(*(_lump(rng, x, y, radius) for x, y in spots)))
    return [np.maximum(layers[0], stroked([(CENTRE, 20), (CENTRE, 105)], width=4)), *layers[1:]]


def _jumble(rng: np.random.Generator) -> _Parts:
    """A toy, bag or gadget: a few overlapping solids."""
    parts = []
    for size in (42, 30, 20, 12)[: rng.integers(2, 5)]:
        x, y = CENTRE + rng.uniform(-1, 1, 2) * (50 - size) * 0.8
        across, down = size * rng.uniform(0.5, 1.1, 2)
        parts.append(filled(oval(x, y, across, down, squareness=1.2 * 8 ** rng.random())))
    return parts
