"""The opened model: a MODEL that is found, downloaded and read once.

An ONNX file opens without PyTorch, so whatever needs PyTorch is imported where it is used.
"""

from __future__ import annotations

import copy
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msml.errors import MSMLError
from msml.files import write_file
from msml.models.files.facts import (
    FORMAT_KEY,
    METADATA_KEY,
    SPACE_KEY,
    WRITER_KEY,
    ModelFacts,
    facts_in_header,
    facts_in_metadata,
    stamp,
)
from msml.models.files.formats import Format, file_format, find_model_file, name_in_errors
from msml.models.files.model_input import ModelInput, overrule, parse_declaration
from msml.models.files.scaling import resolve_input
from msml.models.onnx.graph import load_graph, read_metadata
from msml.models.onnx.session import MASKING_KEY, OnnxFile
from msml.plugins import needs_full_install

if TYPE_CHECKING:
    from msml.models.network import Network

logger = logging.getLogger(__name__)


class OpenedModel(ABC):
    """A model's graph or weights, and its facts. It can be shared, as no caller changes it."""

    file: Path
    format: Format
    facts: ModelFacts
    embedding_size: int
    has_segmentation: bool
    onnx: OnnxFile | None = None
    """The graph in onnxruntime, if the file is ONNX."""
    as_guessed: OpenedModel | None = None
    """The same model under the usual guess at its input, if a test has shown that to be wrong.

    Earlier releases fed it so, and what they stored is in its space.
    """

    @abstractmethod
    def network(self) -> Network:
        """A network of the caller's own, on the CPU and in eval mode. ONNX is rebuilt for it."""

    @abstractmethod
    def fed(self, model_input: ModelInput) -> OpenedModel:
        """The same model, fed other pixels. That changes its space, and drops its thresholds."""

    @abstractmethod
    def save(self, output: str | Path, facts: ModelFacts, written_by: str | None = None) -> None:
        """Copy the model with `facts`, which stem from its own. Of ONNX, only metadata changes."""

    @property
    def copy_suffix(self) -> str:
        """What the name that is given to `save` has to end in."""
        return ".onnx" if self.format == "onnx" else ".safetensors"

    def __str__(self) -> str:
        return str(self.file)


Model = str | Path | OpenedModel
"""A MODEL, as the user names it or already opened."""


def open_model(
    model: Model,
    *,
    model_input: str | None = None,
    backbone: str | None = None,
    trust: Sequence[str] = (),
    images: int | None = None,
) -> OpenedModel:
    """Read a MODEL, unless it is open already. The other arguments are as for `load_model`.

    `images` is how many images are about to be embedded, if that is known. An ONNX file is then
    set up for a quick start if they are few, or for several threads if they are many.
    """
    declaration = parse_declaration(model_input)
    if not isinstance(model, OpenedModel):
        file = find_model_file(model)
        kind = file_format(file)
        if kind == "onnx":
            with name_in_errors(file):
                graph = OnnxFile(file, model_input=model_input, images=images)
                return _with_tested_input(OpenedGraph(file, graph))
        model = _open_weights(file, kind, backbone, trust)
    if not declaration:
        return model
    with name_in_errors(model.file):
        old = model.facts.model_input
        new = overrule(old, declaration, model.file)
        if (new.height, new.width, new.layout) != (old.height, old.width, old.layout):
            raise MSMLError(
                f"its input is {old.height}x{old.width} {old.layout}, and not as declared."
            )
        return model.fed(new)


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
    """Any MODEL as a PyTorch network that can be run or trained, and its threshold.

    Args:
        path: A run folder, weight file, checkpoint, ONNX file or `hf://` name.
        backbone: The `module:Class` to build, if the file needs a user's own backbone.
        trust: Each `module:Class` that the file may import.
        model_input: What the model is fed, such as `imagenet` or `unit,bgr`. An ONNX file for
            which nothing says so is tested.

    Raises:
        MSMLError: If the model is missing or damaged, needs a class that is not trusted, or is
            an ONNX graph that cannot be rebuilt.
    """
    model = open_model(path, backbone=backbone, trust=trust, model_input=model_input)
    return LoadedModel(model.network(), model.facts.threshold)


class OpenedGraph(OpenedModel):
    """An ONNX recogniser."""

    format = "onnx"
    onnx: OnnxFile
    _rebuilt: Network | None = None

    def __init__(self, file: Path, onnx: OnnxFile) -> None:
        self.file, self.onnx = file, onnx
        self.embedding_size, self.has_segmentation = onnx.embedding_size, onnx.has_mask
        self.facts = self._moved(
            facts_in_metadata(onnx.metadata, onnx.stated_input, onnx.stated_space)
        )

    def network(self) -> Network:
        with needs_full_install(f"Rebuilding {self.file}"):
            from msml.models.onnx.rebuild import rebuild_onnx
            from msml.models.weights import keep_space_until_trained

        if self._rebuilt is None:
            with name_in_errors(self.file):
                self._rebuilt = rebuild_onnx(self.onnx)
            keep_space_until_trained(self._rebuilt)
        return copy.deepcopy(self._rebuilt)

    def fed(self, model_input: ModelInput) -> OpenedGraph:
        other = copy.copy(self)
        other.onnx, other._rebuilt, other.as_guessed = self.onnx.fed(model_input), None, None
        other.facts = other._moved(self.facts)
        return other

    def save(self, output: str | Path, facts: ModelFacts, written_by: str | None = None) -> None:
        unmended = load_graph(self.file)
        stamp(unmended, facts, written_by)
        write_file(output, unmended.SerializeToString())

    def _moved(self, facts: ModelFacts) -> ModelFacts:
        """`facts` under the input that the graph is now fed."""
        fed, stated = self.onnx.model_input, self.onnx.stated_input
        is_foreign = not {FORMAT_KEY, SPACE_KEY} & self.onnx.metadata.keys()
        if is_foreign and not facts.calibration and not stated.contradicts(fed):
            # Its maker fitted the threshold with the right input, whatever we had assumed.
            guessed = facts.guessed_space if self.onnx.space == facts.space else None
            return replace(facts, model_input=fed, space=self.onnx.space, guessed_space=guessed)
        return facts.moved_to(fed, self.onnx.space, self.file)


def _with_tested_input(model: OpenedGraph) -> OpenedGraph:
    """The model under the input that a test finds, where neither its file nor its user says."""
    facts, guess, metadata = model.facts, model.facts.model_input, model.onnx.metadata
    # A user's `imagenet` means RGB, and so it does in the files that we have made of that model.
    is_ours = SPACE_KEY in metadata
    is_order_open = guess.order_source == "assumed" and guess.source != "declared" and not is_ours
    if guess.source not in ("assumed", "graph") and not is_order_open:
        return model
    found = resolve_input(model.onnx)
    if found.source == "assumed":
        logger.warning(
            f"{model} does not say what it takes, and tells test faces apart under no usual "
            f"scaling, so '{guess.pixels}' pixels are assumed. Declare them with --model-input. "
            "`msml-inspect MODEL --pairs FILE` compares the usual kinds on real faces."
        )
        return model
    if found.has_pixels_of(guess):
        return model.fed(found)
    is_tied_to_guess = (
        facts.threshold is not None or model.has_segmentation or metadata.get(MASKING_KEY)
    )
    if facts.calibration or (is_ours and is_tied_to_guess):
        logger.warning(
            f"{model} was made for '{guess.pixels}' pixels, which were a guess, and is still fed "
            f"those. It tells faces apart better with '{found.pixels}': make it again from its "
            "original, and enrol again."
        )
        return model
    logger.info(f"{model} does not say what it takes. A test shows that it is '{found.pixels}'.")
    tested = model.fed(found)
    tested.as_guessed, tested.facts = model, replace(tested.facts, guessed_space=facts.space)
    return tested


class OpenedWeights(OpenedModel):
    """One of our weight files, or someone's checkpoint."""

    def __init__(self, file: Path, kind: Format, network: Network, facts: ModelFacts) -> None:
        self.file, self.format, self.facts, self._network = file, kind, facts, network
        self.embedding_size = network.backbone.embedding_size
        self.has_segmentation = network.segmentation is not None

    def network(self) -> Network:
        return copy.deepcopy(self._network)

    def fed(self, model_input: ModelInput) -> OpenedWeights:
        from msml.models.weights import change_input, embedding_space

        network = self.network()
        change_input(network, model_input)
        facts = self.facts.moved_to(network.backbone.model_input, embedding_space(network), self)
        return OpenedWeights(self.file, self.format, network, facts)

    def save(self, output: str | Path, facts: ModelFacts, written_by: str | None = None) -> None:
        from msml.models.weights import write_weights

        write_weights(output, self._network, facts, written_by)


def _open_weights(
    file: Path, kind: Format, backbone: str | None, trust: Sequence[str]
) -> OpenedWeights:
    with needs_full_install(f"{file} is no ONNX file. Reading it"):
        from msml.models.importers.checkpoints import import_checkpoint
        from msml.models.importers.tensors import read_checkpoint, read_safetensors
        from msml.models.weights import embedding_space, keep_space_until_trained, read_network

    with name_in_errors(file):
        tensors, metadata = (
            (read_checkpoint(file), {}) if kind == "pytorch" else read_safetensors(file)
        )
        if METADATA_KEY in metadata:
            network, header = read_network(metadata[METADATA_KEY], tensors, backbone, trust)
        else:
            network, header = import_checkpoint(file, tensors), {}
        keep_space_until_trained(network)
        fed, space = network.backbone.model_input, embedding_space(network)
        facts = facts_in_header(header, fed, space).moved_to(fed, space, file)
    return OpenedWeights(file, kind, network, facts)


def written_by(file: Path) -> str | None:
    """The command that wrote a model file, if it is one and says so."""
    from safetensors import SafetensorError, safe_open

    with suppress(MSMLError, SafetensorError, OSError, ValueError, LookupError, TypeError):
        if file_format(file) == "onnx":
            return read_metadata(file).get(WRITER_KEY)
        with safe_open(file, "np") as weights:
            return json.loads(weights.metadata()[METADATA_KEY])[WRITER_KEY]
    return None


def check_output(output: Path, *read: Path) -> None:
    """Refuse an output that is not named like a model, or that would replace a needed one."""
    if output.suffix.lower() not in (".onnx", ".safetensors") or output.is_dir():
        raise MSMLError(f"Cannot write {output}: name a file that ends in .onnx or .safetensors.")
    if output.exists() and any(output.samefile(source) for source in read):
        raise MSMLError(f"{output} is the model being read. Choose another name.")
    is_run_weights = output.name in ("best.safetensors", "model.safetensors")
    if output.exists() and is_run_weights and output.with_name("config.yaml").exists():
        raise MSMLError(f"{output} holds the weights of a training run. Choose another name.")
