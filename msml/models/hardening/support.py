"""What hardening can add to a model: repairs, only the re-aligner, or nothing."""

from typing import Literal, NamedTuple

from msml.models.files.opened import OpenedModel
from msml.models.onnx.session import MASKING_KEY, output_roles


class Support(NamedTuple):
    kind: Literal["inside", "around", None]
    """With repairs between its layers, around its untouched graph, or not at all."""
    reason: str | None = None
    """Why not inside, as a clause about "it"."""
    operator: str | None = None
    """The ONNX operator that forced it, if one did."""


def has_hardening_parts(model: OpenedModel) -> bool:
    """Whether it has a segmentation branch, FM operators or a re-aligner already."""
    return model.has_segmentation or bool(model.onnx and model.onnx.metadata.get(MASKING_KEY))


def hardening_support(model: OpenedModel) -> Support:
    """How far `model` can be hardened. An ONNX file is rebuilt in PyTorch to find out."""
    from msml.models.hardening.adapters import block_shapes
    from msml.models.onnx.rebuild import CannotRebuildError

    graph = model.onnx
    if has_hardening_parts(model):
        return Support(None, "it is hardened, or has a segmentation branch, already")
    try:
        places = block_shapes(model.network().backbone)
    except CannotRebuildError as error:
        return Support("around", error.reason, error.operator)
    if len(places) < 2:
        return Support("around" if graph else None, "it has fewer than two feature maps to repair")
    for name, role in output_roles(graph).items() if graph else ():
        if role is None:
            return Support("around", f"only its own graph can give its output '{name}'")
    return Support("inside")
