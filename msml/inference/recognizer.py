"""A trained model behind a few calls: embed, segment, verify and compare."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from msml.errors import MSMLError
from msml.images import as_rgb, resize
from msml.inference.coverage import covered_parts, covered_share
from msml.inference.decisions import Comparison, Examined, Rule, Verification
from msml.inference.runners.base import Runner
from msml.inference.runners.bfloat16 import in_bfloat16
from msml.inference.runners.cuda import CudaRunner
from msml.inference.runners.devices import choose_device
from msml.inference.runners.onnx import OnnxRunner
from msml.inference.runners.pytorch import FoldedRunner, LiveRunner
from msml.models import Network
from msml.models.files.calibration import GRID, Calibration
from msml.models.files.formats import file_format, find_model_file, name_in_errors
from msml.models.loading import load_model, read_calibration
from msml.models.weights import check_threshold

logger = logging.getLogger(__name__)

Face = np.ndarray | str | Path | Image.Image
Faces = np.ndarray | Iterable[Face]


class Recognizer:
    """Works on aligned faces: uint8 RGB (N, H, W, 3), or a list of arrays, paths or Pillow images.

    `Recognizer.load` reads a file. `Recognizer(network)` follows a network that is still in
    training, on its own device, and never changes it.
    """

    def __init__(
        self,
        network: Network | Runner,
        threshold: float | None = None,
        *,
        calibration: Calibration | None = None,
    ) -> None:
        if not isinstance(network, torch.nn.Module | Runner):
            raise MSMLError(
                f"Recognizer takes a network, and not a {type(network).__name__}. "
                "To read a file, call Recognizer.load(path)."
            )
        self._runner = network if isinstance(network, Runner) else LiveRunner(network)
        self.calibration = calibration
        self._saved_threshold = check_threshold(threshold)
        self._given_threshold: float | None = None
        if calibration and threshold not in (None, calibration.threshold):
            self.threshold = threshold
        self._has_warned = False
        self.input_size = self._runner.input_size
        self.face_size = self._runner.sides[0]
        self.model_input = self._runner.model_input
        self.embedding_size = self._runner.embedding_size
        self.has_segmentation = self._runner.has_segmentation

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        device: str | torch.device | None = None,
        backbone: str | None = None,
        exact: bool = False,
        bfloat16: bool = False,
        model_input: str | None = None,
    ) -> "Recognizer":
        """Load a run folder, a weight file, a checkpoint, ONNX, or an `hf://` name for one.

        `device` defaults to the GPU where there is one. A GPU works in half precision unless
        `exact` asks for float32. A CPU works in float32 unless `bfloat16` allows that, and the CPU
        has it. `backbone` permits the `module:Class` that the file needs.
        `model_input` declares what the model is fed, such as `imagenet` or `unit,bgr`.
        """
        if exact and bfloat16:
            raise MSMLError("exact=True asks for float32, so leave out bfloat16=True.")
        file, device = find_model_file(path), choose_device(device)
        if file_format(file) == "onnx":
            with name_in_errors(file):
                runner: Runner = (onnx := OnnxRunner(file, device, model_input))
                threshold, calibration = onnx.threshold, onnx.calibration
        else:
            network, threshold = load_model(file, backbone=backbone, model_input=model_input)
            calibration = read_calibration(file)
            is_cuda = device.type == "cuda"
            runner = (
                CudaRunner(network, device, exact) if is_cuda else FoldedRunner(network, device)
            )
        if bfloat16 and device.type == "cpu":
            runner = in_bfloat16(runner, file, model_input)
        if calibration and calibration.space not in (None, runner.space):
            logger.warning(
                "%s: its calibration was fitted to other weights or another input, and is ignored. "
                "Run msml-calibrate again.",
                file,
            )
            threshold = calibration = None
        return cls(runner, threshold, calibration=calibration)

    @property
    def space(self) -> str:
        """Embeddings can be compared only between models that have the same `space`."""
        return self._runner.space

    @property
    def threshold(self) -> float | None:
        """The cosine above which two faces count as one person; if calibrated, two bare faces.

        Setting it overrules a calibration, until it is set to None.
        """
        if self._given_threshold is not None:
            return self._given_threshold
        return self.calibration.threshold if self.calibration else self._saved_threshold

    @threshold.setter
    def threshold(self, cosine: float | None) -> None:
        self._saved_threshold, self._given_threshold = None, check_threshold(cosine)

    def rule(self, threshold: float | None = None) -> Rule:
        """What decides: a given threshold, else the calibration, else the saved threshold."""
        given = self._given_threshold if threshold is None else check_threshold(threshold)
        calibration = self.calibration
        if given is not None:
            return Rule(given, "given", calibration)
        if calibration is None:
            return Rule(self.threshold, None if self.threshold is None else "saved")
        if calibration.cover and self.has_segmentation:
            return Rule(calibration.threshold, "calibrated", calibration)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "This model's threshold cannot follow what is covered, %s. %s",
                "since this file has no mask output: export it with --mask"
                if calibration.cover
                else "since it was calibrated without masks",
                calibration.describe_blindness(),
            )
        return Rule(calibration.threshold, "calibrated_for_bare", calibration)

    def embed(self, faces: Faces, flip: bool = False, normalize: bool = True) -> np.ndarray:
        """Float32 embeddings (N, D). `flip` adds the mirror image's.

        They have unit length, or without `normalize` the length that the model gives them.
        """
        rows = [np.empty((0, self.embedding_size), np.float32)]
        for batch in self._batches_of(faces):
            embeddings, _ = self._run(batch, flip, with_mask=False)
            rows.append(_unit_length(embeddings) if normalize else embeddings)
        return np.concatenate(rows)

    def segment(self, faces: Faces) -> np.ndarray:
        """The probability (N, H, W) that each pixel is covered, for faces of one size."""
        if not self.has_segmentation:
            raise MSMLError(
                "This model gives no masks. Add a segmentation branch with `msml-harden`. "
                "An ONNX export needs `msml-export --mask`."
            )
        images = list(_images(faces))
        sizes = sorted({image.shape[:2] for image in images})
        if isinstance(faces, np.ndarray) and faces.ndim == 4:
            sizes = [faces.shape[1:3]]  # An empty array has a size too.
        if len(sizes) > 1:
            raise MSMLError(
                f"segment needs faces of one size, and got {sizes[0]} and {sizes[1]}. "
                "Call it once for each size."
            )
        height, width = sizes[0] if sizes else (self.input_size, self.input_size)
        result = np.empty((len(images), height, width), np.float32)
        left, right = self._missing_columns(height, width)
        for index, mask in enumerate(self._masks(images)):
            result[index] = cv2.resize(mask, (left + width + right, height))[:, left : left + width]
        return result.clip(0, 1, out=result)

    def examine(self, faces: Faces, flip: bool = True) -> Examined:
        """Embeddings and what is covered, from one pass. Thresholds expect `flip`."""
        rows = [np.empty((0, self.embedding_size), np.float32)]
        cover, shares, parts = [], [], []
        for batch in self._batches_of(faces):
            embeddings, masks = self._run(batch, flip, with_mask=self.has_segmentation)
            rows.append(_unit_length(embeddings))
            for mask in () if masks is None else masks:
                hidden = (mask > 0.5).astype(np.float32)
                cover.append(cv2.resize(hidden, (GRID, GRID), interpolation=cv2.INTER_AREA))
                shares.append(covered_share(mask))
                parts.append(covered_parts(mask))
        if not self.has_segmentation:
            return Examined(np.concatenate(rows))
        cells = np.array(cover, np.float32).reshape(-1, GRID**2).clip(0, 1)
        return Examined(np.concatenate(rows), cells, np.array(shares), parts)

    def compare(self, faces: Faces, others: Faces, threshold: float | None = None) -> Comparison:
        """Every face against every other. `threshold`, a cosine, replaces the model's own."""
        rule, first = self.rule(threshold), self.examine(faces)
        return rule.compare(first, first if others is faces else self.examine(others))

    def verify(self, a: Face, b: Face, threshold: float | None = None) -> Verification:
        """Compare two faces. `threshold`, a cosine, replaces the model's own."""
        rule, both = self.rule(threshold), self.examine([a, b])
        return rule.compare(both, both).pair(0, 1)

    def _run(
        self, batch: np.ndarray, flip: bool, with_mask: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        embeddings, masks = self._runner.run(batch, with_mask)
        if flip:
            embeddings = embeddings + self._runner.run(_mirrored(batch), with_mask=False)[0]
        if not np.isfinite(embeddings).all():
            raise MSMLError(
                "The model gives embeddings that are NaN or infinite. Its weights are damaged, "
                "or its training diverged: use another copy or an earlier checkpoint."
            )
        return embeddings, masks

    def _masks(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for batch in self._batches(images):
            _, masks = self._runner.run(batch, with_mask=True)
            assert masks is not None
            yield from masks

    def _batches_of(self, faces: Faces) -> Iterable[np.ndarray]:
        side, step = self.face_size, self._runner.batch_size
        ready = (np.uint8, (side, side, 3))
        if isinstance(faces, np.ndarray) and (faces.dtype, faces.shape[1:]) == ready:
            return (faces[start : start + step].copy() for start in range(0, len(faces), step))
        return self._batches(_images(faces))

    def _batches(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        sides = self._runner.sides
        shapes = [(side, side, 3) for side in sides]
        widened = map(self._widened, images)
        fitted = (image if image.shape in shapes else resize(image, sides[0]) for image in widened)
        for _, alike in groupby(fitted, key=len):
            while batch := list(islice(alike, self._runner.batch_size)):
                yield np.stack(batch)

    def _widened(self, image: np.ndarray) -> np.ndarray:
        missing = self._missing_columns(*image.shape[:2])
        return np.pad(image, [(0, 0), missing, (0, 0)], "edge") if any(missing) else image

    def _missing_columns(self, height: int, width: int) -> tuple[int, int]:
        """At the left and right of a face that is already cropped for a narrow model."""
        is_cropped = height * self.model_input.width == width * self.model_input.height
        spare = height - width if is_cropped else 0
        return spare // 2, spare - spare // 2


def _images(faces: Faces) -> Iterator[np.ndarray]:
    return map(as_rgb, check_faces(faces))


def check_faces(faces: Faces) -> Faces:
    if isinstance(faces, np.ndarray):
        if len(faces.shape) == 0 or (len(faces) and (faces.ndim != 4 or faces.shape[3] > 4)):
            raise MSMLError(
                f"Faces must be an array (N, H, W, 3), and this one is {faces.shape}. "
                "Put a single face in a list."
            )
    elif isinstance(faces, str | torch.Tensor) or not isinstance(faces, Iterable):
        raise MSMLError(
            "Faces must be a uint8 array (N, H, W, 3), or a list of arrays, paths or Pillow "
            f"images, and not a {type(faces).__name__}. Put a single face in a list."
        )
    return faces


def _mirrored(faces: np.ndarray) -> np.ndarray:
    # Many times faster than copying a reversed NumPy view.
    return cv2.flip(faces.reshape(-1, *faces.shape[2:]), 1).reshape(faces.shape)


def _unit_length(embeddings: np.ndarray) -> np.ndarray:
    # In float64, where the squares of an untrained network's outputs cannot overflow.
    lengths = np.linalg.norm(embeddings.astype(np.float64), axis=1, keepdims=True)
    return (embeddings / np.maximum(lengths, 1e-30)).astype(np.float32)
