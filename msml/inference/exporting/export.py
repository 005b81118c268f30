"""Any MODEL as an ONNX file, or as one self-describing weight file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.files import atomic_path
from msml.images import Picture
from msml.inference.exporting.int8 import Agreement, choose_faces, quantise
from msml.inference.exporting.onnx_file import write_checked
from msml.models.files.formats import find_model_file
from msml.models.loading import load_model, read_calibration
from msml.models.weights import check_threshold, save_weights


class Export(NamedTuple):
    output: Path
    threshold: float | None
    """The cosine that the file holds."""
    difference: float | None
    """For ONNX, the largest between its unit embeddings and PyTorch's, before any int8."""
    int8: Agreement | None = None


def export(
    model: str | Path,
    output: str | Path,
    *,
    like: str | Path | None = None,
    mask: bool = False,
    int8: Sequence[Picture] | np.ndarray | None = None,
    threshold: float | None = None,
    model_input: str | None = None,
    like_input: str | None = None,
    backbone: str | None = None,
) -> Export:
    """`like` is an ONNX file that `output` is to replace, and `like_input` what that is fed.

    `threshold` takes the place of the model's own, and of its calibration. `int8` are aligned
    faces, on which the weights are rounded to 8 bits.
    """
    source, output = find_model_file(model), Path(output)
    check_output(output, source, *([find_model_file(like)] if like else []))
    if output.suffix.lower() != ".onnx" and (mask or like):
        raise MSMLError(
            f"{'--mask' if mask else '--like'} is for ONNX. A weight file always keeps the "
            "segmentation branch, and says what it takes."
        )
    if output.suffix.lower() != ".onnx" and int8 is not None:
        raise MSMLError("--int8 is for ONNX. Name a file that ends in .onnx.")
    faces = None if int8 is None else choose_faces(int8)
    given = check_threshold(threshold)
    network, saved = load_model(source, backbone=backbone, model_input=model_input)
    threshold, calibration = (saved, read_calibration(source)) if given is None else (given, None)
    if output.suffix.lower() != ".onnx":
        save_weights(output, network, threshold=threshold, calibration=calibration)
        return Export(output, threshold, None)
    with atomic_path(output) as partial:
        options = (threshold, mask, calibration, like, like_input)
        difference = write_checked(partial, output, network, *options)
        agreement = None if faces is None else quantise(partial, faces)
    return Export(output, threshold, difference, agreement)


def check_output(output: Path, *read: Path) -> None:
    """Refuse a name that is of no model, or that would cost the user one."""
    if output.suffix.lower() not in (".onnx", ".safetensors") or output.is_dir():
        raise MSMLError(f"Cannot write {output}: name a file that ends in .onnx or .safetensors.")
    if output.exists() and any(output.samefile(source) for source in read):
        raise MSMLError(f"{output} is the model being read. Choose another name.")
    is_run_weights = output.name in ("best.safetensors", "model.safetensors")
    if output.exists() and is_run_weights and output.with_name("config.yaml").exists():
        raise MSMLError(f"{output} holds the weights of a training run. Choose another name.")
