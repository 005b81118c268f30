"""Whether a model beats its original, from embeddings of faces that have no labels."""

from typing import NamedTuple

import numpy as np

FALSE_ACCEPT_RATE = 1e-3
_LEAST_BARE_COSINE = 0.98
_LEAST_GAIN = 0.005
# In standard deviations from the usual cosine of two faces. Beyond it, they may be one person.
_SAME_PERSON = 4.5
_MOST_USUAL_COSINE = 0.4


class Embedded(NamedTuple):
    """Unit embeddings of the held-out faces."""

    bare: np.ndarray
    """(N, D)."""
    covered: np.ndarray
    """(draws, N, D)."""


class Yardstick:
    """The original's view of the faces. Without `threshold`, one is fitted to its strangers."""

    def __init__(self, original: Embedded, threshold: float | None) -> None:
        self._original = original
        cosines = original.bare @ original.bare.T
        others = ~np.eye(len(cosines), dtype=bool)
        self.usual_cosine = float(np.median(cosines[others]))
        spread = 1.4826 * np.median(np.abs(cosines[others] - self.usual_cosine))
        self._strangers = others & (cosines <= self.usual_cosine + _SAME_PERSON * spread)
        fitted = float(np.quantile(cosines[self._strangers], 1 - FALSE_ACCEPT_RATE))
        self.threshold = fitted if threshold is None else threshold
        self._bare_false_accepts = float((cosines[self._strangers] > self.threshold).mean())

    @property
    def sees_one_person(self) -> bool:
        return self.usual_cosine > _MOST_USUAL_COSINE

    def figures(self, model: Embedded) -> dict[str, dict[str, float]]:
        """The gallery goes through the original, as one that is already enrolled does."""
        own, gallery = self._own_cosines(model), self._original.bare
        to_gallery = np.concatenate([(draw @ gallery.T)[self._strangers] for draw in model.covered])
        to_covered = np.concatenate(
            [(a @ b.T)[self._strangers] for a in model.covered for b in model.covered]
        )
        return {
            "clean": {"cosine": float((model.bare * gallery).sum(1).mean())},
            "covered": {
                "cosine": float(own.mean()),
                "lead": float(own.mean() - np.quantile(to_gallery, 0.99)),
                "true_accepts": float((own > self.threshold).mean()),
                "false_accepts": float((to_gallery > self.threshold).mean()),
                "false_accepts_both_covered": float((to_covered > self.threshold).mean()),
            },
        }

    def faults(self, model: Embedded) -> list[str]:
        """Why the original is the better choice. Empty if it is not."""
        before, after = self.figures(self._original), self.figures(model)
        faults = []
        if not after["clean"]["cosine"] >= _LEAST_BARE_COSINE:
            faults.append(
                f"it changes bare faces (a cosine of {after['clean']['cosine']:.3f} to the "
                f"original's embeddings, where {_LEAST_BARE_COSINE} is needed)"
            )
        gains = (self._own_cosines(model) - self._own_cosines(self._original)).mean(0)
        noise = 2 * gains.std() / np.sqrt(len(gains))
        leads = after["covered"]["lead"] > before["covered"]["lead"]
        if not (gains.mean() > max(noise, _LEAST_GAIN) and leads):
            faults.append("it gains nothing on covered faces beyond noise")
        pairs = self._strangers.sum() / 2
        for key in ("false_accepts", "false_accepts_both_covered"):
            usual = max(before["covered"][key], 2 * self._bare_false_accepts, 1 / pairs)
            if after["covered"][key] > usual + 2 * np.sqrt(usual / pairs):
                faults.append("it lets more covered strangers match")
                break
        return faults

    def _own_cosines(self, model: Embedded) -> np.ndarray:
        return (model.covered * self._original.bare).sum(2)
