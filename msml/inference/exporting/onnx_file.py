"""A network as an ONNX model that agrees with PyTorch, and the one way to write such a model."""

import copy
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx.helper import set_model_props
from torch.nn import functional as F

import masks
from msml.drawn_people import draw_face
from msml.errors import MSMLError
from msml.files import write_file
from msml.images import resize
from msml.inference.exporting.conversion import (
    INNER_MASK,
    NetworkWithInput,
    convert,
    keep_mask_inside,
)
from msml.inference.exporting.drop_in import convert_like, facts_like
from msml.inference.runners.base import export_size
from msml.inference.runners.pytorch import forward
from msml.metrics.similarity import unit_length
from msml.models import Network
from msml.models.files.facts import FORMAT_KEY, FORMAT_VERSION, ModelFacts, stamp
from msml.models.files.model_input import ModelInput
from msml.models.files.opened import OpenedGraph
from msml.models.onnx.session import MASKING_KEY, OnnxFile, noise_faces

logger = logging.getLogger(__name__)

_INPUT, _OUTPUT = "faces", "embedding"
_TOLERANCE, _FLOAT16_TOLERANCE = 1e-4, 5e-3
# A pixel on the edge of a mask moves much further than a unit-length embedding does.
_MASK_TOLERANCE, _FLOAT16_MASK_TOLERANCE = 1e-3, 5e-2


class OnnxModel(NamedTuple):
    """A graph that is ready to be written, with the facts that hold for it."""

    graph: Any
    facts: ModelFacts
    difference: float | None = None
    """The largest difference between its unit embeddings and PyTorch's, if it was converted."""

    def write(self, path: str | Path, written_by: str | None = None) -> None:
        stamp(self.graph, self.facts, written_by)
        write_file(path, self.graph.SerializeToString())

    def opened(self) -> OnnxFile:
        """The model as it is read back from a written file."""
        with TemporaryDirectory() as folder:
            self.write(file := Path(folder, "export.onnx"))
            return OnnxFile(file)


def to_onnx(network: Network, facts: ModelFacts, like: OpenedGraph | None = None) -> OnnxModel:
    """`network`, which has `facts`, converted and checked. Any mask stays inside the graph.

    `like` is the file whose inputs and outputs it takes on.
    """
    network = copy.deepcopy(network).cpu().eval()
    if like is None:
        facts = facts.moved_to(_plain_input(network), facts.space, "The model")
        graph = _convert_plainly(copy.deepcopy(network), facts.model_input)
    else:
        graph = convert_like(copy.deepcopy(network), like)
        facts = facts_like(like, facts)
    entries = {each.key: each.value for each in graph.metadata_props}
    set_model_props(
        graph, entries | {FORMAT_KEY: FORMAT_VERSION, MASKING_KEY: ",".join(network.masking)}
    )
    return OnnxModel(graph, facts, _difference(OnnxModel(graph, facts).opened(), network))


def _plain_input(network: Network) -> ModelInput:
    """A plain export's input, which is InsightFace's. It is a guess if the network's own is one."""
    own, side = network.backbone.model_input, export_size(network.backbone.input.size)
    is_colour_guessed = own.order_source == "assumed" and len(own.mean) == 3
    fed = ModelInput(
        height=side,
        width=side,
        source="assumed" if own.source == "assumed" else "metadata",
        order_source="assumed" if is_colour_guessed else "metadata",
    )
    if source := network.backbone.interface:
        names = (source.input.name, *(port.name for port in source.outputs))
        differences = {
            f"takes '{own.pixels}' pixels": not own.has_pixels_of(fed),
            f"takes {source.input.type} {source.input.shape}": (
                (own.layout, own.height, own.width, source.input.type)
                != (fed.layout, side, side, "float32")
            ),
            f"has the names {', '.join(names)}": names != (_INPUT, _OUTPUT),
        }
        if found := [difference for difference, holds in differences.items() if holds]:
            logger.warning(
                "This export cannot be put in the place of the file that the model came from, "
                f"which {' and '.join(found)}. For a drop-in replacement, add --like ORIGINAL.onnx."
            )
    return fed


def _convert_plainly(network: Network, fed: ModelInput) -> Any:
    segments = network.segmentation is not None
    names, example = [_OUTPUT, *[INNER_MASK] * segments], torch.zeros(2, 3, fed.height, fed.width)
    model = convert(NetworkWithInput(network, fed), example, _INPUT, names, network.config.backbone)
    explanations = {
        "backbone": network.config.backbone,
        "input_size": str(fed.height),
        "pixel_scaling": "(pixel - pixel_mean) / pixel_std, on pixels of 0 to 255",
        "embedding": "not normalised; compare by cosine",
    }
    set_model_props(model, explanations)
    if segments:
        keep_mask_inside(model)
    return model


def check_faces(side: int) -> np.ndarray:
    """Three faces to compare a file on. One is occluded, so that the FM operators act."""
    covered, _ = masks.occluder("block")(resize(draw_face(0, 0), side), np.random.default_rng(0))
    return np.stack([covered, *noise_faces(2, side)])


def _difference(exported: OnnxFile, network: Network) -> float:
    """The largest difference between the two's unit embeddings. Too large a one is an error."""
    fed = exported.model_input
    faces = check_faces(fed.height)
    pixels, segments = _as_seen(faces, fed, network), network.segmentation is not None
    with torch.no_grad():
        embeddings, expected_masks = forward(network, torch.from_numpy(pixels), segments)
    results = exported.run(faces, segments)
    found = np.concatenate([results[0], exported.run(faces[:1])[0]])
    difference = float(
        np.abs(unit_length(found) - unit_length(embeddings.numpy()[[0, 1, 2, 0]])).max()
    )
    ports = (exported.interface.input, *exported.interface.outputs)
    is_half = any(port.type == "float16" for port in ports)
    require_within("embeddings", difference, _FLOAT16_TOLERANCE if is_half else _TOLERANCE)
    if expected_masks is not None:
        expected = F.interpolate(expected_masks[:, None], fed.height, mode="bilinear")[:, 0]
        largest = float(np.abs(results[1] - expected.numpy())[:, :, _columns_of(fed)].max())
        require_within("masks", largest, _FLOAT16_MASK_TOLERANCE if is_half else _MASK_TOLERANCE)
    return difference


def _columns_of(fed: ModelInput) -> slice:
    left = (fed.height - fed.width) // 2
    return slice(left, left + fed.width)


def _as_seen(faces: np.ndarray, fed: ModelInput, network: Network) -> np.ndarray:
    """The faces as a narrow file sees them, with made-up columns at the left and right."""
    seen = _columns_of(fed)
    pixels = faces[:, :, seen].astype(np.float32)
    margins = [(0, 0), (0, 0), (seen.start, fed.height - seen.stop), (0, 0)]
    if network.realigner is not None:
        return np.pad(pixels, margins, "edge")
    zero = np.array(fed.mean[:: -1 if fed.channel_order == "BGR" else 1], np.float32)
    zero = pixels.mean((1, 2, 3), keepdims=True) if fed.per_image else zero
    return np.pad(pixels - zero, margins) + zero


def require_within(what: str, largest: float, tolerance: float) -> None:
    """Refuse an export whose `largest` difference from PyTorch exceeds the `tolerance`."""
    if not largest <= tolerance:
        raise MSMLError(
            f"No file was written, because in ONNX the {what} differ from PyTorch's by "
            f"{largest:.1e}, and the limit is {tolerance:.0e}. Export to .safetensors instead."
        )
