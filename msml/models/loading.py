"""Weight files and checkpoints as opened models, and any model as a network."""

import copy
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.models.files.facts import (
    PROVENANCE_KEY,
    THRESHOLD_KEY,
    ModelFacts,
    check_threshold,
    facts_in_header,
    space_of,
)
from msml.models.files.formats import Format
from msml.models.files.model_input import ModelInput
from msml.models.files.opened import Model, OpenedModel, open_model
from msml.models.importers.checkpoints import import_checkpoint
from msml.models.importers.tensors import read_checkpoint, read_safetensors
from msml.models.network import Network
from msml.models.preprocessing import Preprocess
from msml.models.weights import (
    METADATA_KEY,
    embedding_space,
    keep_space_until_trained,
    parse_header,
    rebuild_network,
    write_weights,
)
from msml.plugins import UntrustedBackboneError
from msml.provenance import parse_provenance


class LoadedModel(NamedTuple):
    network: Network
    """On the CPU, in float32 and in eval mode."""
    threshold: float | None
    """The cosine above which two faces count as one person, if the file holds one."""


def load_model(
    path: Model,
    *,
    backbone: str | None = None,
    trust: Sequence[str] = (),
    model_input: str | None = None,
) -> LoadedModel:
    """Any MODEL as a network that can be run or trained. The keywords are `open_model`'s."""
    model = open_model(path, backbone=backbone, trust=trust, model_input=model_input)
    return LoadedModel(model.network(), model.facts.threshold)


class OpenedWeights(OpenedModel):
    """One of our weight files, or someone's checkpoint."""

    def __init__(self, file: Path, kind: Format, network: Network, facts: ModelFacts) -> None:
        self.file, self.format, self.facts, self._network = file, kind, facts, network
        self.embedding_size = network.backbone.embedding_size
        self.has_segmentation = network.segmentation is not None

    def network(self) -> Network:
        return copy.deepcopy(self._network)

    def fed(self, model_input: ModelInput) -> "OpenedWeights":
        network = self.network()
        _feed(network, model_input)
        facts = self.facts.moved_to(network.backbone.model_input, embedding_space(network), self)
        return OpenedWeights(self.file, self.format, network, facts)

    def save(self, output: str | Path, facts: ModelFacts, written_by: str | None = None) -> None:
        write_weights(output, self._network, facts, written_by)


def read_weights(
    file: Path, kind: Format, backbone: str | None, trust: Sequence[str]
) -> OpenedWeights:
    tensors, metadata = (read_checkpoint(file), {}) if kind == "pytorch" else read_safetensors(file)
    if METADATA_KEY in metadata:
        description, header = parse_header(metadata[METADATA_KEY])
        try:
            network = rebuild_network(description, tensors, backbone=backbone, trust=trust)
        except UntrustedBackboneError as error:
            error.description[THRESHOLD_KEY] = check_threshold(header.get(THRESHOLD_KEY))
            made = parse_provenance(json.dumps(header.get(PROVENANCE_KEY, {})))
            error.description.update(made.described())
            raise
    else:
        network, header = import_checkpoint(file, tensors), {}
        vars(network.backbone).setdefault("input_source", "assumed")  # Unless the importer knew.
    keep_space_until_trained(network)
    fed, space = network.backbone.model_input, embedding_space(network)
    facts = facts_in_header(header, fed, space).moved_to(fed, space, file)
    return OpenedWeights(file, kind, network, facts)


def _feed(network: Network, new: ModelInput) -> None:
    backbone = network.backbone
    old, spec = backbone.model_input, backbone.input
    if "declared" in (new.source, new.order_source):
        backbone.input_source = "declared"
    if backbone.interface is not None:
        backbone.interface = backbone.interface.model_copy(update={"model_input": new})
    if new.has_pixels_of(old):
        return
    # A rebuilt graph's own scaling and channel swap are part of `spec`, and have to stay.
    swaps = old.channel_order != spec.channel_order
    step = -1 if swaps else 1
    gain = np.divide(new.std, old.std)[::step]
    mean = np.array(new.mean[::step]) + np.subtract(spec.mean, old.mean[::step]) * gain
    backbone.input = replace(
        spec,
        mean=tuple(mean.tolist()),
        std=tuple((gain * spec.std).tolist()),
        channel_order="BGR" if (new.channel_order == "BGR") != swaps else "RGB",
        per_image=new.per_image,
    )
    network.preprocess = Preprocess(backbone.input).eval()
    backbone.space = backbone.space and space_of(backbone.space, new)
