"""The acceptance test: whether a hardened model beats its original, and which parts stay on.

The pairs are scored by `AllAgainstAll`, as in `msml-eval --all-pairs`. The original embeds the
gallery, as it did in a system that is deployed already, and each model embeds the probes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

import masks
from masks.faces import Occluded
from masks.worn import Outfit
from msml.metrics.intervals import paired_interval
from msml.metrics.similarity import HEADLINE_RATE, AllAgainstAll
from msml.models.onnx.realigner import COVER_KINDS, COVERS
from msml.terminal import format_table
from msml.training.hardening.real_photos import RealPhotos
from msml.training.hardening.samples import misplaced, random_error

HELD_OUT, REAL = "held-out faces", "real photos"
#: The synthetic occlusions that are drawn on held-out faces, each with its kind among `COVERS`.
DRAWN: dict[str, tuple[str, masks.Occluder]] = {
    "mask": ("mask", Outfit(["worn_mask"])),
    "mask_and_cap": ("mask", Outfit(["worn_mask", "cap"])),
    "sunglasses": ("sunglasses", Outfit(["sunglasses"])),
    "hand_or_object": ("other", masks.occluder("mix", weights={"hand": 1, "object": 1})),
    "block": ("other", masks.occluder("block", share=0.3)),
}
#: Recognisers know real sunglasses, so repairs that were learnt on drawn ones do harm.
REPAIRED = ("mask", "other")
_MOST_COVERED = 160
_DETECTOR_SEVERITY = 0.5
_FEWEST_PHOTOS_TO_SWITCH = 10
_LEAST_BARE_COSINE, _LEAST_GAIN = 0.98, 0.005
# In standard deviations from the usual cosine of two faces. Beyond it, they may be one person.
_SAME_PERSON = 4.5
_COVER_NAMES = {"mask": "masks", "sunglasses": "sunglasses", "other": "other covers"}
_LABELS = {"covered": "all covered", "other": "other cover", "clean": "bare"}

Metrics = dict[str, float]
Scores = dict[str, Metrics]
_Columns = dict[str, tuple[str, Callable[[float], str]]]


class Embedder(Protocol):
    def embed(self, faces: Sequence[np.ndarray], *, flip: bool) -> np.ndarray: ...


class Switches(NamedTuple):
    """The kinds of occlusion for which each part is on."""

    realigns: tuple[str, ...] = COVERS
    repairs: tuple[str, ...] = ()


class AcceptanceResult(NamedTuple):
    """The result of an `AcceptanceTest`. Scores are keyed as in `real photos/mask`."""

    original: Scores
    hardened: Scores
    """Of the model with `switches`."""
    switches: Switches
    faults: list[str]
    """Why that model is rejected. Empty if it is accepted."""
    notes: list[str]
    """A sentence for each part that was switched off."""
    threshold: float


def drawn_cover(face: np.ndarray, name: str, seed: int) -> Occluded:
    """`face` under one of `DRAWN`, and cropped as badly as a detector would crop it."""
    rng = np.random.default_rng([seed, list(DRAWN).index(name)])
    image, covered = DRAWN[name][1](face, rng)
    error = random_error(rng, _DETECTOR_SEVERITY)
    return misplaced(image, error), misplaced(covered.view(np.uint8), error).view(bool)


class _Matches(NamedTuple):
    """How one model's probes match a gallery.

    Among the `metrics`, `true_accepts` and `false_accepts` are the TAR and FAR at the fixed
    threshold, and `true_accepts_refitted` is the TAR at a FAR of 1e-3. `cosine` is the genuine
    pairs' mean, and `lead` is how far that lies above the impostors' 99th percentile.
    """

    metrics: Metrics
    cosines: np.ndarray
    """Of each genuine pair."""
    refitted: np.ndarray
    """Whether each is accepted at a threshold that is fitted to these probes' impostors."""
    people: np.ndarray
    """The person of each genuine pair."""

    @classmethod
    def of(cls, pairs: AllAgainstAll, people: np.ndarray, threshold: float) -> "_Matches | None":
        """None without pairs of both kinds."""
        scores = pairs.scores([HEADLINE_RATE], HEADLINE_RATE)
        if scores.tar is None or scores.threshold is None:
            return None
        true, false = pairs.accepts(lambda _, cosines: cosines > threshold)
        own = scores.same_similarity
        metrics = {
            "cosine": float(own.mean()),
            "lead": float(own.mean() - pairs.impostors(0.01)[0].threshold(0.01)),
            "true_accepts": float(true.mean()),
            "false_accepts": float(false.sum() / scores.strangers),
            "true_accepts_refitted": scores.tar,
        }
        return cls(metrics, own, own > scores.threshold, people[scores.same_probe])

    def accepts_fewer(self, than: "_Matches") -> bool:
        """At the fixed threshold, or by more than chance at a refitted one, which is noisier."""
        if self.metrics["true_accepts"] < than.metrics["true_accepts"]:
            return True
        return len(self.people) > 1 and paired_interval(self.refitted, than.refitted).high < 0

    def accepts_more(self, than: "_Matches") -> bool:
        keys = ("true_accepts", "true_accepts_refitted")
        gain = sum(self.metrics[key] - than.metrics[key] for key in keys)
        return gain > 0 and not self.accepts_fewer(than)

    def is_closer(self, than: "_Matches") -> bool:
        """Whether genuine pairs come closer, beyond chance."""
        gain = paired_interval(self.cosines, than.cosines, self.people)
        return gain.low > 0 and gain.difference > _LEAST_GAIN

    def beats(self, other: "_Matches") -> bool:
        """Whether genuine pairs come closer, and by more than impostors do."""
        return self.is_closer(other) and self.metrics["lead"] > other.metrics["lead"]


class AcceptanceTest:
    """Compares a hardened model with its original, on held-out faces, real photos or both.

    Args:
        original: The recogniser before hardening.
        hardened: Gives the hardened model with some switches.
        threshold: The original's. Without one, it is fitted to a FAR of 1e-3 on clean faces.
        held_out: Clean crops without labels, on which each of `DRAWN` is drawn.
        real: The user's photos of real occlusions.
        is_stated: Whether the model's maker or a user chose the threshold, and not MSML.
    """

    def __init__(
        self,
        original: Embedder,
        hardened: Callable[[Switches], Embedder],
        threshold: float | None,
        held_out: Sequence[np.ndarray] = (),
        real: RealPhotos | None = None,
        is_stated: bool = False,
    ) -> None:
        self._original, self._hardened, self._real = original, hardened, real
        # MSML fits its thresholds on the sum of a face's and its mirror image's embeddings.
        self._flip = threshold is not None and not is_stated
        self._faces: dict[str, Sequence[np.ndarray]] = {REAL: real.faces} if real else {}
        self._embedded: dict[tuple[Switches | None, str], np.ndarray] = {}
        self._notes: list[str] = []
        if held_out:
            bare = original.embed(held_out, flip=self._flip)
            rows = one_of_each_person(bare)
            self._faces["clean"] = [held_out[row] for row in rows]
            self._embedded[None, "clean"] = bare[rows]
            for name in DRAWN:
                shown = enumerate(self._faces["clean"][:_MOST_COVERED])
                self._faces[name] = [drawn_cover(face, name, seed)[0] for seed, face in shown]
        if threshold is None:
            if real is None:
                gallery = self._embed(None, "clean"), np.arange(len(self._faces["clean"]))
            else:
                gallery = self._embed(None, REAL)[real.enrolled], real.people[real.enrolled]
            impostors, _ = AllAgainstAll(*gallery, *gallery).impostors(HEADLINE_RATE)
            threshold = impostors.threshold(HEADLINE_RATE)
        self._threshold = threshold

    def run(self, repairs: tuple[str, ...] = (), can_switch: bool = True) -> AcceptanceResult:
        """Choose the switches, and then test the model that has them.

        `repairs` are the kinds of occlusion for which it has trained repairs. Unless it
        `can_switch` its parts, it is taken whole or not at all.
        """
        alone = Switches(tuple(filter(self._keeps_realigning, COVERS)))
        switches = alone._replace(repairs=repairs)
        gaining = tuple(kind for kind in repairs if self._keeps_repairs(kind, switches, alone))
        if can_switch:
            switches = alone._replace(repairs=gaining)
        faults = self._faults(switches)
        if repairs and not gaining:
            faults.append("its repairs gain nothing beyond the re-aligner alone")
        notes = self._notes if can_switch else []
        scores = self._scores(None), self._scores(switches)
        return AcceptanceResult(*scores, switches, faults, notes, self._threshold)

    def _keeps_realigning(self, kind: str) -> bool:
        """It gains on real occlusions with every model measured, so only real ones overrule it."""
        before, after = (self._on_many_real(each, kind) for each in (None, Switches()))
        if before and after and after.accepts_fewer(before):
            self._notes.append(
                f"Re-aligning is off under {_COVER_NAMES[kind]}, where it loses on your photos."
            )
            return False
        return True

    def _keeps_repairs(self, kind: str, repaired: Switches, alone: Switches) -> bool:
        """Whether they beat the re-aligner alone: on real photos if there are enough, or drawn."""
        names = [name for name in DRAWN if DRAWN[name][0] == kind]
        before, after = (self._on_many_real(each, kind) for each in (alone, repaired))
        if before and after:
            gains, evidence = after.accepts_more(before), "your photos"
        else:
            before, after = (self._on_drawn(each, names) for each in (alone, repaired))
            gains, evidence = after.beats(before), "drawn covers"
        if not gains:
            self._notes.append(
                f"The repairs are off under {_COVER_NAMES[kind]}, where the re-aligner alone does "
                f"as well on {evidence}."
            )
        return gains

    def _faults(self, switches: Switches) -> list[str]:
        faults = []
        if not (switches.realigns or switches.repairs):
            faults.append("it loses under every kind of cover")
        # All photos count here, since a cover that nothing notices is among the bare ones.
        for kinds, which in ((COVERS, "real covered photos"), (COVER_KINDS, "real photos")):
            before, after = (self._on_real(each, kinds) for each in (None, switches))
            if before and after and after.accepts_fewer(before):
                faults.append(f"it accepts fewer of your {which}")
                break
        return faults + (self._faults_on_drawn(switches) if "clean" in self._faces else [])

    def _faults_on_drawn(self, switches: Switches) -> list[str]:
        faults, both = [], (None, switches)
        bare, changed = (self._on_drawn(each, ["clean"]).metrics for each in both)
        if changed["cosine"] < _LEAST_BARE_COSINE:
            faults.append(
                f"it changes bare faces (a cosine of {changed['cosine']:.3f} to the original's "
                f"embeddings, where {_LEAST_BARE_COSINE} is needed)"
            )
        before, after = (self._on_drawn(each, list(DRAWN)) for each in both)
        lost = [
            name.replace("_", " ")
            for name in DRAWN
            if self._on_drawn(None, [name]).is_closer(self._on_drawn(switches, [name]))
        ]
        if not after.beats(before):
            faults.append("it gains nothing on covered faces beyond noise")
        elif lost:
            faults.append(f"it loses under a drawn cover ({', '.join(lost)})")
        count = len(self._faces["block"])
        pairs = max(1, count * (count - 1) / 2)
        for key in ("false_accepts", "false_accepts_both_covered"):
            usual = max(before.metrics[key], 2 * bare["false_accepts"], 1 / pairs)
            if after.metrics[key] > usual + 2 * np.sqrt(usual / pairs):
                return [*faults, "it lets more covered strangers match"]
        return faults

    def _scores(self, switches: Switches | None) -> Scores:
        groups = {kind: [kind] for kind in COVER_KINDS} | {"covered": list(COVERS)}
        found = {f"{REAL}/{name}": self._on_real(switches, kinds) for name, kinds in groups.items()}
        scores = {name: accepts.metrics for name, accepts in found.items() if accepts}
        if "clean" in self._faces:
            groups = {name: [name] for name in DRAWN} | {"covered": list(DRAWN), "clean": ["clean"]}
            for name, names in groups.items():
                scores[f"{HELD_OUT}/{name}"] = self._on_drawn(switches, names).metrics
            scores[f"{HELD_OUT}/clean"] = {"cosine": scores[f"{HELD_OUT}/clean"]["cosine"]}
        return scores

    def _on_drawn(self, switches: Switches | None, names: list[str]) -> _Matches:
        """Under these of `DRAWN`. A probe's genuine pair is with the photo that it is drawn on."""
        gallery = self._embed(None, "clean")
        probes = [self._embed(switches, name) for name in names]
        own = np.arange(len(probes[0]))
        people = np.tile(own, len(probes))
        pairs = AllAgainstAll(np.concatenate(probes), people, gallery, np.arange(len(gallery)))
        accepts = _Matches.of(pairs, people, self._threshold)
        assert accepts is not None
        false = [
            AllAgainstAll(each, own, each, own).accepts(lambda _, c: c > self._threshold)[1].mean()
            for each in probes
        ]
        accepts.metrics["false_accepts_both_covered"] = float(np.mean(false) / (len(own) - 1))
        return accepts

    def _on_real(self, switches: Switches | None, kinds: Sequence[str]) -> _Matches | None:
        """With the real photos of these kinds as probes. None if they make no pairs."""
        if (real := self._real) is None or not (asked := np.isin(real.kinds, kinds)).any():
            return None
        enrolled, people = real.enrolled, real.people[asked]
        itself = np.where(enrolled, np.cumsum(enrolled) - 1, -1)[asked]
        probes, gallery = self._embed(switches, REAL)[asked], self._embed(None, REAL)[enrolled]
        pairs = AllAgainstAll(probes, people, gallery, real.people[enrolled], itself)
        if accepts := _Matches.of(pairs, people, self._threshold):
            accepts.metrics["photos"] = len(people)
        return accepts

    def _on_many_real(self, switches: Switches | None, kind: str) -> _Matches | None:
        if self._real is None or (self._real.kinds == kind).sum() < _FEWEST_PHOTOS_TO_SWITCH:
            return None
        return self._on_real(switches, [kind])

    def _embed(self, switches: Switches | None, name: str) -> np.ndarray:
        """The embeddings of the faces called `name`. Without `switches`, by the original."""
        if (switches, name) not in self._embedded:
            model = self._original if switches is None else self._hardened(switches)
            self._embedded[switches, name] = model.embed(self._faces[name], flip=self._flip)
        return self._embedded[switches, name]


def usual_cosine(embeddings: np.ndarray) -> tuple[float, float]:
    """The median cosine between two of these unit embeddings, and a robust spread around it."""
    cosines = (embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)]
    median = float(np.median(cosines))
    return median, float(1.4826 * np.median(np.abs(cosines - median)))


def one_of_each_person(embeddings: np.ndarray) -> np.ndarray:
    """The rows that are like no earlier one. Held-out faces have no labels, and people recur."""
    median, spread = usual_cosine(embeddings)
    is_repeat = np.triu(embeddings @ embeddings.T > median + _SAME_PERSON * spread, 1).any(0)
    return np.flatnonzero(~is_repeat)


def closing_tables(outcome: AcceptanceResult, is_original_threshold: bool) -> str:
    """The original beside the hardened model, for each kind of occlusion."""

    def in_a_thousand(share: float) -> str:
        return f"{1000 * share:.1f}"

    accepts: _Columns = {
        "true_accepts": ("accepted", "{:.1%}".format),
        "false_accepts": ("strangers in 1,000", in_a_thousand),
    }
    refitted: _Columns = {
        "true_accepts_refitted": ("accepted, refitted to 1 in 1,000", "{:.1%}".format)
    }
    both: _Columns = {"false_accepts_both_covered": ("if both covered", in_a_thousand)}
    cosine: _Columns = {"cosine": ("cosine to own face", "{:.3f}".format)}
    whose = "the original's" if is_original_threshold else "fitted to 1 bare stranger in 1,000"
    parts = [f"Original → hardened, with matches at a cosine of {outcome.threshold:.3f} ({whose})."]
    if real := _table(outcome, REAL, accepts | refitted):
        parts.append(f"Your real photos, against those that the original enrolled:\n{real}")
    if drawn := _table(outcome, HELD_OUT, cosine | accepts | both):
        parts += [
            f"Drawn covers on held-out faces, with a detector's errors simulated:\n{drawn}",
            "Those covers are drawn, and each face is matched to its own photo, so real covers "
            + ("gain less." if real else "gain less. --real FOLDER measures them on your photos."),
        ]
    return "\n".join([*parts, *outcome.notes])


def _table(outcome: AcceptanceResult, source: str, columns: _Columns) -> str:
    rows = []
    for name, after in outcome.hardened.items():
        if name.startswith(f"{source}/"):
            kind, before = name.partition("/")[2], outcome.original[name]
            label = _LABELS.get(kind, kind.replace("_", " "))
            cells = [
                f"{show(before[key])} → {show(after[key])}" if key in after else None
                for key, (_, show) in columns.items()
            ]
            rows.append([f"{label} ({after['photos']:,})" if "photos" in after else label, *cells])
    return format_table(["", *(title for title, _ in columns.values())], rows) if rows else ""
