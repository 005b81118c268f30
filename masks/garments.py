"""Drawings of what people wear: face masks, scarves, glasses and headwear, seen from the front.

Lengths are in pixels of the 112×112 template. The banks without an occluder here are put on by
`masks.worn`, which turns them with the head.
"""

import numpy as np

from masks import palettes
from masks.compose import wear
from masks.drawing import (
    ACCENT,
    CENTRE,
    LIGHT,
    MAIN,
    Canvas,
    Sprite,
    X,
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
    rounded,
    slope,
    stroked,
)
from masks.faces import TEMPLATE, Occluded

_EYE_X, _EYE_Y = TEMPLATE[0].tolist()

# The lens of sunglasses at image left, in half-widths, clockwise from the temple's upper corner.
_LENSES = {
    "aviator": [(-1.05, -0.75), (0, -0.85), (1.1, -0.7), (0.95, 0.1), (0, 1.1), (-1.1, 0.85)],
    "square": [(-1.1, -0.7), (-1.1, -0.7), (1.05, -0.7), (0.95, 0.4), (0.5, 0.8), (-0.95, 0.8)],
    "round": [(-1.1, -0.5), (0, -1.15), (1.1, -0.5), (1.1, 0.5), (0, 1.15), (-1.1, 0.5)],
    "large": [(-1.15, -0.95), (0, -1), (1.1, -0.85), (1, 0.5), (0.3, 1.15), (-1.1, 1)],
    "wrap": [(-1.25, -0.6), (-1.25, -0.6), (1.25, -0.5), (1.1, 0), (0.3, 0.75), (-1.1, 0.6)],
}
_LENS_SHARES = (0.3, 0.35, 0.1, 0.13, 0.12)

_ACROSS = (X - CENTRE) / 42


def surgical_mask(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return wear(_face_masks, face, rng, level=80, jitter=3)


def scarf(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return wear(_scarves, face, rng, level=95, jitter=3)


def glasses(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return wear(_glasses, face, rng, level=_EYE_Y, jitter=1.5)


# Pleated surgical masks, cloth masks and respirators.


@bank(224)
def _face_masks(rng: np.random.Generator) -> Sprite:
    return _mask(rng, (54, 61, 69), yaw_spread=6)


@bank(320)
def fitted_masks(rng: np.random.Generator) -> Sprite:
    """Face masks seen from straight ahead. Some have slipped down the nose."""
    return _mask(rng, (55, 62, 76), yaw_spread=1.5)


def _mask(rng: np.random.Generator, tops: tuple[int, int, int], yaw_spread: float) -> Sprite:
    """A face mask. `tops` are the highest, the usual and the lowest row of its upper edge."""
    style = rng.choice(["surgical", "cloth", "respirator"], p=[0.42, 0.42, 0.16])
    canvas, light = Canvas(), rng.normal(0, 0.8)
    bridge = rng.triangular(*tops)
    outline, upper, lower = _mask_outline(rng, bridge, cupped=style == "respirator")
    loop_ink = MAIN if style == "cloth" and rng.random() < 0.7 else LIGHT
    canvas.paint(_ear_loops(rng, upper, lower), 0.8 * loop_ink)

    body = filled(outline)
    canvas.paint(body, printed(rng, MAIN, plain_share=0.5 if style == "cloth" else 0.95))
    hem = stroked(outline, width=rng.uniform(1, 4), closed=True) * body
    canvas.paint(
        hem * rng.uniform(0, 0.7), LIGHT if style == "surgical" else ACCENT * 0.5 + MAIN / 2
    )
    if style != "surgical":
        _decorate(canvas, rng, body)

    relief = _nose_and_chin(rng, bridge) + _wrinkles(rng)
    if style == "surgical" or (style == "cloth" and rng.random() < 0.3):
        relief += _pleats(rng, bridge)
    else:  # the seam down the middle
        relief -= np.minimum(np.abs(X - CENTRE), 20) * rng.uniform(0, 0.25)
    lit = slope(relief, light)
    contrast = rng.uniform(0.08, 0.26)
    grain = noise(rng, 1.5) * rng.uniform(0, 0.025)
    canvas.shade(bulge(body, rng.uniform(3, 8), light) + lit * contrast + grain)
    canvas.shade(1.04 + noise(rng, 45) * rng.uniform(0, 0.09))
    canvas.shine((lit + 0.2) * rng.uniform(0.01, 0.07))
    palette = palettes.cloth if style == "cloth" else palettes.medical
    return canvas.sprite(palette, softness=rng.uniform(0.3, 0.8), yaw=rng.normal(0, yaw_spread))


def _mask_outline(
    rng: np.random.Generator, bridge: float, cupped: bool
) -> tuple[np.ndarray, tuple[float, float], tuple[float, float]]:
    """The outline, and the two points at image left where the ear loop is sewn on."""
    side = rng.uniform(21, 27) if cupped else rng.uniform(15, 23)
    upper = (side, bridge + (rng.uniform(13, 20) if cupped else rng.uniform(2, 11)))
    lower = (side + rng.uniform(2, 9), rng.uniform(94, 103))
    chin = rng.uniform(111, 123)
    cheek = (rng.uniform(34, 41), bridge + (upper[1] - bridge) * rng.uniform(0.3, 0.8))
    half = np.array(
        [(50, bridge - 1), cheek, upper, upper, (side, 85), lower, (lower[0] + 15, chin)]
    )
    corners = np.concatenate([half, mirrored(half)])
    return rounded(corners + rng.normal(0, 0.7, corners.shape)), upper, lower


def _ear_loops(
    rng: np.random.Generator, upper: tuple[float, float], lower: tuple[float, float]
) -> np.ndarray:
    ear = upper[0] - rng.uniform(4, 11)
    loops = [
        [(upper[0] + 3, upper[1] + 3), (ear, upper[1] - rng.uniform(6, 14))],
        [(lower[0] + 4, lower[1] + 2), (ear + 3, rng.uniform(80, 90))],
    ]
    return stroked(*loops, *map(mirrored, loops), width=rng.uniform(0.5, 2))


def _nose_and_chin(rng: np.random.Generator, bridge: float) -> np.ndarray:
    across = X - CENTRE
    nose = np.exp(-((across / 12) ** 2)) * np.exp(-(((Y - bridge - 13) / 15) ** 2))
    return nose * rng.uniform(4, 11) - (across**2 + (Y - 82) ** 2) * rng.uniform(0.002, 0.012)


def _wrinkles(rng: np.random.Generator) -> np.ndarray:
    creases = np.abs(noise(rng, rng.uniform(18, 45), rng.uniform(9, 20)))
    return creases * rng.uniform(0, 1.1) ** 2 + noise(rng, 16, 9) * rng.uniform(0.05, 0.35)


def _pleats(rng: np.random.Generator, bridge: float) -> np.ndarray:
    """Folds that are pinched at the sides and fan out over the nose and chin."""
    pinch = 1 + ((X - CENTRE) / 40) ** 2 * rng.uniform(0.3, 0.9)
    rows = (Y - bridge - rng.uniform(12, 24)) * pinch + noise(rng, 25) * rng.uniform(0.4, 1.5)
    sawtooth = rows / rng.uniform(9, 15)
    return blurred(sawtooth - np.floor(sawtooth), 0.6) * rng.uniform(2, 5)


def _decorate(canvas: Canvas, rng: np.random.Generator, body: np.ndarray) -> None:
    """Add a valve or a logo to some masks."""
    choice, x, y = rng.random(), rng.uniform(36, 76), rng.uniform(84, 98)
    if choice < 0.2:
        valve = oval(x, y, 7, 7, squareness=rng.uniform(2, 4))
        canvas.paint(filled(valve) * body, ACCENT if rng.random() < 0.5 else MAIN * 0.75)
        canvas.paint(stroked(valve, oval(x, y, 3, 3), closed=True) * body * 0.6, LIGHT * 0.35)
    elif choice < 0.45:
        logo = lettering(rng, x, y, rng.uniform(0.25, 0.65), rows=int(rng.integers(1, 3)))
        canvas.paint(logo * body, ACCENT if rng.random() < 0.6 else LIGHT)


# Scarves, bandanas and neck gaiters.


@bank(96)
def _scarves(rng: np.random.Generator) -> Sprite:
    canvas, light = Canvas(), rng.normal(0, 0.6)
    top, half_width = rng.uniform(60, 88), rng.uniform(42, 56)
    foot = half_width + rng.uniform(-14, 10)
    sides = [(-half_width, top - 25), (-half_width - 3, top + 8), (-foot, 122), (-foot, 150)]
    width = filled(rounded(np.add(sides + [(-x, y) for x, y in sides[::-1]], (CENTRE, 0))))
    inks = printed(rng, MAIN, plain_share=0.35)
    knit = np.sin(X * rng.uniform(1.2, 2.4) + noise(rng, 20)) * max(0, rng.uniform(-0.1, 0.1))
    fibres = knit + noise(rng, 1.6) * rng.uniform(0.01, 0.07)
    across = (X - CENTRE) / 45
    # Over the nose the cloth peaks; lower down it sags between the ears.
    sag = rng.uniform(-12, 2) if top < 72 else rng.uniform(2, 13)
    for _ in range(rng.integers(1, 4)):
        depth = Y - top + sag * across**2 + across * rng.normal(0, 4) + noise(rng, 28) * 1.2
        wrap = edge(depth) * width
        folds = np.sin(depth * rng.uniform(0.3, 0.6) + noise(rng, 45, 14) * 1.4)
        lit = slope(folds + noise(rng, 22, 6) * 0.4, light) * rng.uniform(0.12, 0.4)
        canvas.shade(1 - 0.45 * edge(depth / 6 + 0.4))
        canvas.paint(wrap, inks * (bulge(wrap, 3, light) + lit + fibres - 0.15 * across**2))
        canvas.shine(lit * wrap * 0.15)
        top, sag = top + rng.uniform(12, 22), rng.uniform(3, 16)
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.7), yaw=rng.normal(0, 4))


# Glasses.


@bank(128)
def _glasses(rng: np.random.Generator) -> Sprite:
    """Spectacles, of which only the frame occludes, and plain sunglasses."""
    canvas, dark = Canvas(), rng.random() < 0.6
    across = rng.uniform(13, 17)
    down = across * (rng.uniform(0.66, 0.95) if dark else rng.uniform(0.52, 0.9))
    x, y = min(_EYE_X, CENTRE - 3 - across), _EYE_Y + down * 0.2
    lens = np.add(_lens(rng, across, down), (x, y))
    if dark:
        _tint(canvas, rng, filled(lens, mirrored(lens)), y, down)

    weight, hinge = rng.choice([1, 1, 2, 2, 3]), y - down * rng.uniform(0.3, 0.6)
    inner, outer = x + across - 1, x - across
    bridge = [(inner, hinge + 1), (CENTRE, hinge - 0.5), (2 * CENTRE - inner, hinge + 1)]
    arm = [(outer, hinge), (outer - 4, hinge - 0.5), (outer - rng.uniform(6, 11), hinge + 2)]
    frame = np.maximum(
        stroked(lens, mirrored(lens), width=weight, closed=True),
        stroked(bridge, arm, mirrored(arm), width=weight),
    )
    if rng.random() < 0.3:  # a heavy brow line
        brow = lens[len(lens) // 2 + 1 :]
        frame = np.maximum(frame, stroked(brow, mirrored(brow), width=weight + 1))
    canvas.paint(frame, MAIN * (0.8 + noise(rng, 4) * rng.uniform(0, 0.25)))
    canvas.shine(slope(frame, rng.normal(0, 0.5)) * noise(rng, 9) * rng.uniform(0.1, 0.7))
    return canvas.sprite(palettes.eyewear, softness=rng.uniform(0.3, 0.5), yaw=rng.normal(0, 2))


def _lens(rng: np.random.Generator, across: float, down: float) -> np.ndarray:
    """The lens at image left, about its centre: round, square, cat-eye or aviator."""
    x, y = oval(0, 0, 1, 1, squareness=rng.uniform(2, 4)).T
    taper, droop, flat_top = rng.uniform(0, 0.18), rng.uniform(-0.22, 0.08), rng.uniform(0.7, 1)
    y = np.where(y < 0, y * flat_top, y * (1 + droop * x))
    return np.column_stack([x * (1 - taper * np.maximum(y, -0.2)) * across, y * down])


def _tint(
    canvas: Canvas, rng: np.random.Generator, lenses: np.ndarray, y: float, down: float
) -> None:
    fade = edge((Y - y) / (2 * down))
    reflection = edge(noise(rng, 7, 10) * rng.uniform(0.5, 2) - 1.5) * rng.uniform(0, 0.45)
    sky = (1 - fade) * rng.uniform(0, 0.12)
    opacity = min(1, rng.uniform(0.8, 1.15)) - fade * rng.uniform(0, 0.15)
    canvas.paint(lenses * opacity, ACCENT * (0.6 + 0.4 * fade) + LIGHT * (reflection + sky))


@bank(512)
def sunglasses(rng: np.random.Generator) -> Sprite:
    """Sunglasses in the shapes of `_LENSES`, with dark, faded or mirrored lenses."""
    canvas, style = Canvas(), rng.choice(list(_LENSES), p=_LENS_SHARES)
    across, gap = rng.uniform(12.5, 18), rng.uniform(2.5, 5)
    down = across * rng.uniform(0.75, 1.1)
    x, y = CENTRE - gap - across, rng.triangular(51, 54, 60)
    corners = np.array(_LENSES[style]) + rng.normal(0, 0.04, (6, 2))
    lens = rounded(corners * (across, down) + (x, y), passes=int(rng.integers(2, 4)))
    _tint_sunglasses(canvas, rng, filled(lens, mirrored(lens)), y, down)

    is_wire = rng.random() < (0.85 if style in ("aviator", "round") else 0.15)
    weight, brow = 1 if is_wire else rng.uniform(2, 4), lens[:, 1].min()
    inner, outer, hinge = CENTRE - gap, lens[:, 0].min(), brow + rng.uniform(3, 6)
    bridges = [[(inner - 1, hinge + 1), (CENTRE, hinge), (CENTRE + gap + 1, hinge + 1)]]
    if style == "aviator":
        bridges.append([(inner - 7, brow), (CENTRE + gap + 7, brow)])
    arm = [(outer + 1, hinge), (13, hinge), (5, hinge + rng.uniform(-1, 3))]
    frame = np.maximum(
        stroked(lens, mirrored(lens), width=weight, closed=True),
        stroked(*bridges, arm, mirrored(arm), width=weight * rng.uniform(1, 1.4)),
    )
    metal = LIGHT * rng.uniform(0.15, 0.8) * is_wire
    canvas.paint(frame * (0.75 if is_wire else 1), (MAIN + metal) * (0.8 + noise(rng, 5) * 0.15))
    canvas.shine(slope(frame, rng.normal(0, 0.5)) * noise(rng, 9) * rng.uniform(0, 0.4))
    return canvas.sprite(palettes.tinted, softness=rng.uniform(0.3, 0.7))


def _tint_sunglasses(
    canvas: Canvas, rng: np.random.Generator, lenses: np.ndarray, y: float, down: float
) -> None:
    lower = edge((Y - y) / (1.6 * down))
    opacity = min(1, rng.triangular(0.45, 0.95, 1.15))
    opacity *= 1 - lower * max(0, rng.uniform(-0.5, 0.45))
    # Both lenses mirror the same scene.
    scene = clouds(rng) + noise(rng, 60, 8) * rng.uniform(0, 1) - lower * rng.uniform(0, 2)
    scene = np.where(X < CENTRE, scene, np.roll(scene, round(rng.uniform(33, 39)), 1))
    glints = edge(scene * rng.uniform(0.5, 3) - rng.uniform(0, 3)) * 0.8 * rng.random() ** 2
    inks = ACCENT * (0.75 + 0.35 * lower + 0.12 * scene).clip(0) + LIGHT * blurred(glints, 0.4)
    canvas.paint(lenses * opacity, inks)


# Headwear.


@bank(64)
def caps(rng: np.random.Generator) -> Sprite:
    canvas, light, front = Canvas(), rng.normal(0, 0.6), rng.uniform(24, 42)
    crown = _crown(rng, front + 2 + 5 * _ACROSS**2)
    canvas.paint(crown, printed(rng, MAIN, plain_share=0.85) * _cloth(rng, crown, light))
    depth, curve = rng.uniform(7, 18), rng.uniform(4, 14)
    if rng.random() < 0.7:
        logo = lettering(rng, CENTRE, front - depth - 6, rng.uniform(0.35, 0.9), rows=1)
        canvas.paint(logo * crown, ACCENT if rng.random() < 0.5 else LIGHT)
    tip = front - 3 + curve * _ACROSS**2
    peak = edge(tip - Y) * edge(Y - tip + depth * (1 - 0.7 * _ACROSS**2))
    peak *= edge(rng.uniform(39, 46) - np.abs(X - CENTRE))
    ink = (MAIN if rng.random() < 0.75 else ACCENT) * rng.uniform(0.4, 1.1)
    canvas.paint(peak, ink * _cloth(rng, peak, light))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.8))


@bank(64)
def hats(rng: np.random.Generator) -> Sprite:
    """Knitted hats, and hats with a brim."""
    canvas, light, front = Canvas(), rng.normal(0, 0.6), rng.uniform(22, 40)
    hem = front + rng.uniform(3, 14) * _ACROSS**2
    crown = _crown(rng, hem)
    inks = printed(rng, MAIN, plain_share=0.6)
    if rng.random() < 0.55:
        ribs = np.sin(X * rng.uniform(1, 2.2)) * rng.uniform(0.02, 0.14)
        fold = 0.35 * np.exp(-((Y - hem + rng.uniform(12, 22)) ** 2) / 3)
        canvas.paint(crown, inks * (_cloth(rng, crown, light) + ribs - fold))
    else:
        canvas.paint(crown, inks * _cloth(rng, crown, light))
        canvas.paint(crown * edge(Y - front + rng.uniform(16, 24)), ACCENT * 0.7)
        lower = front + rng.uniform(-6, 8) * _ACROSS**2
        brim = edge(lower - Y) * edge(Y - lower + rng.uniform(6, 16))
        canvas.paint(brim, inks * _cloth(rng, brim, light) * rng.uniform(0.4, 1))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.8))


@bank(48)
def hoods(rng: np.random.Generator) -> Sprite:
    """Hoods, and headscarves, which lie closer."""
    canvas, light, top = Canvas(), rng.normal(0, 0.6), rng.uniform(14, 38)
    across, down = rng.uniform(32, 44), (rng.uniform(112, 130) - top) / 2
    opening = oval(CENTRE, top + down, across, down, rng.uniform(2, 2.8))
    cloth = filled(oval(CENTRE, 66, across + rng.uniform(14, 26), 85, 2.6)) * (1 - filled(opening))
    rings = np.hypot((X - CENTRE) / across, (Y - top - down) / down)
    folds = np.sin(rings * rng.uniform(10, 25) + noise(rng, 30) * 1.5)
    lit = _cloth(rng, cloth, light) + slope(folds, light) * rng.uniform(0.1, 0.4)
    canvas.paint(cloth, printed(rng, MAIN, plain_share=0.7) * lit * edge(rings * 4 - 4).clip(0.3))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.4, 0.9))


def _crown(rng: np.random.Generator, hem: np.ndarray) -> np.ndarray:
    dome = oval(CENTRE, 42, rng.uniform(42, 49), rng.uniform(46, 62), rng.uniform(2.2, 3))
    return filled(dome) * edge(hem - Y)


def _cloth(rng: np.random.Generator, area: np.ndarray, light: float) -> np.ndarray:
    grain = noise(rng, 1.6) * rng.uniform(0, 0.05) + noise(rng, 25) * rng.uniform(0, 0.08)
    return bulge(area, rng.uniform(3, 7), light) + grain
