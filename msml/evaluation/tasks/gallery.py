"""`--all-pairs` and `--identify`: verification and identification of probes against a gallery."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from msml.data.faces import spread
from msml.errors import MSMLError
from msml.evaluation.conditions import Condition, Occlusion
from msml.evaluation.distractors import Distractors
from msml.evaluation.embedding import ModelOutput
from msml.evaluation.scores import ALL_PAIRS_RATES, HEADLINE_RATE, mean_of_defined
from msml.evaluation.sets import People
from msml.evaluation.study import FixedThreshold, Study
from msml.evaluation.tasks.base import Chosen, Mistake, Outcome, ScoringTask, means
from msml.inference.decisions import Rule
from msml.metrics import roc
from msml.metrics.iou import pooled_iou
from msml.metrics.similarity import AllAgainstAll, GenuinePairs, Search, normalized, rank_among

# Clean faces are shifted by under 0.01, profiles by 0.02 to 0.03, and occluded ones by over 0.05.
# The limit lies nearer the second figure where few people make the shift uncertain.
_SHIFT_LIMITS = (0.015, 0.03)
_Trials = Mapping[str, Sequence[np.ndarray]]
"""By a figure's key: for each repeat, its value for each pair or probe."""


class GalleryTask(ScoringTask):
    """One set of probes, and the gallery that it is compared with."""

    flip: bool
    """Whether an embedding includes the mirror image's."""

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        super().__init__(study, gallery.name, len(probes.people))
        self.set_name = self.details["probes"] = probes.name
        self.alongside: Sequence[GalleryTask] = [self]
        """The tasks of all probe sets of this gallery."""
        self._gallery, self._probes = gallery, probes
        self._itself = probes.rows_in(gallery)
        faces = Counter(gallery.people.tolist())
        own_faces = np.array([faces[person] for person in probes.people])
        self._genuine_counts = own_faces - (self._itself >= 0)
        self._first_searches: dict[tuple[str, Condition], tuple[Search, FixedThreshold | None]] = {}
        """By model and condition: the first repeat, in which `mistakes` looks."""
        sets = {each.name: each.left_out for each in (gallery, probes) if each.left_out is not None}
        if sets:
            self.details["left_out"] = [photo for each in sets.values() for photo in each]
        if study.groups is not None:
            self.groups = study.groups.split(probes.names_for_groups(), probes.name)

    @property
    def baseline(self) -> "GalleryTask":
        """The first probe set that looks as clean as the gallery, or else the one most like it."""
        if len(self.alongside) == 1:
            return self
        return min(self.alongside, key=lambda task: task.shift)

    @cached_property
    def shift(self) -> float:
        """How far all people's probes lie in one direction from their gallery faces.

        A face mask moves everyone alike. This is the mean cosine between two people's steps from
        gallery to probes, or 0 where that is as small as it is for clean faces.
        """
        probes, gallery = self._embed_sides(self.study.original, None)
        people = np.intersect1d(self._probes.people, self._gallery.people)
        steps = [
            normalized(probes.embeddings[self._probes.people == person]).mean(axis=0)
            - normalized(gallery.embeddings[self._gallery.people == person]).mean(axis=0)
            for person in people[spread(len(people), 200)]
        ]
        directions = normalized(np.array(steps))
        cosines = (directions @ directions.T)[np.triu_indices(len(steps), 1)]
        if len(cosines) < 2:
            return 1
        shift, noise = float(cosines.mean()), float(cosines.std() / np.sqrt(len(cosines)))
        return 0 if shift < np.clip(3 * noise, *_SHIFT_LIMITS) else shift

    def sample(self, count: int) -> list[np.ndarray]:
        positions = self._gallery.positions
        return [self._gallery.read(positions[at]) for at in spread(len(positions), count)]

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The worst errors. Without a threshold, those are the impostors who rank first."""
        if (name, condition) not in self._first_searches:
            return []
        found, fixed = self._first_searches[name, condition]
        genuine, impostor = found.genuine_similarity, found.impostor_similarity
        enrolled, mistakes = np.isfinite(genuine), []
        rejected = enrolled & (genuine <= (fixed.cosine if fixed else -np.inf))
        accepted = impostor > fixed.cosine if fixed else enrolled & (impostor >= genuine)
        for same, wrong, faces, similarity in (
            (True, np.flatnonzero(rejected), found.genuine_face, genuine),
            (False, np.flatnonzero(accepted), found.impostor_face, impostor),
        ):
            worst_first = np.argsort(similarity[wrong] * (1 if same else -1), kind="stable")
            for probe in wrong[worst_first][: self.mistakes_of_a_kind]:
                pair = self._probes.face(probe), self._gallery.face(faces[probe])
                seen = self._as_seen(name, condition, *pair)
                if self.set_name != self.source:
                    seen[0] = seen[0]._replace(set_name=self.set_name)
                    seen[1] = seen[1]._replace(set_name=self.source)
                mistakes.append(Mistake(same, float(similarity[probe]), seen))
        return mistakes

    def _on_gallery(self, occlusion: Occlusion | None) -> Occlusion | None:
        return super()._on_gallery(occlusion and _redrawn(occlusion))

    def _embed_sides(
        self, name: str, occlusion: Occlusion | None, mirrored: bool = False
    ) -> tuple[ModelOutput, ModelOutput]:
        """The probes, and the gallery as the study has it embedded. `mirrored` overrules `flip`."""
        enroller = self.study.enroller(name)
        gallery = self._embed(self._gallery, enroller, self._on_gallery(occlusion), mirrored)
        return self._embed(self._probes, name, occlusion, mirrored), gallery

    def _embed(
        self, people: People, name: str, occlusion: Occlusion | None, mirrored: bool
    ) -> ModelOutput:
        flip, decides = mirrored or self.flip, mirrored or self.kind == "identify"
        embedder = self.study.embedder(name, people.read, people.name, flip, decides)
        return embedder.embed(people.positions, occlusion)

    def _compare(
        self, probes: ModelOutput, gallery: ModelOutput, chosen: Chosen = slice(None)
    ) -> AllAgainstAll:
        asked = probes.embeddings[chosen], self._probes.people[chosen]
        return AllAgainstAll(*asked, gallery.embeddings, self._gallery.people, self._itself[chosen])

    def _as_mask(self, chosen: Chosen) -> np.ndarray:
        return np.ones(len(self._itself), bool) if isinstance(chosen, slice) else chosen


class AllPairs(GalleryTask):
    """Verification of every probe against every gallery face, as a deployed system would do it."""

    kind = "all_pairs"
    headline = "tar"
    usual_rates = ALL_PAIRS_RATES
    usual_headline_rate = HEADLINE_RATE
    flip = False

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        if len({*gallery.people.tolist(), *probes.people.tolist()}) < 2:
            raise MSMLError(
                f"{gallery.name} and its probes show one person, so there are no strangers to "
                "set a threshold by. Add other people."
            )
        super().__init__(gallery, probes, study)
        self.details["gallery_faces"] = len(gallery.people)
        self._clean_thresholds: dict[str, FixedThreshold | None] = {}

    def _measure(self, name: str, condition: Condition) -> Callable[[Chosen], Outcome]:
        study, baseline = self.study, self.baseline
        assert isinstance(baseline, AllPairs)
        fixed = study.deployed_threshold(name) or baseline._clean_threshold(study.enroller(name))
        rule, is_mirrored = study.calibrated_rule(name), bool(fixed and fixed.is_mirrored)
        # Each decides on embeddings of the kind that it was fitted on.
        deciders = [("", fixed, is_mirrored), ("calibrated_", rule, True)]
        draws, true, false = [], defaultdict(list), defaultdict(list)
        for occlusion in study.draws(condition):
            embedded = {False: self._embed_draw(name, occlusion, mirrored=False)}
            if is_mirrored or rule:
                embedded[True] = self._embed_draw(name, occlusion, mirrored=True)
            draws.append(embedded[False][:2])
            if len(draws) == 1:
                found = self._compare(*embedded[is_mirrored][:2]).search()
                self._first_searches[name, condition] = found, fixed
            for prefix, decider, mirrored in deciders:
                if decider is None:
                    continue
                probes, gallery, occluded = embedded[mirrored]
                genuine, impostors = self._accepts(decider, probes, gallery)
                true[f"{prefix}true_accepts"].append(genuine)
                false[f"{prefix}false_accepts"].append(impostors)
                if occluded:
                    _, impostors = self._accepts(decider, probes, occluded)
                    false[f"{prefix}false_accepts_both_covered"].append(impostors)
        return partial(self._summarise, draws, fixed, true, false)

    def _embed_draw(
        self, name: str, occlusion: Occlusion | None, mirrored: bool
    ) -> tuple[ModelOutput, ModelOutput, ModelOutput | None]:
        """The probes, the gallery, and the gallery occluded and embedded as the probes are.

        The last shows whether the model takes two occluded impostors for one person.
        """
        redrawn = occlusion and _redrawn(occlusion)
        occluded = self._embed(self._gallery, name, redrawn, mirrored) if redrawn else None
        return *self._embed_sides(name, occlusion, mirrored), occluded

    def _accepts(
        self, decider: FixedThreshold | Rule, probes: ModelOutput, gallery: ModelOutput
    ) -> tuple[np.ndarray, np.ndarray]:
        def decide(rows: slice, similarity: np.ndarray) -> np.ndarray:
            if isinstance(decider, FixedThreshold):
                return similarity > decider.cosine
            return probes.take(rows).accepted_with(gallery, decider, paired=False)

        return self._compare(probes, gallery).accepts(decide)

    def _clean_threshold(self, name: str) -> FixedThreshold | None:
        """The one that keeps the FAR on these probes if they are clean, or else in the gallery."""
        if name not in self._clean_thresholds:
            probes, gallery = self._embed_sides(name, None)
            enrolled, far = (gallery.embeddings, self._gallery.people), self.details["far"]
            is_clean = self.set_name == self.source or self.shift == 0
            pairs = self._compare(probes, gallery) if is_clean else AllAgainstAll(*enrolled * 2)
            impostors, _ = pairs.impostors(far)
            self._clean_thresholds[name] = (
                FixedThreshold(impostors.threshold(far), "bare_faces" if is_clean else "gallery")
                if impostors.count
                else None
            )
        return self._clean_thresholds[name]

    def _summarise(
        self,
        draws: Sequence[tuple[ModelOutput, ModelOutput]],
        fixed: FixedThreshold | None,
        true_accepts: _Trials,
        false_accepts: _Trials,
        chosen: Chosen,
    ) -> Outcome:
        far, names = self.details["far"], self._probes.people[chosen]
        runs = [self._compare(*draw, chosen).scores(self.rates, far) for draw in draws]
        curves, impostors = [run.roc for run in runs if run.roc], runs[0].strangers
        true = _over_repeats(true_accepts, self._as_mask(chosen).repeat(self._genuine_counts))
        if curves:
            true["tar"] = np.mean([run.same_similarity > run.threshold for run in runs], axis=0)
        # Scaled so that the mean over the probes is the share of all impostor pairs.
        counts = _over_repeats(false_accepts, chosen) if impostors else {}
        false = {key: each * len(names) / impostors for key, each in counts.items()}
        # Where the gallery is its own probes, each two impostors meet twice.
        distinct = impostors // 2 if (self._itself >= 0).all() else impostors
        figures: dict[str, Any] = {
            **dict.fromkeys(("tar", "true_accepts", "false_accepts", "false_accepts_both_covered")),
            **means(true | false),
            "threshold": mean_of_defined(run.threshold for run in runs),
            **self._threshold_figures(fixed),
            **self._roc_figures(curves, distinct),
            # The curve is made from a histogram, and these are exact.
            "tar_at_far": {
                roc.rate_key(rate): mean_of_defined(run.tar_at_far[rate] for run in runs)
                for rate in self.rates
            },
            "iou": pooled_iou([probes.overlaps[chosen] for probes, _ in draws]),
        }
        people = dict.fromkeys(true, names[runs[0].same_probe]) | dict.fromkeys(false, names)
        return Outcome(figures, true | false, roc.mean_curve(curves), people)


class _Searches(NamedTuple):
    """One repeat of identification. A search is for a genuine pair, with others ranked ahead."""

    genuine: GenuinePairs
    people_ahead: np.ndarray
    distractors_ahead: np.ndarray
    best_impostor: np.ndarray
    """For each probe, its highest similarity to another person or a distractor."""
    overlaps: np.ndarray


class Identification(GalleryTask):
    """A search for each probe's person, among the enrolled people and any distractors.

    `each_in_turn` is MegaFace's protocol: every gallery face of the probe's person makes a search
    of its own, in which it stands alone among the distractors.
    """

    kind = "identify"
    headline = "rank_1"
    usual_rates = (1e-1, 1e-2, 1e-3)

    def __init__(
        self,
        gallery: People,
        probes: People,
        study: Study,
        distractors: Distractors | None,
        each_in_turn: bool,
    ) -> None:
        super().__init__(gallery, probes, study)
        self.flip = distractors is None or distractors.mirrored
        self._distractors, self._each_in_turn = distractors, each_in_turn
        self._enrolled = self._genuine_counts > 0
        if not self._enrolled.any():
            raise MSMLError(f"Nobody in {probes.name} has another face in {gallery.name}.")
        self._impostors = ~self._enrolled & (not each_in_turn)
        self.count = int(self._enrolled.sum())
        self.details["strangers"] = int(self._impostors.sum())
        self.details["gallery_people"] = len(np.unique(gallery.people))

    def count_of(self, group: str) -> int:
        return int(self._enrolled[self.groups[group]].sum())

    def _measure(self, name: str, condition: Condition) -> Callable[[Chosen], Outcome]:
        study, crowd = self.study, self._distractors
        fixed, rule = study.deployed_threshold(name), study.calibrated_rule(name)
        draws, true, false = [], defaultdict(list), defaultdict(list)
        for occlusion in study.draws(condition):
            probes, gallery = self._embed_sides(name, occlusion)
            comparisons = self._compare(probes, gallery)
            found, rows = comparisons.search(), np.flatnonzero(self._enrolled)
            if self._each_in_turn:
                genuine = comparisons.genuine_pairs()
                people_ahead = np.zeros(len(genuine.probe), int)
            else:
                best_faces = found.genuine_face[rows], found.genuine_similarity[rows]
                genuine = GenuinePairs(rows, *best_faces)
                people_ahead = found.rank[rows] - 1
                self._first_searches.setdefault((name, condition), (found, fixed))
            blocks = crowd.blocks(study.enroller(name)) if crowd else ()
            distractors_ahead, best = rank_among(blocks, probes.embeddings, genuine)
            best = np.maximum(best, found.impostor_similarity)
            draws.append(_Searches(genuine, people_ahead, distractors_ahead, best, probes.overlaps))
            is_first = people_ahead + distractors_ahead == 0
            if fixed:
                true["true_identifications"].append(is_first & (genuine.similarity > fixed.cosine))
                false["false_matches"].append(best > fixed.cosine)
            if rule:
                passes = probes.take(genuine.probe).accepted_with(gallery.take(genuine.face), rule)
                true["calibrated_true_identifications"].append(is_first & passes)
            if rule and not crowd:  # Distractors have only embeddings, and a rule needs more.
                passes = probes.accepted_with(gallery.take(found.impostor_face), rule)
                false["calibrated_false_matches"].append(passes)
        if crowd:
            self.details |= crowd.details() | {"each_in_turn": self._each_in_turn}
        return partial(self._summarise, draws, fixed, true, false)

    def _summarise(
        self,
        draws: Sequence[_Searches],
        fixed: FixedThreshold | None,
        true_identifications: _Trials,
        false_matches: _Trials,
        chosen: Chosen,
    ) -> Outcome:
        is_chosen, probes = self._as_mask(chosen), draws[0].genuine.probe
        searches, impostors = is_chosen[probes], is_chosen & self._impostors
        people_ahead = np.stack([draw.people_ahead[searches] for draw in draws])
        distractors_ahead = np.stack([draw.distractors_ahead[searches] for draw in draws])
        ranks = 1 + people_ahead + distractors_ahead
        true = {f"rank_{rank}": (ranks <= rank).mean(axis=0) for rank in (1, 5)}
        true |= _over_repeats(true_identifications, searches)
        false = _over_repeats(false_matches, impostors)
        named = np.where(ranks == 1, [each.genuine.similarity[searches] for each in draws], -np.inf)
        distractors = self.details.get("distractors", 0)
        entries = distractors + (1 if self._each_in_turn else self.details["gallery_people"])
        figures: dict[str, Any] = {
            **dict.fromkeys(("true_identifications", "false_matches")),
            **means(true | false),
            **self._threshold_figures(fixed),
            "tpir_at_fpir": {
                roc.rate_key(fpir): mean_of_defined(
                    _tpir(fpir, scores, draw.best_impostor[impostors])
                    for scores, draw in zip(named, draws, strict=True)
                )
                for fpir in self.rates
            },
            "unmeasurable_rates": roc.unmeasurable_rates(self.rates, int(impostors.sum())),
            "iou": pooled_iou([draw.overlaps[is_chosen & self._enrolled] for draw in draws]),
            "cmc": roc.cmc_curve(ranks, entries),
        }
        if distractors:
            curve = roc.rank_1_by_distractors(people_ahead == 0, distractors_ahead, distractors)
            figures["rank_1_by_distractors"] = curve
        names = self._probes.people
        people = dict.fromkeys(true, names[probes[searches]])
        people |= dict.fromkeys(false, names[impostors])
        return Outcome(figures, true | false, None, people)


def _redrawn(occlusion: Occlusion) -> Occlusion:
    """Other draws for the gallery than for the probes, which may have the same positions."""
    return replace(occlusion, repeat=occlusion.repeat + (1 << 20))


def _over_repeats(trials: _Trials, chosen: Chosen) -> dict[str, np.ndarray]:
    return {key: np.mean(repeats, axis=0)[chosen] for key, repeats in trials.items()}


def _tpir(fpir: float, genuine: np.ndarray, impostors: np.ndarray) -> float | None:
    """The share of probes named rightly, at a threshold that `fpir` of the impostors pass."""
    if len(genuine) == 0 or len(impostors) == 0:
        return None
    return float((genuine > roc.fit_threshold(impostors, fpir)).mean())
