"""From stored faces to training batches: mirrored, occluded, and with their clean originals."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import masks
from masks.augmentation import (
    NO_SPOT,
    Movement,
    TrainingFace,
    Transforms,
    apply_spot,
    random_movement,
    random_spot,
    reframed,
)
from masks.cutouts import paste_patch, paste_textured
from masks.registry import WeightedPick
from msml.config import Config
from msml.config.run import OcclusionConfig
from msml.data.faces import FaceSet
from msml.errors import DamagedRecordError, MSMLError, choices_hint
from msml.images import resize
from msml.plugins import is_plugin, load_plugin

_FROM_ANOTHER_FACE = {"patch": paste_patch, "textured": paste_textured}
_KINDS = (*masks.KINDS, "rendered", *_FROM_ANOTHER_FACE)
_REPLACEMENT_TRIES = 50


class Batch(NamedTuple):
    """A training batch, of arrays or tensors. Without occlusion, `clean` and `covered` are None."""

    faces: Any
    """uint8 RGB (N, H, W, 3)."""
    labels: Any
    """The classes: int64 (N,)."""
    clean: Any
    """The same faces, mirrored and moved alike, without occluder or spot of light."""
    covered: Any
    """The masks: bool (N, H, W), true where a face is occluded."""
    spots: Any
    """float32 (N, 4): spots of light that are still to be applied to `faces`, or None."""
    skipped: Sequence[str] = ()
    """What was wrong with each damaged record that another face stands in for."""


def build_occluders(
    config: OcclusionConfig, built: Mapping[str, masks.Occluder] | None = None
) -> dict[str, masks.Occluder]:
    """The mix's occluders, reusing those in `built`. Bad names and options are refused here."""
    if not any(config.mix.values()):
        raise MSMLError("occlusion.mix needs an occluder with a weight above 0.")
    for name in config.options.keys() - config.mix.keys():
        raise MSMLError(f"occlusion.options has '{name}', which is not in occlusion.mix.")
    occluders = dict(built or {})
    for name in [name for name in config.mix if name not in occluders]:
        options = config.options.get(name, {})
        if name not in _KINDS and not is_plugin(name):
            raise MSMLError(f"occlusion.mix: '{name}' is unknown. {choices_hint(name, _KINDS)}")
        try:
            if is_plugin(name):
                occluders[name] = load_plugin(name)(**options)
            elif name not in _FROM_ANOTHER_FACE:
                kind = "surgical_mask" if name == "rendered" else name
                occluders[name] = masks.occluder(kind, **options)
        except (TypeError, ValueError) as error:
            raise MSMLError(f"occlusion.options for '{name}': {error}") from None
    return occluders


def check_label(faces: FaceSet, index: int, label: int, classes: int | None) -> None:
    if classes is not None and not 0 <= label < classes:
        raise MSMLError(
            f"{faces.describe(index)} has the label {label}, outside the range "
            f"0-{classes - 1}. Correct the label, or data.num_classes."
        )


class Samples:
    """Makes a `Batch` as `samples[epoch, indices]`, which depends only on these and the seed."""

    def __init__(
        self,
        faces: FaceSet,
        config: Config,
        side: int,
        defer_light: bool,
        occluders: Mapping[str, masks.Occluder] | None = None,
    ) -> None:
        self.faces = faces
        self._config = config
        self._side = side
        self._defer_light = defer_light
        labelled = config.head.kind != "none"
        self._classes = (config.data.num_classes or faces.num_classes) if labelled else None
        self._occluders = build_occluders(config.occlusion, occluders)
        self._kinds = list(config.occlusion.mix)
        self._pick = WeightedPick(config.occlusion.mix.values())
        named = config.augmentation.transforms
        try:
            self._transforms = Transforms(named) if named else None
        except ValueError as error:
            raise MSMLError(f"augmentation.transforms: {error}") from None
        self._rng = np.random.Generator(np.random.Philox(config.seed))
        self._first_state = self._rng.bit_generator.state
        self._nothing = np.zeros((side, side), bool)

    def __getitem__(self, key: tuple[int, np.ndarray]) -> Batch:
        epoch, indices = key
        settings, occluding = self._config.augmentation, self._config.occlusion.enabled
        shape = (len(indices), self._side, self._side)
        faces, labels = np.empty((*shape, 3), np.uint8), np.empty(len(indices), np.int64)
        clean = np.empty_like(faces) if occluding else None
        covered = np.empty(shape, bool) if occluding else None
        spots = np.full((len(indices), 4), NO_SPOT, np.float32)
        skipped: list[str] = []
        varies = occluding or any(value for _, value in settings)
        originals = faces if clean is None else clean
        for row, index in enumerate(indices.tolist()):
            original = originals[row]
            index, labels[row] = self._read_or_replace(epoch, index, original, skipped)
            if not varies:
                continue
            rng = self._generator(epoch, index)
            movement = random_movement(self._side, settings.mirror, settings.jitter, rng)
            sample = self._vary(original, index, movement, rng)
            faces[row] = sample.face
            if clean is not None and covered is not None:
                clean[row], covered[row] = sample.clean, sample.covered
            if settings.lighting:
                spots[row] = spot = random_spot(rng)
                if not self._defer_light:
                    faces[row] = apply_spot(faces[row], spot)
        deferred = spots if settings.lighting and self._defer_light else None
        return Batch(faces, labels, clean, covered, deferred, skipped)

    def _generator(self, epoch: int, index: int) -> np.random.Generator:
        # Moving a counter-based generator costs a fraction of seeding a new one.
        self._first_state["state"]["counter"][2:] = epoch, index
        self._rng.bit_generator.state = self._first_state
        return self._rng

    def _read_or_replace(
        self, epoch: int, index: int, target: np.ndarray, skipped: list[str]
    ) -> tuple[int, int]:
        """Read a face into `target`, or another for a damaged one. Returns its index and class."""
        for attempt in range(_REPLACEMENT_TRIES):
            try:
                label = self.faces.face_into(index, target)
                check_label(self.faces, index, label, self._classes)
                return index, label
            except DamagedRecordError as error:
                if not self._config.data.skip_damaged:
                    hint = "Repair it, or set data.skip_damaged=true."
                    raise DamagedRecordError(f"{error} {hint}") from None
                if attempt == 0:
                    skipped.append(str(error))
                rng = np.random.default_rng([self._config.seed, epoch, index, attempt])
                index = int(rng.integers(len(self.faces)))
        raise DamagedRecordError(f"{skipped[-1]} Most of the set is damaged: copy it again.")

    def _vary(
        self, clean: np.ndarray, index: int, movement: Movement, rng: np.random.Generator
    ) -> TrainingFace:
        """Move a face, occlude it if that is enabled, and augment it."""
        settings = self._config.augmentation
        face = clean = movement.apply(clean)
        covered = self._nothing
        if self._config.occlusion.enabled:
            kind = self._kinds[self._pick(rng)]
            face, covered = self._cover(kind, clean, index, movement, rng)
        sample = TrainingFace(face, clean, covered)
        if settings.reframe and rng.random() < settings.reframe:
            sample = reframed(sample, rng)
        try:
            return sample if self._transforms is None else self._transforms(sample, rng)
        except ValueError as error:
            raise MSMLError(f"augmentation.transforms: {error}") from None

    def _cover(
        self,
        kind: str,
        clean: np.ndarray,
        index: int,
        movement: Movement,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        if kind in _FROM_ANOTHER_FACE:
            source = np.empty_like(clean)
            self._read_or_replace(0, int(rng.integers(len(self.faces))), source, [])
            return _FROM_ANOTHER_FACE[kind](clean, source, rng)
        if kind == "rendered" and (rendered := self._rendered(index)) is not None:
            face, covered = rendered
            return movement.apply(face), movement.apply(covered.view(np.uint8)).view(bool)
        return self._occluders[kind](clean, rng)

    def _rendered(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        try:
            rendered = self.faces.rendered(index)
        except DamagedRecordError:
            if self._config.data.skip_damaged:
                return None
            raise
        if rendered is None:
            return None
        face, covered = rendered
        return resize(face, self._side), resize(covered.view(np.uint8), self._side).view(bool)
