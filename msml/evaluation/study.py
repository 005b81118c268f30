"""What is compared, and how."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from msml.errors import MSMLError, choices_hint
from msml.evaluation.conditions import CLEAN, Condition
from msml.evaluation.embedding import Cover, Occlusion, check_seed, occlusions
from msml.evaluation.groups import GroupTable
from msml.evaluation.protocols import Model
from msml.evaluation.scores import unit_length
from msml.models.weights import check_threshold

logger = logging.getLogger(__name__)

# Two unrelated models' embeddings of one face have a cosine near 0.
_RELATED_COSINE = 0.25


@dataclass(frozen=True)
class Study:
    """Models go by the names that the user gave."""

    names: Sequence[str]
    models: Mapping[str, Model]
    """Those in `names`, and the gallery model."""
    conditions: Sequence[Condition] = (CLEAN,)
    gallery: str | None = None
    threshold: float | None = None
    """The cosine at which the user wants accepts counted."""
    cover: Cover = "first"
    fill: str = "black"
    repeats: int = 1
    seed: int = 0
    groups: GroupTable | None = None

    def __post_init__(self) -> None:
        check_threshold(self.threshold)
        check_seed(self.seed)
        if self.cover not in (covers := ("first", "both")):
            raise MSMLError(f"Unknown cover '{self.cover}'. {choices_hint(self.cover, covers)}")
        if self.gallery is None:
            return
        blank = [np.full((112, 112, 3), 255, np.uint8)]
        sizes = {name: model.embed(blank, flip=False).size for name, model in self.models.items()}
        for name, size in sizes.items():
            if size != sizes[self.gallery]:
                raise MSMLError(
                    f"{name} gives embeddings of {size} numbers, and the gallery model "
                    f"{self.gallery} of {sizes[self.gallery]}. Compare them without --gallery."
                )

    def draws(self, condition: Condition) -> Sequence[Occlusion | None]:
        return occlusions(condition.occluder, self.repeats, self.seed)

    def deployed_threshold(self, name: str) -> float | None:
        """The user's, or else the one saved with the model that embeds `name`'s gallery."""
        if self.threshold is not None:
            return self.threshold
        return getattr(self.models[self.gallery or name], "threshold", None)

    def check_spaces(self, faces: Sequence[np.ndarray]) -> None:
        """Refuse a gallery model that is unrelated to a probe model.

        Identifiers alone cannot decide: a model that was hardened without recording its
        original's space has another identifier, and yet shares that space.
        """
        if self.gallery is None:
            return
        enroller = self.models[self.gallery]
        for name, model in self.models.items():
            if getattr(model, "space", None) == getattr(enroller, "space", None):
                continue
            ours, theirs = (
                unit_length(each.embed(faces, flip=False)) for each in (model, enroller)
            )
            cosine = float((ours * theirs).sum(axis=1).mean())
            finding = (
                f"{name} does not name the embedding space of the gallery model {self.gallery}, "
                f"and their embeddings of one face have a cosine of {cosine:.2f}."
            )
            if cosine < _RELATED_COSINE:
                raise MSMLError(
                    f"{finding} They are unrelated, so compare them without --gallery. "
                    "If you know that they share a space, add --same-space."
                )
            logger.warning(
                "%s Going on, as one seems to be made from the other; --same-space says so.",
                finding,
            )
