"""Whether a model beats its original, from embeddings of held-out faces or of real photos."""

from typing import NamedTuple

import numpy as np

from msml.metrics.thresholds import fit_threshold

FALSE_ACCEPT_RATE = 1e-3
_LEAST_BARE_COSINE = 0.98
_LEAST_GAIN = 0.005
# In standard deviations from the usual cosine of two faces. Beyond it, they may be one person.
_SAME_PERSON = 4.5
_MOST_USUAL_COSINE = 0.4
Figures = dict[str, float]


class HeldOutEmbeddings(NamedTuple):
    """Unit embeddings of the held-out faces."""

    bare: np.ndarray
    """(N, D)."""
    covered: dict[str, np.ndarray]
    """(n, D) for each drawn cover: the first n of those faces."""


class Yardstick:
    """The original's view of bare faces. Without `threshold`, one is fitted to its strangers.

    They are the gallery, as one that is already enrolled went through the original.
    """

    def __init__(self, gallery: np.ndarray, threshold: float | None) -> None:
        self._gallery = gallery
        cosines = gallery @ gallery.T
        others = ~np.eye(len(cosines), dtype=bool)
        self.usual_cosine = float(np.median(cosines[others]))
        spread = 1.4826 * np.median(np.abs(cosines[others] - self.usual_cosine))
        self._strangers = others & (cosines <= self.usual_cosine + _SAME_PERSON * spread)
        fitted = fit_threshold(cosines[self._strangers], FALSE_ACCEPT_RATE)
        self.threshold = fitted if threshold is None else threshold
        self._bare_false_accepts = float((cosines[self._strangers] > self.threshold).mean())

    @property
    def sees_one_person(self) -> bool:
        return self.usual_cosine > _MOST_USUAL_COSINE

    def figures(self, *draws: np.ndarray) -> Figures:
        """For covered faces, pooled over the `draws` (n, D)."""
        count = len(draws[0])
        own, strangers = self._own_cosines(*draws), self._strangers[:count]
        to_gallery = np.concatenate([(draw @ self._gallery.T)[strangers] for draw in draws])
        to_covered = np.concatenate([(draw @ draw.T)[strangers[:, :count]] for draw in draws])
        return {
            "cosine": float(own.mean()),
            "lead": float(own.mean() - fit_threshold(to_gallery, 0.01)),
            "true_accepts": float((own > self.threshold).mean()),
            "false_accepts": float((to_gallery > self.threshold).mean()),
            "false_accepts_both_covered": float((to_covered > self.threshold).mean()),
        }

    def bare_cosine(self, bare: np.ndarray) -> float:
        return float(self._own_cosines(bare).mean())

    def keeps_bare_faces(self, bare: np.ndarray) -> bool:
        return self.bare_cosine(bare) >= _LEAST_BARE_COSINE

    def faults(self, original: HeldOutEmbeddings, model: HeldOutEmbeddings) -> list[str]:
        """Why the original is the better choice. Empty if it is not."""
        old, new = original.covered.values(), model.covered.values()
        before, after, faults = self.figures(*old), self.figures(*new), []
        if not self.keeps_bare_faces(model.bare):
            cosine = self.bare_cosine(model.bare)
            faults.append(
                f"it changes bare faces (a cosine of {cosine:.3f} to the original's embeddings, "
                f"where {_LEAST_BARE_COSINE} is needed)"
            )
        gains = self._own_cosines(*new) - self._own_cosines(*old)
        if not (_is_clear(gains.mean(0)) and after["lead"] > before["lead"]):
            faults.append("it gains nothing on covered faces beyond noise")
        elif lost := [c for c, gain in zip(model.covered, gains, strict=True) if _is_clear(-gain)]:
            faults.append(f"it loses under a drawn cover ({', '.join(lost)})")
        pairs = max(1, self._strangers[: gains.shape[1], : gains.shape[1]].sum() / 2)
        for key in ("false_accepts", "false_accepts_both_covered"):
            usual = max(before[key], 2 * self._bare_false_accepts, 1 / pairs)
            if after[key] > usual + 2 * np.sqrt(usual / pairs):
                faults.append("it lets more covered strangers match")
                break
        return faults

    def _own_cosines(self, *draws: np.ndarray) -> np.ndarray:
        return (np.stack(draws) * self._gallery[: len(draws[0])]).sum(2)


def _is_clear(gains: np.ndarray) -> bool:
    return gains.mean() > max(2 * gains.std() / np.sqrt(len(gains)), _LEAST_GAIN)


class RealYardstick:
    """The original's view of labelled photos. A person's bare ones are enrolled, or else all."""

    def __init__(
        self, embeddings: np.ndarray, people: np.ndarray, is_bare: np.ndarray, threshold: float
    ) -> None:
        self._gallery, self._threshold = embeddings, threshold
        enrolled = is_bare | ~np.isin(people, people[is_bare])
        same = people[:, None] == people
        self._own = same & enrolled & ~np.eye(len(people), dtype=bool)
        self._strangers = ~same & enrolled

    def figures(self, embeddings: np.ndarray, rows: np.ndarray) -> Figures | None:
        """For these photos as probes. None if none of them has another of its person enrolled."""
        cosines = embeddings[rows] @ self._gallery.T
        own, strangers = cosines[self._own[rows]], cosines[self._strangers[rows]]
        if not own.size or not strangers.size:
            return None
        return {
            "photos": len(cosines),
            "true_accepts": float((own > self._threshold).mean()),
            "false_accepts": float((strangers > self._threshold).mean()),
            "true_accepts_refitted": float(
                (own > fit_threshold(strangers, FALSE_ACCEPT_RATE)).mean()
            ),
        }


def is_no_worse(figures: Figures, than: Figures) -> bool:
    """On real photos: in true accepts, at the fixed threshold and at a refitted one."""
    return all(figures[key] >= than[key] for key in ("true_accepts", "true_accepts_refitted"))
