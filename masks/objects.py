"""Everyday things held in front of a face: boxes, phones, cups, bottles, fruit, tools, plants."""

import math

import numpy as np

from masks import palettes
from masks.banks import Bank, bank
from masks.canvas import (
    ACCENT,
    CENTRE,
    LIGHT,
    MAIN,
    Canvas,
    Sprite,
    blurred,
    bulge,
    filled,
    mirrored,
    oval,
    rounded,
    slope,
    stroked,
)
from masks.compose import paste_sprite
from masks.faces import TEMPLATE_SIDE, Occluded, check_face
from masks.placement import loose_pose
from masks.textures import clouds, edge, lettering, noise, printed, ramp

# Each of these gives an object's parts, from back to front, as areas.
Parts = list[np.ndarray]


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


def _slab(rng: np.random.Generator) -> Parts:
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


def _vessel(rng: np.random.Generator) -> Parts:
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


def _round_thing(rng: np.random.Generator) -> Parts:
    """Fruit, a ball or a bun, with a stalk or a patch."""
    body = filled(_lump(rng, CENTRE, CENTRE + 3, rng.uniform(38, 50)))
    extra = filled(_lump(rng, CENTRE + rng.normal(0, 8), rng.uniform(16, 60), rng.uniform(6, 20)))
    return [body, extra] if rng.random() < 0.6 else [body]


def _tool(rng: np.random.Generator) -> Parts:
    """A microphone, brush or lollipop: a head on a handle."""
    handle = stroked([(CENTRE, 40), (CENTRE + rng.normal(0, 5), 108)], width=rng.uniform(7, 22))
    head = oval(CENTRE, 32, rng.uniform(16, 36), rng.uniform(20, 32), rng.uniform(1.6, 5))
    return [handle, filled(oval(CENTRE, 62, rng.uniform(8, 18), 8, 6)), filled(head)]


def _bunch(rng: np.random.Generator) -> Parts:
    """Leaves, petals or berries, in layers."""
    radius, count = rng.uniform(11, 24), rng.integers(2, 6)
    layers = []
    for reach in (54 - radius, 42 - radius, 30 - radius):
        spots = CENTRE + rng.uniform(-reach, reach, (count, 2))
        layers.append(filled(*(_lump(rng, x, y, radius) for x, y in spots)))
    return [np.maximum(layers[0], stroked([(CENTRE, 20), (CENTRE, 105)], width=4)), *layers[1:]]


def _jumble(rng: np.random.Generator) -> Parts:
    """A toy, bag or gadget: a few overlapping solids."""
    parts = []
    for size in (42, 30, 20, 12)[: rng.integers(2, 5)]:
        x, y = CENTRE + rng.uniform(-1, 1, 2) * (50 - size) * 0.8
        across, down = size * rng.uniform(0.5, 1.1, 2)
        parts.append(filled(oval(x, y, across, down, squareness=1.2 * 8 ** rng.random())))
    return parts


_BUILDS = (_slab, _vessel, _round_thing, _tool, _bunch, _jumble)


@bank(224)
def _objects(rng: np.random.Generator) -> Sprite:
    canvas, light = Canvas(), rng.uniform(0, math.tau)
    build = _BUILDS[rng.integers(len(_BUILDS))]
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
