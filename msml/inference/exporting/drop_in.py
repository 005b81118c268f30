"""An ONNX graph that is called exactly as another file is, and loads wherever that one does."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from msml.errors import MSMLError
from msml.inference.exporting.around import name_for_insightface, warn_of_lost_calibration
from msml.inference.exporting.conversion import (
    INNER_MASK,
    NetworkWithInput,
    convert,
    keep_mask_inside,
)
from msml.models import Network
from msml.models.backbones.graph import GraphBackbone, Operand
from msml.models.files.facts import ModelFacts, Port, space_of
from msml.models.files.opened import Model, OpenedGraph, open_model
from msml.models.onnx.session import INNER_MASK_KEY, Role, noise_faces, output_roles
from msml.models.weights import embedding_space

logger = logging.getLogger(__name__)


def open_original(like: Model, declared: str | None, network: Network) -> OpenedGraph:
    """Open the file that `network` is to replace, with the `declared` input if there is one.

    If `network` was rebuilt from that file, it knows the file's input, and that is used.
    """
    source = network.backbone.interface
    original = open_model(like, model_input=declared)
    if not isinstance(original, OpenedGraph):
        raise MSMLError(
            f"{original} is no ONNX file, so it has no inputs and outputs to be --like."
        )
    if declared is None and source is not None and source.input == original.onnx.interface.input:
        was, now = source.model_input, original.facts.model_input
        same_size = original
        if (was.layout, was.height, was.width) != (now.layout, now.height, now.width):
            geometry = f"{was.layout} {was.height}x{was.width}"
            same_size = open_model(original.file, model_input=geometry)  # type: ignore[assignment]
        is_known = now.source == "assumed" and was.source in ("declared", "tested")
        if is_known or same_size.onnx.fed(was).space == embedding_space(network):
            original = same_size.fed(was)
    return original


def facts_like(original: OpenedGraph, facts: ModelFacts) -> ModelFacts:
    """Those of a model's `facts` that hold once it takes the place of `original`."""
    theirs, own = original.facts, facts.model_input
    fed, space = theirs.model_input, facts.space
    if fed.width * own.height < own.width * fed.height:  # It would see less of each face.
        space = space_of(f"{space} {fed.height}x{fed.width}", fed)
    facts = facts.moved_to(fed, space, "The model")
    if space != theirs.space:
        logger.warning(
            f"This model's embeddings cannot be compared with those of {original}. Enrol every "
            "face again, and use this model's own threshold."
        )
    else:
        facts = replace(facts, guessed_space=theirs.guessed_space)
        if facts.threshold is None:
            facts = replace(
                facts, threshold=theirs.threshold, threshold_is_stated=theirs.threshold_is_stated
            )
    warn_of_lost_calibration(original, facts)
    return facts


def convert_like(network: Network, original: OpenedGraph) -> Any:
    """The network, which is taken over, behind the inputs and outputs of `original`."""
    theirs, interface = original.onnx, original.onnx.interface
    if original.embedding_size != network.backbone.embedding_size:
        raise MSMLError(
            f"{original} gives {original.embedding_size} numbers for a face, and this model "
            f"{network.backbone.embedding_size}, so one cannot replace the other. Leave out --like."
        )
    roles = output_roles(theirs)
    for name, role in roles.items():
        if role is None:
            raise MSMLError(
                f"The output '{name}' of {original} is neither the embedding nor its length, so "
                "no other model can give it. Remove that output, or export without --like."
            )
    if "mask" in roles.values() and network.segmentation is None:
        raise MSMLError(f"{original} also gives a mask, and this model has none. Leave out --like.")
    if "length" in roles.values() and isinstance(network.backbone, GraphBackbone):
        _take_off_normalising(network.backbone)
    faces = noise_faces(2, interface.model_input.height)
    is_unit = np.allclose(np.linalg.norm(theirs.run(faces)[0], axis=1), 1, atol=1e-2)
    inner = NetworkWithInput(network, interface.model_input)
    module = _WithOutputs(inner, interface.outputs, roles, is_unit)
    example = torch.from_numpy(interface.model_input.feed(faces).astype(interface.input.type))
    names = [*roles, *[INNER_MASK] * (network.segmentation is not None)]
    model = convert(module, example, interface.input.name, names, network.config.backbone)
    if network.segmentation is not None:
        keep_mask_inside(model)
    _copy_outside(theirs.graph, model)
    return model


class _WithOutputs(nn.Module):
    """Gives the original's outputs, each by its role, and then any mask."""

    def __init__(
        self, inner: NetworkWithInput, ports: list[Port], roles: dict[str, Role], is_unit: bool
    ) -> None:
        super().__init__()
        self.inner, self._ports, self._roles, self._is_unit = inner, ports, roles, is_unit

    def forward(self, faces: Tensor) -> tuple[Tensor, ...]:
        embedding, *mask = self.inner(faces)
        length = (embedding * embedding).sum(1, keepdim=True).sqrt()
        rows = {"embedding": embedding / length if self._is_unit else embedding, "length": length}
        outputs = [
            mask[0][:, 0] if role == "mask" else _shaped(rows[str(role)], port)
            for port, role in zip(self._ports, self._roles.values(), strict=True)
        ]
        return (*outputs, *mask)


def _take_off_normalising(backbone: GraphBackbone) -> None:
    """If it ends by scaling each embedding as a whole, leave that out, to give its length."""
    last = backbone.graph.layers[-1]
    lengths = [backbone.shapes[value][1:] for value in last.inputs]
    if last.kind in ("div", "mul") and (1,) in lengths:
        backbone.layers[-1] = Operand(1 - lengths.index((1,)))


def _shaped(rows: Tensor, port: Port) -> Tensor:
    """Rows (N, D) in the port's type, with its further axes of size 1, or (N,) if it has one."""
    if port.shape is not None and len(port.shape) != 2:
        rows = rows.reshape(-1, *(1 if size == 1 else rows.shape[1] for size in port.shape[1:]))
    return rows.to(getattr(torch, port.type))


def _copy_outside(theirs: Any, model: Any) -> None:
    """Copy all that a caller can see of the original: its ports, metadata and names."""
    graph = model.graph
    graph.input[0].CopyFrom(theirs.graph.input[0])
    for ours, output in zip(graph.output, theirs.graph.output, strict=True):
        ours.CopyFrom(output)
    model.metadata_props.extend(x for x in theirs.metadata_props if x.key != INNER_MASK_KEY)
    model.doc_string, model.domain = theirs.doc_string, theirs.domain
    model.model_version, graph.name = theirs.model_version, theirs.graph.name or graph.name
    name_for_insightface(graph, theirs.graph)
