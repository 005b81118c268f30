"""A trained model behind a few calls: embed, segment, verify and compare."""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.images import Picture, as_rgb, resize
from msml.inference.decisions import Comparison, Rule, Verification, choose_rule
from msml.inference.estimate import cached_estimate
from msml.inference.examination import Examination, examine_batch
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.framing import CropSizes
from msml.inference.photos.reader import FaceReader
from msml.inference.quality import QualityGauge
from msml.inference.runners import Runner, open_runner
from msml.inference.runners.base import ByStage
from msml.metrics.similarity import unit_length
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
    """A face recogniser that is ready to use. `Recognizer.load` reads one from a file.

    Its methods take `faces` as a uint8 RGB array (N, H, W, 3), or as a list of arrays, paths,
    files' bytes or Pillow images. Crops are taken as they are, and photos are aligned. They raise
    `NoFaceError` for a photo without a face, and `MSMLError` for any other bad input.

    Args:
        network: A network, which is followed through its training and never changed.
        threshold: The cosine above which two faces are one person.
        calibration: Thresholds that were fitted to keep a FAR.
        is_stated: Whether a person chose `threshold`, and not a run's validation.

    Attributes:
        aligner: The `Aligner` for photos.
        align: True aligns every image, False none, and None only those that are photos.
        input_size: The side in pixels that the network sees.
        face_size: The side to which crops are resized.
        embedding_size: D, the length of an embedding's row.
        has_segmentation: Whether it predicts occlusion masks.
        callers: How many threads must call it at once to use all the cores.
        file: The file that it was read from, if any.
        provenance: The run and the versions that made that file.
        guessed_space: Its `space` in the releases that guessed its pixel scaling wrongly.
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
        self.provenance = facts.provenance if facts else None
        self.file = self._runner.file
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
        self._gauge = QualityGauge(self._embed_crops)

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
        """Load a model.

        Args:
            path: A run folder, a weight file, a checkpoint, an ONNX file, or an `hf://` name.
            device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
            backbone: The `module:Class` of your own backbone, which the file may then import.
            trust: The same for any parts of your own.
            exact: Whether a GPU works in float32, and not in half precision.
            bfloat16: Whether a CPU that has bfloat16 works in it, and not in float32.
            model_input: What the model is fed, such as "imagenet" or "unit,bgr".

        Raises:
            MSMLError: The file is no model or needs an untrusted part, or the device is absent.
        """
        from msml.models.files.opened import open_model

        model = open_model(path, model_input=model_input, backbone=backbone, trust=trust)
        return cls(open_runner(model, device=device, exact=exact, bfloat16=bfloat16))

    def settled(self, faces: Any, people: Any = None) -> Recognizer:
        """This model. Its pixel scaling was found when it was loaded, so no faces are needed."""
        return self

    def as_guessed(self) -> Recognizer:
        """This model in its `guessed_space`, for a gallery that was enrolled in that.

        A model that was exported or calibrated since then is returned unchanged.
        """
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
    def reader(self) -> FaceReader:
        """What turns its inputs into crops, by `aligner` and `align`."""
        return FaceReader(self.aligner, self.align)

    @property
    def space(self) -> str:
        """The identifier of its embedding space. Only embeddings of one space can be compared."""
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
        """Thresholds estimated from synthetic impostors, or None for too weak a model.

        It takes some seconds, once for each model file.
        """
        runner = self._runner
        # A file's weights stay as they are. Those of a network in training do not.
        state = "" if runner.facts else self.space
        with _ESTIMATING:
            if state not in self._estimates:
                self._estimates.clear()
                self._estimates[state] = cached_estimate(self._embed_many, runner.origin)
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
        rows = [self._run(batch, flip, with_mask=False)[0] for batch in self._batches(faces)]
        embeddings = np.concatenate([np.empty((0, self.embedding_size), np.float32), *rows])
        return unit_length(embeddings) if normalize else embeddings

    def segment(self, faces: Faces) -> np.ndarray:
        """The float32 probability (N, H, W) that each pixel is occluded.

        Raises:
            MSMLError: The model has no segmentation branch, or these are not crops of one size.
        """
        if not self.has_segmentation:
            raise MSMLError(
                "This model gives no masks. Add a segmentation branch with `msml-harden`. "
                "An ONNX export needs `msml-export --mask`."
            )
        images = list(map(as_rgb, check_batch(faces)))
        sizes = sorted({image.shape[:2] for image in images})
        if isinstance(faces, np.ndarray) and faces.ndim == 4:
            sizes = [faces.shape[1:3]]  # An empty array has a size too.
        if len(sizes) > 1:
            raise MSMLError(
                f"segment needs faces of one size, and got {sizes[0]} and {sizes[1]}. "
                "Call it once for each size."
            )
        is_other_size = images and not self.crop_sizes.is_surely_crop(sizes[0])
        are_photos = (is_photo for *_, is_photo in self.reader.classify(images, self.crop_sizes))
        if is_other_size and self.align is not False and any(are_photos):
            raise MSMLError(
                "segment gives masks of aligned crops, and these are photos. Pass it the crops "
                "from Aligner().face(photo), or set model.align = False."
            )
        height, width = sizes[0] if sizes else (self.input_size, self.input_size)
        result = np.empty((len(images), height, width), np.float32)
        left, right = self.crop_sizes.missing_columns(height, width)
        batches = self.for_crops()._batches(images)
        masks: Any = (self._run(batch, flip=False, with_mask=True)[1] for batch in batches)
        for index, mask in enumerate(chain.from_iterable(masks)):
            result[index] = cv2.resize(mask, (left + width + right, height))[:, left : left + width]
        return result.clip(0, 1, out=result)

    def by_stage(self, faces: Faces) -> tuple[ByStage, ByStage]:
        """The segmentation maps and the FM masks: arrays (N, C, h, w) by stage number, from 1.

        Raises:
            MSMLError: The model is an ONNX file, or is plain or hardened.
        """
        parts = [self._runner.by_stage(batch) for batch in self._batches(faces)]
        maps, masks = (
            {stage: np.concatenate([part[stage] for part in kind]) for stage in kind[0]}
            for kind in zip(*parts or [({}, {})], strict=True)
        )
        return maps, masks

    def examine(self, faces: Faces, flip: bool = True) -> Examination:
        """Each face's embedding, occlusion and quality. Thresholds expect `flip`."""
        parts = [
            examine_batch(batch, *self._run(batch, flip, self.has_segmentation), flip, self._gauge)
            for batch in self._batches(faces)
        ]
        if parts:
            return Examination.join(parts)
        crops = np.empty((0, self.face_size, self.face_size, 3), np.uint8)
        masks = crops[..., 0] if self.has_segmentation else None
        raw = np.empty((0, self.embedding_size), np.float32)
        return examine_batch(crops, raw, masks, flip, self._gauge)

    def compare(self, faces: Faces, others: Faces, threshold: float | None = None) -> Comparison:
        """Compare each of N faces with each of M others. `threshold` replaces the model's own."""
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

    def _run(
        self, batch: np.ndarray, flip: bool, with_mask: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """A batch's embeddings at their own length, and perhaps its masks."""
        count, run = len(batch), self._runner.run
        if flip and 2 * count <= self._runner.batch_size:
            both, masks = run(np.concatenate([batch, _mirrored(batch)]), with_mask)
            embeddings = both[:count] + both[count:]
        else:
            embeddings, masks = run(batch, with_mask)
            if flip:
                embeddings = embeddings + run(_mirrored(batch), with_mask=False)[0]
        if not np.isfinite(embeddings).all():
            raise MSMLError(
                "The model gives embeddings that are NaN or infinite. Its weights are damaged, "
                "or its training diverged: use another copy or an earlier checkpoint."
            )
        return embeddings, None if masks is None else masks[:count]

    def _batches(self, faces: Faces) -> Iterator[np.ndarray]:
        """The faces as uint8 batches of aligned crops, in sizes that the runner takes."""
        sides = self._runner.sides
        crops = self.reader.crops(check_batch(faces), self.crop_sizes)
        squares = map(self.crop_sizes.squared, crops)
        fitted = (image if len(image) in sides else resize(image, sides[0]) for image in squares)
        for _, alike in groupby(fitted, key=len):
            while batch := list(islice(alike, self._runner.batch_size)):
                yield np.stack(batch)


def check_batch(faces: Faces) -> Faces:
    """`faces`, unless they are a single face or no faces at all."""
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
