"""From a PyTorch module to an ONNX graph that takes the pixels its caller will feed."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.errors import MSMLError
from msml.inference.exporting.portability import make_portable
from msml.inference.runners.folding import fold_batch_norms
from msml.log_levels import at_level
from msml.models import Network
from msml.models.files.model_input import ModelInput
from msml.models.preprocessing import standardise

_OPSET, _OLDEST_IR_FOR_OUR_OPSET = 18, 8
# Older PyTorch cannot trace a slice for a batch without a bound. The file does not keep it.
_LARGEST_BATCH = 1 << 30


class NetworkWithInput(nn.Module):
    """A network behind the input that a file will have. It takes the network over, and folds it."""

    def __init__(self, network: Network, model_input: ModelInput) -> None:
        super().__init__()
        fold_batch_norms(network)
        self.network, self.model_input = network, model_input
        own, spec = network.preprocess, network.backbone.input
        if model_input.per_image and not spec.per_image:
            raise MSMLError(
                "This model needs the pixels themselves, which an input that is scaled for each "
                "image has lost. Leave out --like."
            )
        self.standardises = spec.per_image and not model_input.per_image
        mean, std = torch.tensor(model_input.mean), torch.tensor(model_input.std)
        mixing = own.luma.view(1, 3) if spec.channels == 1 else torch.eye(3)
        if model_input.channel_order != spec.channel_order:
            mixing = mixing.flip(1)
        self.mixes = not torch.equal(mixing, torch.eye(3))
        # A scaling for each image has to come between the file's and the network's own.
        own_mean, own_std = (0, torch.ones(1)) if self.standardises else (own.mean, own.std)
        gain = mixing * std / own_std.view(-1, 1)
        self.gain = gain[:, :, None, None] if self.mixes else gain.diag().view(1, 3, 1, 1)
        self.offset = ((mixing @ mean).view(1, -1, 1, 1) - own_mean) / own_std
        self.rescales = bool((self.gain != 1).any() or self.offset.any())

    def forward(self, faces: Tensor) -> tuple[Tensor, Tensor | None]:
        """The embeddings and, if it segments, the probability (N, 1, H, W) of cover."""
        images, fed = faces.float(), self.model_input
        if fed.layout == "NHWC":
            images = images.permute(0, 3, 1, 2)
        left = (fed.height - fed.width) // 2
        if self.network.realigner is not None:
            images = with_edges_repeated(images)  # It may move them into view.
        elif fed.width < fed.height:
            images = F.pad(images, (left, fed.height - fed.width - left))
        images = _resized(images, self.network.backbone.input.size)
        if self.mixes:
            images = F.conv2d(images, self.gain, self.offset.flatten())
        elif self.rescales:
            images = images * self.gain + self.offset
        if self.standardises:
            own = self.network.preprocess
            images = (standardise(images) - own.mean) / own.std
        output = self.network(images, self.network.segmentation is not None)
        if output.mask_logits is None:
            return output.embedding, None
        covered = (output.mask_logits[:, :1] - output.mask_logits[:, 1:]).sigmoid()
        return output.embedding, _resized(covered, fed.height)[..., left : left + fed.width]


def with_edges_repeated(images: Tensor) -> Tensor:
    """Narrow images (N, C, H, W) as square ones."""
    height, width = images.shape[2:]
    if width == height:
        return images
    columns = (np.arange(height) - (height - width) // 2).clip(0, width - 1)
    return images.index_select(3, torch.tensor(columns.tolist()))


def _resized(images: Tensor, side: int) -> Tensor:
    return images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear")


def convert(
    module: nn.Module, example: Tensor, input_name: str, output_names: Sequence[str], what: str
) -> Any:
    """The ONNX model of `module`, for any batch size and runtime. `what` names it in an error."""
    with _quiet_exporter():
        try:
            program = torch.onnx.export(
                module.eval(),
                (example,),
                dynamic_shapes=({0: torch.export.Dim("batch", max=_LARGEST_BATCH)},),
                opset_version=_OPSET,
                dynamo=True,
                optimize=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise MSMLError(
                f"PyTorch cannot turn {what} into ONNX: "
                f"{error.__cause__ or error!s:.300}\nExport to .safetensors instead."
            ) from error
        assert program is not None
        make_portable(program.model)
    _rename(program.model.graph, [input_name, *output_names])
    model = program.model_proto
    model.ir_version, graph = _OLDEST_IR_FOR_OUR_OPSET, model.graph
    # Inner shapes name a batch axis that the ports may not have.
    graph.ClearField("value_info")
    for part in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        part.ClearField("metadata_props")  # Stack traces, with this machine's paths in them.
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _rename(graph: Any, port_names: list[str]) -> None:
    """The exporter would give a port's name to an inner value too, so those move out of the way."""
    values = [*graph.initializers.values(), *(each for node in graph for each in node.outputs)]
    taken = {*port_names, *(value.name for value in values)}
    for value in values:
        if (name := value.name) in port_names:
            while name in taken:
                name += "_"
            taken.add(name)
            value.name = name
    for port, name in zip((*graph.inputs, *graph.outputs), port_names, strict=True):
        port.name = name
    for number, node in enumerate(graph):
        # InsightFace feeds raw pixels if early nodes are named Sub… and Mul….
        node.name = f"{number}_{node.op_type}"


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its notes concern PyTorch's internals, and the result is checked anyway."""
    names = ("torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript", "onnx_ir")
    with warnings.catch_warnings(), at_level(logging.ERROR, *map(logging.getLogger, names)):
        warnings.simplefilter("ignore")
        yield
