"""Writing a network as an ONNX file that drops into InsightFace."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import msml
from msml.errors import MSMLError
from msml.files import atomic_path
from msml.inference.folding import fold_batch_norms
from msml.inference.onnx_runner import OnnxRunner
from msml.inference.recognizer import Recognizer
from msml.inference.runner import export_size
from msml.models import Network
from msml.models.importers import onnx_file
from msml.models.probing import probe_faces
from msml.models.weights import check_threshold
from msml.plugins import require_extra

_OPSET = 18
_HALF_RANGE = 127.5
_TOLERANCE = 1e-4
# A pixel on the edge of a mask moves much further than a unit-length embedding does.
_MASK_TOLERANCE = 1e-3


class _Exported(nn.Module):
    """The network behind InsightFace's input: RGB (N, 3, side, side), scaled to [-1, 1]."""

    def __init__(self, network: Network, with_mask: bool) -> None:
        super().__init__()
        self.network = network
        self.with_mask = with_mask
        preprocess = network.preprocess
        gain = _HALF_RANGE / preprocess.std
        self.gain = gain * preprocess.luma if preprocess.spec.channels == 1 else gain
        self.offset = (_HALF_RANGE - preprocess.mean) / preprocess.std
        self.rescales = bool((self.gain != 1).any() or self.offset.any())

    def forward(self, faces: Tensor) -> tuple[Tensor, ...]:
        spec = self.network.backbone.input
        images = _resized(faces, spec.size)
        if spec.channels == 1:
            images = F.conv2d(images, self.gain, self.offset.flatten())
        elif self.rescales:
            images = images * self.gain + self.offset
        output = self.network(images, self.with_mask)
        if not self.with_mask:
            return (output.embedding,)
        covered = _resized(output.mask_logits.softmax(1)[:, :1], faces.shape[-1])
        return output.embedding, covered[:, 0]


def _resized(images: Tensor, side: int) -> Tensor:
    return images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear")


def export_onnx(
    path: str | Path, network: Network, *, threshold: float | None = None, mask: bool = False
) -> float:
    """Write `path` only if it agrees with PyTorch, and give the largest difference found.

    `mask` adds a second output: the probability (N, H, W) that each pixel is covered.
    """
    if mask and network.segmentation is None:
        raise MSMLError("This model has no segmentation branch to give a mask. Leave out --mask.")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")
    metadata = _metadata(network, check_threshold(threshold), mask)
    reference = copy.deepcopy(network).cpu().eval()
    with atomic_path(Path(path)) as partial:
        partial.touch()  # An unwritable path shows before the slow part.
        model = _convert(copy.deepcopy(reference), mask)
        for key, value in metadata.items():
            model.metadata_props.add(key=key, value=value)
        partial.write_bytes(model.SerializeToString())
        try:
            return _check(partial, reference, mask)
        except MSMLError as error:
            raise MSMLError(f"{path} was not written, because {error}") from None


def _metadata(network: Network, threshold: float | None, mask: bool) -> dict[str, str]:
    metadata = {
        onnx_file.FORMAT_KEY: onnx_file.FORMAT_VERSION,
        onnx_file.MASKING_KEY: ",".join(network.masking),
        "msml_version": msml.__version__,
        "backbone": network.config.backbone,
        "input_size": str(export_size(network.backbone.input.size)),
        "layout": "NCHW",
        "channel_order": "RGB",
        "pixel_mean": str(_HALF_RANGE),
        "pixel_std": str(_HALF_RANGE),
        "pixel_scaling": "(pixel - pixel_mean) / pixel_std, on pixels of 0 to 255",
        "embedding": "not normalised; compare by cosine",
    }
    if threshold is not None:
        metadata[onnx_file.THRESHOLD_KEY] = repr(threshold)
    if mask:
        metadata[onnx_file.MASK_OUTPUT] = "the probability that each input pixel is covered"
    return metadata


def _convert(network: Network, mask: bool) -> Any:
    fold_batch_norms(network)
    side = export_size(network.backbone.input.size)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                _Exported(network, mask).eval(),
                (torch.zeros(2, 3, side, side),),
                input_names=["faces"],
                output_names=["embedding", onnx_file.MASK_OUTPUT][: 1 + mask],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=_OPSET,
                dynamo=True,
                optimize=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise MSMLError(
            f"PyTorch cannot turn {network.config.backbone} into ONNX: "
            f"{error.__cause__ or error!s:.300}\nExport to .safetensors instead."
        ) from error
    assert program is not None
    model = program.model_proto
    for number, node in enumerate(model.graph.node):
        # InsightFace feeds raw pixels if early nodes are named Sub… and Mul….
        node.name = f"{number}_{node.op_type}"
        # Stack traces, with this machine's paths in them.
        node.ClearField("metadata_props")
    for end in (*model.graph.input, *model.graph.output):
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its notes concern PyTorch's internals, and the result is checked anyway."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def _check(file: Path, network: Network, mask: bool) -> float:
    exported, original = Recognizer(OnnxRunner(file, torch.device("cpu"))), Recognizer(network)
    faces = probe_faces(3, exported.input_size)
    found = np.concatenate([exported.embed(faces), exported.embed(faces[:1])])
    difference = float(np.abs(found - original.embed(faces)[[0, 1, 2, 0]]).max())
    checks = [("embeddings", difference, _TOLERANCE)]
    if mask:
        masks = exported.segment(faces) - original.segment(faces)
        checks.append(("masks", float(np.abs(masks).max()), _MASK_TOLERANCE))
    for what, largest, tolerance in checks:
        if not largest <= tolerance:
            raise MSMLError(
                f"its {what} differ from PyTorch's by {largest:.1e}, and the limit is "
                f"{tolerance:.0e}. Export to .safetensors instead."
            )
    return difference
