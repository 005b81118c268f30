"""The judge of a hardening: it sets the model beside its original, under each kind of cover."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import masks
from masks.faces import Occluded
from masks.worn import Outfit
from msml.models.hardening.realigner import COVER_KINDS, Realigner
from msml.training.hardening.figures import (
    HeldOutEmbeddings,
    RealYardstick,
    Yardstick,
    is_no_worse,
)
from msml.training.hardening.photographing import draw_error, misplaced
from msml.training.storage.checkpoints import Scores

HELD_OUT, REAL = "held-out faces", "real photos"
#: The drawn covers, each with the kind that the re-aligner takes it for.
DRAWN: dict[str, tuple[str, masks.Occluder]] = {
    "mask": ("mask", Outfit(["worn_mask"])),
    "mask_and_cap": ("mask", Outfit(["worn_mask", "cap"])),
    "sunglasses": ("sunglasses", Outfit(["sunglasses"])),
    "hand_or_object": ("other", masks.occluder("mix", weights={"hand": 1, "object": 1})),
    "block": ("other", masks.occluder("block", share=0.3)),
}
_MOST_COVERED = 160
_DETECTOR_SEVERITY = 0.5
_FEWEST_PHOTOS_TO_SWITCH = 10

Embed = Callable[[Sequence[np.ndarray]], np.ndarray]


class RealPhotos(NamedTuple):
    """The user's aligned photos of real covers."""

    faces: list[np.ndarray]
    people: np.ndarray
    kinds: np.ndarray
    """Places in `COVER_KINDS`, or -1 where that is unknown."""


class Judgement(NamedTuple):
    original: Scores
    hardened: Scores
    faults: list[str]
    """Why the original is the better choice. Empty if it is not."""
    switched_off: list[str]
    """Sentences on the parts that did not earn their place."""
    threshold: float


def drawn_cover(face: np.ndarray, name: str, seed: int) -> Occluded:
    """`face` under one of `DRAWN`, and cropped as badly as a detector would crop it."""
    rng = np.random.default_rng([seed, list(DRAWN).index(name)])
    image, covered = DRAWN[name][1](face, rng)
    error = draw_error(rng, _DETECTOR_SEVERITY)
    return misplaced(image, error), misplaced(covered.view(np.uint8), error).view(bool)


class Judge:
    """`realigner` is the model's own. Its switches are turned off where a part does harm."""

    def __init__(
        self, original: Embed, model: Embed, realigner: Realigner | None, has_repairs: bool
    ) -> None:
        self._original, self._model, self._realigner = original, model, realigner
        self._has_repairs = has_repairs
        self._switched_off: list[str] = []

    def judge(
        self, faces: list[np.ndarray], threshold: float | None, real: RealPhotos | None
    ) -> Judgement:
        shown = {
            name: [drawn_cover(face, name, i)[0] for i, face in enumerate(faces[:_MOST_COVERED])]
            for name in DRAWN
        }

        def embedded(embed: Embed) -> HeldOutEmbeddings:
            return HeldOutEmbeddings(embed(faces), {name: embed(shown[name]) for name in DRAWN})

        original, model = embedded(self._original), embedded(self._model)
        yardstick = Yardstick(original.bare, threshold)
        if self._realigner is not None and not yardstick.keeps_bare_faces(model.bare):
            self._realigner.realigns.zero_()
            self._switched_off.append("Re-aligning is off, since the model changed bare faces.")
            model = embedded(self._model)
        for kind in COVER_KINDS[1:] if self._realigner else ():
            names = [name for name in DRAWN if DRAWN[name][0] == kind]
            self._switch(
                kind,
                [np.stack([each.covered[name] for name in names]) for each in (original, model)],
                lambda names=names: np.stack([self._model(shown[name]) for name in names]),  # type: ignore[misc]
                lambda a, b: yardstick.figures(*a)["lead"] >= yardstick.figures(*b)["lead"],
                "drawn covers",
            )
        before, after, faults = ({}, {}, []) if real is None else self._on_real(real, yardstick)
        if self._switched_off:
            model = embedded(self._model)
        return Judgement(
            before | _scores(yardstick, original),
            after | _scores(yardstick, model),
            faults + yardstick.faults(original, model),
            self._switched_off,
            yardstick.threshold,
        )

    def _on_real(self, real: RealPhotos, drawn: Yardstick) -> tuple[Scores, Scores, list[str]]:
        original, model = self._original(real.faces), self._model(real.faces)
        yardstick = RealYardstick(original, real.people, real.kinds == 0, drawn.threshold)
        groups = {kind: real.kinds == number for number, kind in enumerate(COVER_KINDS)}
        switched = len(self._switched_off)
        for kind in COVER_KINDS[1:] if self._realigner else ():
            rows = groups[kind]
            if rows.sum() < _FEWEST_PHOTOS_TO_SWITCH or not yardstick.figures(original, rows):
                continue

            def again(rows: np.ndarray = rows) -> np.ndarray:
                changed = model.copy()
                changed[rows] = self._model([real.faces[row] for row in np.flatnonzero(rows)])
                return changed

            def holds(a: np.ndarray, b: np.ndarray, rows: np.ndarray = rows) -> bool:
                return is_no_worse(*(yardstick.figures(each, rows) or {} for each in (a, b)))

            self._switch(kind, [original, model], again, holds, "your photos")
        if len(self._switched_off) > switched:
            model = self._model(real.faces)
        covered = real.kinds != 0
        groups["covered"] = covered if yardstick.figures(original, covered) else covered | True
        before, after = (
            {
                f"{REAL}/{name}": figures
                for name, rows in groups.items()
                if (figures := yardstick.figures(embeddings, rows))
            }
            for embeddings in (original, model)
        )
        is_sound = is_no_worse(after[f"{REAL}/covered"], before[f"{REAL}/covered"])
        return before, after, [] if is_sound else ["it accepts fewer of your real covered photos"]  # type: ignore[return-value]

    def _switch(
        self,
        kind: str,
        embeddings: list[np.ndarray],
        embed_again: Callable[[], np.ndarray],
        holds_against: Callable[[np.ndarray, np.ndarray], bool],
        evidence: str,
    ) -> None:
        """Keep each part on for `kind` only if the model does as well with it as without."""
        assert self._realigner is not None
        (original, model), number = embeddings, COVER_KINDS.index(kind)
        repairs, realigns = self._realigner.repairs, self._realigner.realigns
        if self._has_repairs and repairs[number]:
            allowed, repairs[number] = float(repairs[number]), 0
            realigned = embed_again()
            is_rival = holds_against(realigned, original) and not holds_against(model, realigned)
            if holds_against(model, original) and not is_rival:
                repairs[number] = allowed
                return
            model = realigned
            self._switched_off.append(
                f"The operators are off for the kind '{kind}': they gain nothing on {evidence}."
            )
        if realigns[number] and not holds_against(model, original):
            realigns[number] = 0
            self._switched_off.append(
                f"Re-aligning is off for the kind '{kind}': it gains nothing on {evidence}."
            )


def _scores(yardstick: Yardstick, model: HeldOutEmbeddings) -> Scores:
    rows = {name: yardstick.figures(draw) for name, draw in model.covered.items()}
    rows["covered"] = yardstick.figures(*model.covered.values())
    rows["clean"] = {"cosine": yardstick.bare_cosine(model.bare)}
    return {f"{HELD_OUT}/{name}": dict(row) for name, row in rows.items()}
