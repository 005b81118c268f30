"""Any MODEL as an ONNX file, or as one self-describing weight file."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.files import check_replaceable, check_writable
from msml.images import Picture
from msml.inference.exporting.conversion import add_mask_output
from msml.inference.exporting.drop_in import open_original
from msml.inference.exporting.int8 import Agreement, choose_faces, quantise
from msml.inference.exporting.onnx_file import OnnxModel, to_onnx
from msml.models.files.facts import ModelFacts
from msml.models.files.opened import Model, OpenedModel, check_output, open_model, written_by
from msml.models.onnx.rebuild import CannotRebuildError
from msml.models.onnx.session import MASKING_KEY
from msml.models.weights import write_weights


class Export(NamedTuple):
    """What `export` wrote."""

    output: Path
    threshold: float | None
    """The cosine that the file holds."""
    difference: float | None
    """For a conversion to ONNX, the largest difference of its unit embeddings from PyTorch's."""
    int8: Agreement | None = None


def export(
    model: Model,
    output: str | Path,
    *,
    like: Model | None = None,
    mask: bool = False,
    int8: Sequence[Picture] | np.ndarray | None = None,
    threshold: float | None = None,
    model_input: str | None = None,
    like_input: str | None = None,
    backbone: str | None = None,
    trust: Sequence[str] = (),
    overwrite: bool = False,
    command: str = "msml-export",
) -> Export:
    """Write a model as ONNX or as a weight file, as `msml-export` does.

    Args:
        model: Whatever `Recognizer.load` takes, as are `model_input`, `backbone` and `trust`.
        output: A file that ends in `.onnx` or `.safetensors`.
        like: An ONNX file whose inputs and outputs `output` takes on, in order to replace it.
        mask: Whether the occlusion mask (N, H, W) becomes a further output.
        int8: Eight or more aligned faces. The weights are stored in 8 bits, and checked on them.
        threshold: A cosine that replaces the model's own threshold and its calibration.
        like_input: What `like` is fed, where its file does not say.
        overwrite: Whether any file is replaced, and not only an earlier output of `command`.
        command: The writer that the file names.

    Raises:
        MSMLError: The model cannot be written so, or its ONNX form differs from PyTorch's.
    """
    output = Path(output)
    is_onnx = output.suffix.lower() == ".onnx"
    for flag, is_given in {"--mask": mask, "--like": like, "--int8": int8 is not None}.items():
        if is_given and not is_onnx:
            raise MSMLError(f"{flag} is for ONNX. Name a file that ends in .onnx.")
    faces = None if int8 is None else choose_faces(int8)
    source = open_model(model, model_input=model_input, backbone=backbone, trust=trust)
    facts = source.facts if threshold is None else source.facts.with_threshold(threshold)
    if mask and not source.has_segmentation:
        raise MSMLError(f"{source} has no segmentation branch to give a mask. Leave out --mask.")
    original = None if like is None else open_model(like, model_input=like_input)
    check_output(output, *(each.file for each in (source, original) if each))
    check_replaceable(output, lambda path: written_by(path) == command, overwrite)
    check_writable(output)
    if not is_onnx:
        write_weights(output, source.network(), facts, command)
        return Export(output, facts.threshold, None)
    exported = _as_onnx(source, facts, original, like_input, mask, faces is not None)
    agreement = None
    if faces is not None:
        exported, agreement = quantise(exported, faces)
    exported.write(output, command)
    return Export(output, exported.facts.threshold, exported.difference, agreement)


def _as_onnx(
    source: OpenedModel,
    facts: ModelFacts,
    like: OpenedModel | None,
    like_input: str | None,
    mask: bool,
    is_int8: bool,
) -> OnnxModel:
    """The model converted from PyTorch or, if it cannot be rebuilt there, its own graph."""
    opened = source.onnx
    try:
        network = source.network()
    except CannotRebuildError as error:
        assert opened is not None
        if like and not _is_called_like(source, like, like_input):
            raise MSMLError(
                f"{source} is not called as {like} is, and cannot be rebuilt: {error.reason}. "
                "Leave out --like to keep its own inputs and outputs. Or export the run folder or "
                "weight file that it came from with --like, and run msml-calibrate on the result."
            ) from None
        if not (like or is_int8 or opened.has_mask or opened.metadata.get(MASKING_KEY)):
            raise
        exported = OnnxModel(copy.deepcopy(opened.graph), facts)
    else:
        original = open_original(like, like_input, network) if like else None
        exported = to_onnx(network, facts, original)
    if mask:
        add_mask_output(exported.graph, exported.opened())
    return exported


def _is_called_like(source: OpenedModel, original: OpenedModel, declared: str | None) -> bool:
    """Whether the two files have the same inputs, outputs and pixel scaling."""
    if source.onnx is None or original.onnx is None:
        return False
    own, theirs = source.onnx.interface, original.onnx.interface
    if (own.input, own.outputs) != (theirs.input, theirs.outputs):
        return False
    # A file that was made from `original` knows its scaling, where that one does not say it.
    is_its_copy = original.onnx.fed(own.model_input).space == source.facts.space
    return own.model_input.has_pixels_of(theirs.model_input) or (is_its_copy and not declared)
