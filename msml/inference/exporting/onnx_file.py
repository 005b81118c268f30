"""Writing a network as an ONNX file, which is kept only if it agrees with PyTorch."""

import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

import masks
import msml
from msml.drawn_people import draw_face
from msml.errors import MSMLError
from msml.files import atomic_path
from msml.images import resize
from msml.inference.exporting.conversion import Fed, convert
from msml.inference.exporting.drop_in import convert_like
from msml.inference.runners.base import export_size
from msml.inference.runners.pytorch import forward
from msml.models import Network
from msml.models.files.calibration import METADATA_KEY as CALIBRATION_KEY
from msml.models.files.calibration import Calibration, calibration_to_metadata
from msml.models.files.formats import file_format, find_model_file, name_in_errors
from msml.models.files.model_input import ModelInput
from msml.models.files.probing import probe_faces
from msml.models.files.scaling_check import check_scaling
from msml.models.onnx import session as onnx_file
from msml.models.onnx.session import OnnxFile
from msml.models.spaces import embedding_space
from msml.models.weights import check_threshold
from msml.plugins import require_extra

logger = logging.getLogger(__name__)

_INPUT, _OUTPUT = "faces", "embedding"
_TOLERANCE, _FLOAT16_TOLERANCE = 1e-4, 5e-3
# A pixel on the edge of a mask moves much further than a unit-length embedding does.
_MASK_TOLERANCE = 1e-3


def export_onnx(
    path: str | Path,
    network: Network,
    *,
    threshold: float | None = None,
    mask: bool = False,
    calibration: Calibration | None = None,
    like: str | Path | None = None,
    like_input: str | None = None,
) -> float:
    """Write `path` only if it agrees with PyTorch, and give the largest difference found.

    `mask` adds a second output: the probability (N, H, W) that each pixel is covered. `like` is
    an ONNX file whose inputs and outputs this one takes on, and `like_input` declares its pixels.
    """
    with atomic_path(Path(path)) as partial:
        options = (threshold, mask, calibration, like, like_input)
        return write_checked(partial, path, network, *options)


def write_checked(
    partial: Path,
    path: str | Path,
    network: Network,
    threshold: float | None,
    mask: bool,
    calibration: Calibration | None,
    like: str | Path | None,
    like_input: str | None,
) -> float:
    """`export_onnx` into a file that is yet to become `path`."""
    if mask and like is not None:
        raise MSMLError("A file that is --like another has that one's outputs. Leave out --mask.")
    if mask and network.segmentation is None:
        raise MSMLError("This model has no segmentation branch to give a mask. Leave out --mask.")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")
    threshold, reference = check_threshold(threshold), copy.deepcopy(network).cpu().eval()
    partial.touch()  # An unwritable path shows before the slow part.
    if like is None:
        side = export_size(network.backbone.input.size)
        fed = ModelInput(height=side, width=side, source="metadata")
        _warn_of_another_interface(network, fed, path)
        model, metadata = (
            _convert(copy.deepcopy(reference), fed, mask),
            _explanations(network, fed, mask),
        )
    else:
        file, original = _open_original(like, like_input, network)
        fed, metadata = original.model_input, _inherited(file, original, network)
        model = convert_like(copy.deepcopy(reference), file, original)
    metadata |= _description(network, fed) | calibration_to_metadata(calibration)
    if threshold is not None:
        metadata[onnx_file.THRESHOLD_KEY] = repr(threshold)
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    partial.write_bytes(model.SerializeToString())
    try:
        return _check(partial, reference, mask)
    except MSMLError as error:
        raise MSMLError(f"{path} was not written, because {error}") from None


def _convert(network: Network, fed: ModelInput, mask: bool) -> Any:
    example, outputs = torch.zeros(2, 3, fed.height, fed.width), [_OUTPUT, onnx_file.MASK_OUTPUT]
    module = Fed(network, fed, mask)
    return convert(module, example, _INPUT, outputs[: 1 + mask], network.config.backbone)


def _description(network: Network, fed: ModelInput) -> dict[str, str]:
    return {
        onnx_file.FORMAT_KEY: onnx_file.FORMAT_VERSION,
        onnx_file.MASKING_KEY: ",".join(network.masking),
        onnx_file.SPACE_KEY: embedding_space(network),
        "msml_version": msml.__version__,
        # A guess is not written down as a fact.
        **({} if fed.source == "assumed" else fed.as_metadata()),
    }


def _explanations(network: Network, fed: ModelInput, mask: bool) -> dict[str, str]:
    metadata = {
        "backbone": network.config.backbone,
        "input_size": str(fed.height),
        "pixel_scaling": "(pixel - pixel_mean) / pixel_std, on pixels of 0 to 255",
        "embedding": "not normalised; compare by cosine",
    }
    if mask:
        metadata[onnx_file.MASK_OUTPUT] = "the probability that each input pixel is covered"
    return metadata


def _warn_of_another_interface(network: Network, fed: ModelInput, path: str | Path) -> None:
    if (source := network.backbone.interface) is None:
        return
    was = source.model_input
    names = (source.input.name, *(port.name for port in source.outputs))
    differences = {
        f"takes '{was.pixels}' pixels": not was.has_pixels_of(fed),
        f"takes {source.input.type} {source.input.shape}": (
            (was.layout, was.height, was.width, source.input.type)
            != (fed.layout, fed.height, fed.width, "float32")
        ),
        f"has the names {', '.join(names)}": names != (_INPUT, _OUTPUT),
    }
    if found := [difference for difference, holds in differences.items() if holds]:
        logger.warning(
            f"{path} cannot be put in the place of the file that this model came from, which "
            f"{' and '.join(found)}. For a drop-in replacement, add --like ORIGINAL.onnx."
        )


def _open_original(
    like: str | Path, declared: str | None, network: Network
) -> tuple[Path, OnnxFile]:
    file = find_model_file(like)
    if file_format(file) != "onnx":
        raise MSMLError(f"{file} is no ONNX file, so it has no inputs and outputs to be --like.")
    with name_in_errors(file):
        original, source = OnnxFile(file, model_input=declared), network.backbone.interface
        if declared is None and source is not None and source.input == original.interface.input:
            # What the user declared when the model was made from this file still holds.
            fed, space = source.model_input, embedding_space(network)
            words = f"{fed.pixels} {fed.channel_order} {fed.layout} {fed.height}x{fed.width}"
            is_guess = original.model_input.source == "assumed" and fed.source == "declared"
            if is_guess or original.space != space:
                as_before = OnnxFile(file, model_input=words)
                original = as_before if is_guess or as_before.space == space else original
        check_scaling(file, original)
    return file, original


def _inherited(file: Path, original: OnnxFile, network: Network) -> dict[str, str]:
    """The original's metadata, but for what holds only for that model."""
    stale = {CALIBRATION_KEY, onnx_file.INNER_MASK_KEY}
    if original.space != embedding_space(network):
        stale.add(onnx_file.THRESHOLD_KEY)
        logger.warning(
            f"This model's embeddings cannot be compared with those of {file}. Enrol every face "
            "again, and use this model's own threshold."
        )
    return {key: value for key, value in original.metadata.items() if key not in stale}


def _check(file: Path, network: Network, mask: bool) -> float:
    exported = OnnxFile(file)
    fed, rng = exported.model_input, np.random.default_rng(0)
    # Operators may be off for a bare face, so one is covered.
    covered, _ = masks.occluder("block")(resize(draw_face(0, 0), fed.height), rng)
    faces = np.stack([covered, *probe_faces(2, fed.height)])
    pixels = faces.astype(np.float32)
    if spare := fed.height - fed.width:  # The file gets no such columns, and makes them up.
        grey = fed.mean[:: -1 if fed.channel_order == "BGR" else 1]
        pixels[:, :, : spare // 2] = pixels[:, :, fed.width + spare // 2 :] = grey
    with torch.no_grad():
        embeddings, expected_masks = forward(network, torch.from_numpy(pixels), mask)
    results = exported.run(faces, mask)
    found = np.concatenate([results[0], exported.run(faces[:1])[0]])
    difference = float(np.abs(_unit(found) - _unit(embeddings.numpy()[[0, 1, 2, 0]])).max())
    types = {port.type for port in (exported.interface.input, *exported.interface.outputs)}
    checks = [("embeddings", difference, _FLOAT16_TOLERANCE if "float16" in types else _TOLERANCE)]
    if expected_masks is not None:
        expected = torch.nn.functional.interpolate(
            expected_masks[:, None], fed.height, mode="bilinear"
        )
        errors = results[1] - expected[:, 0].numpy()
        checks.append(("masks", float(np.abs(errors).max()), _MASK_TOLERANCE))
    for what, largest, tolerance in checks:
        if not largest <= tolerance:
            raise MSMLError(
                f"its {what} differ from PyTorch's by {largest:.1e}, and the limit is "
                f"{tolerance:.0e}. Export to .safetensors instead."
            )
    return difference


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True).clip(1e-30)
