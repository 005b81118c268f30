"""A trained model behind a few calls: embed, segment, verify and compare."""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.images import Picture, as_rgb, resize
from msml.inference.decisions import Comparison, Rule, Verification, choose_rule
from msml.inference.estimate import remembered_estimate
from msml.inference.examination import Examined, Examiner, Pass, unit_length
from msml.inference.photos.aligner import Aligner, NoDetectorError
from msml.inference.photos.framing import SAMPLE, CropSizes, Framing
from msml.inference.runners import Runner, open_runner
from msml.inference.runners.base import ByStage
from msml.models.files.calibration import Calibration
from msml.models.files.facts import check_threshold
from msml.parallel import map_in_threads

if TYPE_CHECKING:
    import torch

    from msml.models import Network
    from msml.models.files.opened import Model

Faces = np.ndarray | Iterable[Picture]
_ESTIMATING = threading.Lock()


class Recognizer:
    """A model that takes uint8 RGB (N, H, W, 3), or a list of arrays, paths, bytes or images.

    Crops are taken as they are, and photos go through `aligner`. Set `align` to True or False to
    have that done for every image, or for none.

    `Recognizer.load` reads a file. `Recognizer(network)` follows a network that is still in
    training, on its own device, and never changes it.
    """

    def __init__(
        self,
        network: Network | Runner,
        threshold: float | None = None,
        *,
        calibration: Calibration | None = None,
        is_stated: bool = True,
    ) -> None:
        self._runner = network if isinstance(network, Runner) else _follow(network)
        if (facts := self._runner.facts) and threshold is None and calibration is None:
            threshold, calibration = facts.threshold, facts.calibration
            is_stated = facts.threshold_is_stated
        self.calibration = calibration
        self._saved_threshold = check_threshold(threshold)
        self._given_threshold: float | None = None
        if calibration and threshold not in (None, calibration.threshold):
            self.threshold = threshold
        self._is_stated = is_stated
        self.guessed_space = facts.guessed_space if facts else None
        """Its space in releases that guessed its pixel scaling, where they guessed wrongly."""
        self.provenance = facts.provenance if facts else None
        """The run and the versions that made its file."""
        self.file = self._runner.file
        """The one that it was read from, if any."""
        self.callers = self._runner.callers
        self.input_size = self._runner.input_size
        self.face_size = self._runner.sides[0]
        self.model_input = self._runner.model_input
        self.embedding_size = self._runner.embedding_size
        self.has_segmentation = self._runner.has_segmentation
        seen = self.model_input.height, self.model_input.width
        self.crop_sizes = CropSizes(self._runner.sides, seen if seen[1] < seen[0] else None)
        self.aligner = Aligner()
        self.align: bool | None = None
        self._estimates: dict[str, Calibration | None] = {}
        self._examiner = Examiner(self._embed_crops, self.embedding_size, self.has_segmentation)

    @classmethod
    def load(
        cls,
        path: Model,
        *,
        device: str | torch.device | None = None,
        backbone: str | None = None,
        trust: Sequence[str] = (),
        exact: bool = False,
        bfloat16: bool = False,
        model_input: str | None = None,
    ) -> Recognizer:
        """Load a run folder, a weight file, a checkpoint, ONNX, or an `hf://` name for one.

        `device` defaults to the GPU where there is one. A GPU works in half precision unless
        `exact` asks for float32. A CPU works in float32 unless `bfloat16` allows that, and the CPU
        has it. `trust` permits each `module:Class` that the file needs, and `backbone` a backbone.
        `model_input` declares what the model is fed, such as `imagenet` or `unit,bgr`.
        """
        from msml.models.files.opened import open_model

        model = open_model(path, model_input=model_input, backbone=backbone, trust=trust)
        return cls(open_runner(model, device=device, exact=exact, bfloat16=bfloat16))

    def settled(self, faces: Any, people: Any = None) -> Recognizer:
        """This model, whose pixel scaling was settled when it was loaded."""
        return self

    def as_guessed(self) -> Recognizer:
        """This model, fed for its `guessed_space`. A copy stays as it is, like a calibrated one."""
        if self._runner.as_guessed is None or self.calibration:
            return self
        other = Recognizer(self._runner.as_guessed())
        other.aligner, other.align = self.aligner, self.align
        other._given_threshold = self._given_threshold
        return other

    def for_crops(self) -> Recognizer:
        """This model for images that are known to be aligned, whatever `align` says."""
        other = copy.copy(self)
        other.align = False
        return other

    @property
    def space(self) -> str:
        """Embeddings can be compared only between models that have the same `space`."""
        return self._runner.space

    @property
    def threshold(self) -> float | None:
        """The cosine above which two faces count as one person; if calibrated, two bare faces.

        Setting it overrules a calibration, until it is set to None.
        """
        return self.rule().threshold

    @threshold.setter
    def threshold(self, cosine: float | None) -> None:
        self._saved_threshold, self._given_threshold = None, check_threshold(cosine)

    def rule(self, threshold: float | None = None) -> Rule:
        """What decides: a given threshold, else the calibration, else the saved threshold."""
        given = self._given_threshold if threshold is None else check_threshold(threshold)
        stored = self._saved_threshold, self._is_stated, self.calibration
        return choose_rule(given, *stored, self.has_segmentation)

    def estimated_rule(self) -> Rule | None:
        """What the faces of nobody say of this model's strangers, if they say anything.

        It takes some seconds, once for each model file.
        """
        runner = self._runner
        # A file's weights stay as they are. Those of a network in training do not.
        state = "" if runner.facts else self.space
        with _ESTIMATING:
            if state not in self._estimates:
                self._estimates.clear()
                self._estimates[state] = remembered_estimate(self._embed_many, runner.origin)
            found = self._estimates[state]
        return Rule(found.threshold, "estimated", found) if found else None

    def deciding_rule(self, threshold: float | None = None) -> Rule:
        """`rule`, or the estimate where that has no threshold."""
        rule = self.rule(threshold)
        return rule if rule.source else self.estimated_rule() or rule

    def embed(self, faces: Faces, flip: bool = False, normalize: bool = True) -> np.ndarray:
        """Float32 embeddings (N, D). `flip` adds the mirror image's.

        They have unit length, or without `normalize` the length that the model gives them.
        """
        rows = [each.embeddings for each in self._passes(faces, flip, with_mask=False)]
        embeddings = np.concatenate([np.empty((0, self.embedding_size), np.float32), *rows])
        return unit_length(embeddings)[0] if normalize else embeddings

    def segment(self, faces: Faces) -> np.ndarray:
        """The probability (N, H, W) that each pixel is covered, for faces of one size."""
        if not self.has_segmentation:
            raise MSMLError(
                "This model gives no masks. Add a segmentation branch with `msml-harden`. "
                "An ONNX export needs `msml-export --mask`."
            )
        images = list(map(as_rgb, check_faces(faces)))
        sizes = sorted({image.shape[:2] for image in images})
        if isinstance(faces, np.ndarray) and faces.ndim == 4:
            sizes = [faces.shape[1:3]]  # An empty array has a size too.
        if len(sizes) > 1:
            raise MSMLError(
                f"segment needs faces of one size, and got {sizes[0]} and {sizes[1]}. "
                "Call it once for each size."
            )
        is_other_size = images and not self.crop_sizes.is_surely_crop(sizes[0])
        if is_other_size and self.align is not False and self._are_photos(images):
            raise MSMLError(
                "segment gives masks of aligned crops, and these are photos. Pass it the crops "
                "from Aligner().face(photo), or set model.align = False."
            )
        height, width = sizes[0] if sizes else (self.input_size, self.input_size)
        result = np.empty((len(images), height, width), np.float32)
        left, right = self.crop_sizes.missing_columns(height, width)
        passes = self.for_crops()._passes(images, flip=False, with_mask=True)
        for index, mask in enumerate(mask for each in passes for mask in each.masks):  # type: ignore[union-attr]
            result[index] = cv2.resize(mask, (left + width + right, height))[:, left : left + width]
        return result.clip(0, 1, out=result)

    def by_stage(self, faces: Faces) -> tuple[ByStage, ByStage]:
        """The segmentation maps and the FM masks: arrays (N, C, h, w) by stage number, from 1.

        Raises MSMLError for an ONNX file, and for a plain or a hardened model.
        """
        parts = [self._runner.by_stage(batch) for batch in self._batches_of(faces)]
        maps, masks = (
            {stage: np.concatenate([part[stage] for part in kind]) for stage in kind[0]}
            for kind in zip(*parts or [({}, {})], strict=True)
        )
        return maps, masks

    def examine(self, faces: Faces, flip: bool = True) -> Examined:
        """Embeddings and what is covered, from one pass. Thresholds expect `flip`."""
        passes = self._passes(faces, flip, self.has_segmentation)
        return self._examiner.examine(passes, mirrored=flip)

    def compare(self, faces: Faces, others: Faces, threshold: float | None = None) -> Comparison:
        """Every face against every other. `threshold`, a cosine, replaces the model's own."""
        rule, first = self.deciding_rule(threshold), self.examine(faces)
        return rule.compare(first, first if others is faces else self.examine(others))

    def verify(self, a: Picture, b: Picture, threshold: float | None = None) -> Verification:
        """Compare two faces. `threshold`, a cosine, replaces the model's own."""
        rule, both = self.deciding_rule(threshold), self.examine([a, b])
        return rule.compare(both, both).pair(0, 1)

    def _embed_crops(self, crops: list[np.ndarray]) -> np.ndarray:
        return self.for_crops().embed(crops)

    def _embed_many(self, crops: np.ndarray, flip: bool) -> np.ndarray:
        pieces = np.array_split(crops, min(self.callers, len(crops)))
        embed = partial(self.for_crops().embed, flip=flip)
        return np.concatenate(list(map_in_threads(embed, pieces, self.callers)))

    def _passes(self, faces: Faces, flip: bool, with_mask: bool) -> Iterator[Pass]:
        return (self._run(batch, flip, with_mask) for batch in self._batches_of(faces))

    def _run(self, batch: np.ndarray, flip: bool, with_mask: bool) -> Pass:
        count, run = len(batch), self._runner.run
        if flip and 2 * count <= self._runner.batch_size:
            both, masks = run(np.concatenate([batch, _mirrored(batch)]), with_mask)
            embeddings, masks = (
                both[:count] + both[count:],
                masks if masks is None else masks[:count],
            )
        else:
            embeddings, masks = run(batch, with_mask)
            if flip:
                embeddings = embeddings + run(_mirrored(batch), with_mask=False)[0]
        if not np.isfinite(embeddings).all():
            raise MSMLError(
                "The model gives embeddings that are NaN or infinite. Its weights are damaged, "
                "or its training diverged: use another copy or an earlier checkpoint."
            )
        return Pass(batch, embeddings, masks)

    def _batches_of(self, faces: Faces) -> Iterator[np.ndarray]:
        if self.align is False:
            return self._batches(map(as_rgb, check_faces(faces)))
        if isinstance(check_faces(faces), np.ndarray | Sequence):
            return self._batches(self._crops_of(faces))  # type: ignore[arg-type]
        stream = iter(faces)  # Its photos may not all fit in memory.
        parts = iter(lambda: list(islice(stream, SAMPLE)), [])
        return self._batches(crop for part in parts for crop in self._crops_of(part))

    def _crops_of(self, faces: Sequence[Picture]) -> Iterator[np.ndarray]:
        aligner = self.aligner.for_model(self.face_size)
        with self._detector_explained():
            framing = None if self.align else self._framing_of(faces)
            for face in faces:
                image, name = as_rgb(face), str(face) if isinstance(face, str | Path) else None
                is_photo = framing is None or framing.is_photo(image)
                yield aligner.face(image, name) if is_photo else image

    def _are_photos(self, images: Sequence[np.ndarray]) -> bool:
        with self._detector_explained():
            return any(map(self._framing_of(images).is_photo, images))

    def _framing_of(self, faces: Sequence[Picture]) -> Framing:
        in_memory = not (len(faces) and isinstance(faces[0], str | Path))
        framing = Framing(self.crop_sizes, self.aligner, in_memory)
        return framing.of_loose(range(len(faces)), lambda at: as_rgb(faces[at]))

    @contextmanager
    def _detector_explained(self) -> Iterator[None]:
        try:
            yield
        except NoDetectorError as error:
            way_out = "If these images are aligned already, set model.align = False."
            raise NoDetectorError(f"{way_out} {error}") from None

    def _batches(self, crops: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        sides = self._runner.sides
        squares = map(self.crop_sizes.squared, crops)
        fitted = (image if len(image) in sides else resize(image, sides[0]) for image in squares)
        for _, alike in groupby(fitted, key=len):
            while batch := list(islice(alike, self._runner.batch_size)):
                yield np.stack(batch)


def check_faces(faces: Faces) -> Faces:
    if isinstance(faces, np.ndarray):
        if len(faces.shape) == 0 or (len(faces) and (faces.ndim != 4 or faces.shape[3] > 4)):
            raise MSMLError(
                f"Faces must be an array (N, H, W, 3), and this one is {faces.shape}. "
                "Put a single face in a list."
            )
    elif (
        isinstance(faces, str | bytes) or hasattr(faces, "dtype") or not isinstance(faces, Iterable)
    ):
        raise MSMLError(
            "Faces must be a uint8 array (N, H, W, 3), or a list of arrays, paths, bytes or "
            f"Pillow images, and not a {type(faces).__name__}. Put a single face in a list."
        )
    return faces


def _mirrored(faces: np.ndarray) -> np.ndarray:
    # Many times faster than copying a reversed NumPy view.
    return cv2.flip(faces.reshape(-1, *faces.shape[2:]), 1).reshape(faces.shape)


def _follow(network: Network) -> Runner:
    # Whoever has a network has imported PyTorch.
    if "torch" not in sys.modules or not isinstance(network, sys.modules["torch"].nn.Module):
        raise MSMLError(
            f"Recognizer takes a network, and not a {type(network).__name__}. "
            "To read a file, call Recognizer.load(path)."
        )
    from msml.inference.runners.pytorch import LiveRunner

    return LiveRunner(network)
