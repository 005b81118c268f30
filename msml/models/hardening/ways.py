"""In which way a model can be hardened."""

from typing import Literal, NamedTuple

from msml.models.files.opened import OpenedModel
from msml.models.hardening.adapters import block_shapes
from msml.models.onnx.rebuild import CannotRebuildError
from msml.models.onnx.session import MASKING_KEY, output_roles


class Way(NamedTuple):
    kind: Literal["inside", "around", None]
    """With repairs between its layers, around its untouched graph, or not at all."""
    reason: str | None = None
    """Why not inside, as a clause about "it"."""
    operator: str | None = None
    """The ONNX operator that forced it, if one did."""


def hardening_way(model: OpenedModel) -> Way:
    """The best way for `model`. An ONNX file is rebuilt to find out."""
    graph = model.onnx
    if model.has_segmentation or (graph and graph.metadata.get(MASKING_KEY)):
        return Way(None, "it is hardened, or has a segmentation branch, already")
    try:
        places = block_shapes(model.network().backbone)
    except CannotRebuildError as error:
        return Way("around", error.reason, error.operator)
    if len(places) < 2:
        return Way("around" if graph else None, "it has fewer than two feature maps to repair")
    for name, role in output_roles(graph).items() if graph else ():
        if role is None:
            return Way("around", f"only its own graph can give its output '{name}'")
    return Way("inside")
