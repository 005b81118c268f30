"""Any MODEL as an ONNX file, or as one self-describing weight file."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.files import check_replaceable, check_writable
from msml.images import Picture
from msml.inference.exporting.drop_in import open_original
from msml.inference.exporting.int8 import Agreement, choose_faces, quantise
from msml.inference.exporting.mask_port import add_mask_output
from msml.inference.exporting.onnx_file import OnnxModel, to_onnx
from msml.models.files.facts import ModelFacts
from msml.models.files.opening import Model, OpenedModel, open_model, written_by
from msml.models.onnx.session import MASKING_KEY
from msml.models.weights import write_weights


class Export(NamedTuple):
    output: Path
    threshold: float | None
    """The cosine that the file holds."""
    difference: float | None
    """For a conversion to ONNX, the largest between its unit embeddings and PyTorch's."""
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
    overwrite: bool = False,
    command: str = "msml-export",
) -> Export:
    """`like` is an ONNX file that `output` is to replace, and `like_input` what that is fed.

    `threshold` takes the place of the model's own, and of its calibration. `int8` are aligned
    faces, on which the weights are rounded to 8 bits. Without `overwrite`, only an earlier output
    of the same `command` is replaced.
    """
    output = Path(output)
    is_onnx = output.suffix.lower() == ".onnx"
    for flag, is_given in {"--mask": mask, "--like": like, "--int8": int8 is not None}.items():
        if is_given and not is_onnx:
            raise MSMLError(f"{flag} is for ONNX. Name a file that ends in .onnx.")
    if mask and like:
        raise MSMLError("A file that is --like another has that one's outputs. Leave out --mask.")
    faces = None if int8 is None else choose_faces(int8)
    source = open_model(model, model_input=model_input, backbone=backbone)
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
    exported, agreement = _as_onnx(source, facts, original, like_input, mask), None
    if faces is not None:
        exported, agreement = quantise(exported, faces)
    exported.write(output, command)
    return Export(output, exported.facts.threshold, exported.difference, agreement)


def _as_onnx(
    source: OpenedModel, facts: ModelFacts, like: Model | None, like_input: str | None, mask: bool
) -> OnnxModel:
    opened = source.onnx
    if opened and not like and (opened.has_mask or opened.metadata.get(MASKING_KEY)):
        graph = copy.deepcopy(opened.graph)  # It cannot be rebuilt, and has no need to be.
        if mask:
            add_mask_output(graph, opened)
        return OnnxModel(graph, facts)
    network = source.network()
    return to_onnx(network, facts, open_original(like, like_input, network) if like else None, mask)


def check_output(output: Path, *read: Path) -> None:
    """Refuse a name that is of no model, or that would cost the user one."""
    if output.suffix.lower() not in (".onnx", ".safetensors") or output.is_dir():
        raise MSMLError(f"Cannot write {output}: name a file that ends in .onnx or .safetensors.")
    if output.exists() and any(output.samefile(source) for source in read):
        raise MSMLError(f"{output} is the model being read. Choose another name.")
    is_run_weights = output.name in ("best.safetensors", "model.safetensors")
    if output.exists() and is_run_weights and output.with_name("config.yaml").exists():
        raise MSMLError(f"{output} holds the weights of a training run. Choose another name.")
