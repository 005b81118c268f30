"""A trained model behind three calls: embed, segment and verify."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from msml.errors import MSMLError
from msml.images import as_rgb, resize
from msml.inference.coverage import covered_parts, covered_share
from msml.inference.cuda_runner import CudaRunner
from msml.inference.devices import choose_device
from msml.inference.onnx_runner import OnnxRunner
from msml.inference.runner import Runner
from msml.inference.torch_runner import FoldedRunner, LiveRunner
from msml.models import Network
from msml.models.formats import file_format, find_model_file, name_in_errors
from msml.models.loading import load_model
from msml.models.weights import check_threshold

Face = np.ndarray | str | Path | Image.Image
Faces = np.ndarray | Iterable[Face]


@dataclass(frozen=True)
class Verification:
    similarity: float
    """The cosine between the two faces' embeddings."""
    same: bool | None
    """Whether `similarity` is above `threshold`; None without a threshold."""
    threshold: float | None
    """A cosine."""
    covered: tuple[float, ...] | None
    """The covered share of each of the two faces; None without a segmentation branch."""
    covered_parts: tuple[tuple[str, ...], ...] | None
    """For each face, which of "eyes", "nose" and "mouth" are covered."""


class Recognizer:
    """Works on aligned faces: uint8 RGB (N, H, W, 3), or a list of arrays, paths or Pillow images.

    `Recognizer.load` reads a file. `Recognizer(network)` follows a network that is still in
    training, on its own device, and never changes it.
    """

    def __init__(self, network: Network | Runner, threshold: float | None = None) -> None:
        if not isinstance(network, torch.nn.Module | Runner):
            raise MSMLError(
                f"Recognizer takes a network, and not a {type(network).__name__}. "
                "To read a file, call Recognizer.load(path)."
            )
        self._runner = network if isinstance(network, Runner) else LiveRunner(network)
        self.threshold = threshold
        self.input_size = self._runner.input_size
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
        model_input: str | None = None,
    ) -> "Recognizer":
        """Load a run folder, a weight file, a checkpoint, ONNX, or an `hf://` name for one.

        `device` defaults to the GPU where there is one. A GPU works in half precision unless
        `exact` asks for float32. `backbone` permits the `module:Class` that the file needs.
        `model_input` declares what the model is fed, such as `imagenet` or `unit,bgr`.
        """
        file, device = find_model_file(path), choose_device(device)
        if file_format(file) == "onnx":
            with name_in_errors(file):
                runner = OnnxRunner(file, device, model_input)
            return cls(runner, runner.threshold)
        network, threshold = load_model(file, backbone=backbone, model_input=model_input)
        if device.type == "cuda":
            return cls(CudaRunner(network, device, exact), threshold)
        return cls(FoldedRunner(network, device), threshold)

    @property
    def space(self) -> str:
        """Embeddings can be compared only between models that have the same `space`."""
        return self._runner.space

    @property
    def threshold(self) -> float | None:
        """The cosine above which two faces count as one person."""
        return self._threshold

    @threshold.setter
    def threshold(self, cosine: float | None) -> None:
        self._threshold = check_threshold(cosine)

    def embed(self, faces: Faces, flip: bool = False, normalize: bool = True) -> np.ndarray:
        """Float32 embeddings (N, D). `flip` adds the mirror image's.

        They have unit length, or without `normalize` the length that the model gives them.
        """
        rows = [np.empty((0, self.embedding_size), np.float32)]
        for batch in self._batches(_images(faces)):
            embeddings, _ = self._runner.run(batch, with_mask=False)
            if flip:
                embeddings = embeddings + self._runner.run(_mirrored(batch), with_mask=False)[0]
            if not np.isfinite(embeddings).all():
                raise MSMLError(
                    "The model gives embeddings that are NaN or infinite. Its weights are damaged, "
                    "or its training diverged: use another copy or an earlier checkpoint."
                )
            rows.append(_unit_length(embeddings) if normalize else embeddings)
        return np.concatenate(rows)

    def segment(self, faces: Faces) -> np.ndarray:
        """The probability (N, H, W) that each pixel is covered, for faces of one size."""
        if not self.has_segmentation:
            raise MSMLError(
                "This model gives no masks. Add a segmentation branch with `msml-train --occ "
                "--config harden --init MODEL`; an ONNX file also needs `msml-export --mask`."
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

    def verify(self, a: Face, b: Face, threshold: float | None = None) -> Verification:
        """Compare two faces. `threshold`, a cosine, replaces the saved one."""
        threshold = self.threshold if threshold is None else check_threshold(threshold)
        images = list(_images([a, b]))
        # With the mirror image, as when the threshold was fitted.
        first, second = self.embed(images, flip=True)
        similarity = float(np.clip(first @ second, -1, 1))
        same = None if threshold is None else similarity > threshold
        if not self.has_segmentation:
            return Verification(similarity, same, threshold, None, None)
        masks = list(self._masks(images))
        shares, parts = tuple(map(covered_share, masks)), tuple(map(covered_parts, masks))
        return Verification(similarity, same, threshold, shares, parts)

    def _masks(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for batch in self._batches(images):
            _, masks = self._runner.run(batch, with_mask=True)
            assert masks is not None
            yield from masks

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
    return map(as_rgb, faces)


def _mirrored(faces: np.ndarray) -> np.ndarray:
    # Many times faster than copying a reversed NumPy view.
    return cv2.flip(faces.reshape(-1, *faces.shape[2:]), 1).reshape(faces.shape)


def _unit_length(embeddings: np.ndarray) -> np.ndarray:
    # In float64, where the squares of an untrained network's outputs cannot overflow.
    lengths = np.linalg.norm(embeddings.astype(np.float64), axis=1, keepdims=True)
    return (embeddings / np.maximum(lengths, 1e-30)).astype(np.float32)
