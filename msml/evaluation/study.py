"""The settings of one evaluation: which models are compared, and how."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import AS_GIVEN, Condition, CoveredSide, Occlusion, occlusions
from msml.evaluation.embedding import ImageReader, Model, SetEmbedder, run_model
from msml.evaluation.groups import GroupTable
from msml.inference.decisions import Rule
from msml.inference.recognizer import Recognizer
from msml.metrics.similarity import normalized
from msml.models.files.facts import check_threshold
from msml.provenance import Provenance

logger = logging.getLogger(__name__)

# Two unrelated models' embeddings of one face have a cosine near 0.
_RELATED_COSINE = 0.25
_CHOOSE_THE_BEST = ("train.validate_every", "train.keep_best", "data.validation")


class FixedThreshold(NamedTuple):
    """The one cosine that a deployed system would keep, and where it comes from."""

    cosine: float
    source: Literal["given", "calibrated", "saved", "bare_faces", "gallery", "pairs"]
    is_mirrored: bool = False
    """Whether it is known to be fitted on embeddings that include the mirror image's."""


@dataclass(frozen=True)
class Study:
    """The models, by the names that the user gave, and what is done to the faces."""

    names: Sequence[str]
    models: Mapping[str, Model]
    """Those in `names`, and the gallery model."""
    conditions: Sequence[Condition] = (AS_GIVEN,)
    gallery_model: str | None = None
    """The one that embeds every model's gallery."""
    same_space: bool = False
    """Whether the user vouches that all embeddings can be compared."""
    threshold: float | None = None
    rates: Sequence[float] = ()
    """The FARs that the user chose, the headline's first."""
    covered_side: CoveredSide = "first"
    fills: Sequence[str] = ("black",)
    repeats: int = 1
    seed: int = 0
    groups: GroupTable | None = None
    _embedders: dict[tuple[Any, ...], SetEmbedder] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        check_threshold(self.threshold)
        self.draws(AS_GIVEN)  # Checks the side, the repeats and the seed.
        if odd := [rate for rate in self.rates if not 0 < rate < 1]:
            raise MSMLError(
                f"A false-accept rate is a share between 0 and 1, and {odd[0]:g} is not. "
                "For 1 in 1,000, give --far 1e-3."
            )

    @property
    def original(self) -> str:
        """The model whose loss under occlusion the others try to win back."""
        return self.enroller(self.names[0])

    def provenance(self, name: str) -> Provenance:
        return getattr(self.models[name], "provenance", None) or Provenance()

    def traits(self, name: str) -> dict[str, Any]:
        """All but the seed that sets a model's run, and its file, apart from others."""
        made, rule = self.provenance(name), self.calibrated_rule(name)
        return {
            **{
                key: value
                for key, value in made.settings.items()
                if made.is_best or not key.startswith(_CHOOSE_THE_BEST)
            },
            "weights": "best" if made.is_best else "latest",
            "stopped at step": made.last_step,
            "converted by": made.commands,
            "calibrated for": rule and rule.far,
            "fed": getattr(getattr(self.models[name], "model_input", None), "pixels", None),
        }

    @cached_property
    def seed_groups(self) -> dict[str, list[str]]:
        """The models whose runs differ only in their seed, under the name of the first.

        Every model is in one group, perhaps alone.
        """
        groups: dict[str, list[str]] = {}
        # The gallery model meets its own embeddings, which its other seeds do not.
        seeds = {n: self.provenance(n).seed for n in self.names if n != self.gallery_model}
        for name in self.names:
            alike = (
                first
                for first, members in groups.items()
                if None not in (seeds.get(name), seeds.get(first))
                and seeds[name] not in map(seeds.get, members)
                and self.traits(name) == self.traits(first)
            )
            groups.setdefault(next(alike, name), []).append(name)
        return groups

    def enroller(self, name: str) -> str:
        """The model that embeds the gallery for the probes of `name`."""
        return self.gallery_model or name

    def draws(self, condition: Condition) -> Sequence[Occlusion | None]:
        return occlusions(condition.occluder, self.repeats, self.seed, self.covered_side)

    def embedder(
        self, name: str, read: ImageReader, source: str, flip: bool = True, decides: bool = True
    ) -> SetEmbedder:
        """The model's embedder for a set. `decides` says that a calibration may decide on it."""
        if (key := (name, read, flip, decides)) not in self._embedders:
            served = self.names if name == self.gallery_model else [name]
            options = {"flip": flip, "examine": decides and any(map(self.calibrated_rule, served))}
            self._embedders[key] = SetEmbedder(self.models[name], read, source, None, **options)
        return self._embedders[key]

    def calibrated_rule(self, name: str) -> Rule | None:
        """How a calibrated model decides; None for any other."""
        model = self.models[name]
        if getattr(model, "calibration", None) is None:
            return None
        rule: Rule = model.rule()  # type: ignore[attr-defined]
        return None if rule.source == "given" else rule

    def deployed_threshold(self, name: str) -> FixedThreshold | None:
        """The user's threshold, or else that of the model that embeds `name`'s gallery."""
        if self.threshold is not None:
            return FixedThreshold(self.threshold, "given")
        model = self.models[self.enroller(name)]
        if (cosine := getattr(model, "threshold", None)) is None:
            return None
        source = model.rule().source if isinstance(model, Recognizer) else None
        if source in ("calibrated", "saved"):
            return FixedThreshold(cosine, source, is_mirrored=True)
        # A threshold that its maker or a user states comes from plain embeddings, as a rule.
        return FixedThreshold(cosine, "saved")

    def check_spaces(self, faces: Sequence[np.ndarray]) -> None:
        """Refuse a gallery model that is unrelated to a probe model.

        Identifiers alone cannot decide: a model that was hardened without recording its
        original's space has another identifier, and yet shares that space.
        """
        if self.gallery_model is None:
            return
        enroller = self.models[self.gallery_model]
        space = getattr(enroller, "space", None)
        for name, model in self.models.items():
            if model is enroller or (space is not None and getattr(model, "space", None) == space):
                continue
            ours, theirs = (
                normalized(next(run_model(each, enumerate(faces), flip=False)).embeddings)
                for each in (model, enroller)
            )
            if ours.shape != theirs.shape:
                raise MSMLError(
                    f"{name} gives embeddings of {ours.shape[1]} numbers, and the gallery model "
                    f"{self.gallery_model} of {theirs.shape[1]}. Compare them without --gallery."
                )
            if self.same_space:
                continue
            cosine = float((ours * theirs).sum(axis=1).mean())
            finding = (
                f"{name} does not name the embedding space of the gallery model "
                f"{self.gallery_model}, and their embeddings of one face have a cosine of "
                f"{cosine:.2f}."
            )
            if cosine < _RELATED_COSINE:
                raise MSMLError(
                    f"{finding} They are unrelated, so compare them without --gallery. "
                    "If you know that they share a space, add --same-space."
                )
            logger.warning(
                f"{finding} Going on, as one seems to be made from the other; --same-space says so."
            )
