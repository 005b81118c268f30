"""The ready-made re-aligner in front of a recogniser's own ONNX nodes. It needs no PyTorch."""

import copy
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from msml.errors import MSMLError
from msml.files import write_file
from msml.models.files.facts import ModelFacts, stamp
from msml.models.files.opened import OpenedModel
from msml.models.onnx.realigner import COVERS, OLDEST_OPSET, STILL, Move, RealignerWriter
from msml.models.onnx.session import MASKING_KEY

logger = logging.getLogger(__name__)

REALIGNER_ONLY = "realigner"
"""The value of `MASKING_KEY` in such a file."""
_IR_FOR_OLDEST_OPSET = 6


def write_around(
    output: Path, original: OpenedModel, realigns: Collection[str] = COVERS, framing: Move = STILL
) -> None:
    """Write a drop-in for the ONNX file `original`.

    It is the re-aligner, on for the kinds of occlusion in `realigns`, and then the same nodes.
    """
    theirs = original.onnx
    assert theirs is not None
    model = _with_realigner_opset(theirs.graph)
    graph, given = model.graph, model.graph.input[0]
    writer = RealignerWriter(graph, theirs.model_input, realigns, framing)
    _reconnect(graph, given.name, writer.realign(given.name, given.type.tensor_type.elem_type))
    for place, node in enumerate(writer.nodes):
        graph.node.insert(place, node)
    name_for_insightface(graph, theirs.graph.graph)
    model.ir_version = max(model.ir_version, _IR_FOR_OLDEST_OPSET)
    model.metadata_props.add(key=MASKING_KEY, value=REALIGNER_ONLY)  # The last of a key counts.
    stamp(model, replace(original.facts, calibration=None), "msml-harden")
    write_file(output, model.SerializeToString())


def warn_of_lost_calibration(original: OpenedModel, facts: ModelFacts) -> None:
    if original.facts.calibration and not facts.calibration:
        logger.warning(
            f"The calibration of {original} holds only for that file, and is left out. "
            "Run msml-calibrate on the new one."
        )


def name_for_insightface(graph: Any, theirs: Any) -> None:
    """InsightFace feeds raw pixels to a file with certain names among its first nodes."""
    first = [node.name for node in theirs.node[:8]]
    marks = (("Sub", "_minus"), ("Mul", "_mul"))
    if all(any(name.startswith(either) for name in first) for either in marks):
        for node, (mark, _) in zip(graph.node, marks, strict=False):
            node.name = f"{mark}_for_insightface_{node.name}"


def _with_realigner_opset(model: Any) -> Any:
    """A copy at an opset that has the re-aligner's operators."""
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset >= OLDEST_OPSET:
        return copy.deepcopy(model)
    from onnx import ModelProto, version_converter

    try:
        parsed = ModelProto.FromString(model.SerializeToString())
        return version_converter.convert_version(parsed, OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise MSMLError(
            f"The original is at opset {opset}, and cannot be brought to opset "
            f"{OLDEST_OPSET} ({error!s:.200}). Export it again at a later one."
        ) from None


def _reconnect(graph: Any, old: str, new: str) -> None:
    for node in graph.node:
        if old in node.input:
            node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            _reconnect(attribute.g, old, new)
