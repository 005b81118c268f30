"""From a network to an ONNX graph that takes the pixels its caller will feed."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.errors import MSMLError
from msml.inference.runners.folding import fold_batch_norms
from msml.log_levels import at_level
from msml.models import Network
from msml.models.files.model_input import ModelInput

_OPSET = 18
# Older PyTorch cannot trace a slice for a batch without a bound. The file does not keep it.
_LARGEST_BATCH = 1 << 30


class Fed(nn.Module):
    """`network` behind the input `fed`. It takes the network over, and folds it."""

    def __init__(self, network: Network, fed: ModelInput, with_mask: bool) -> None:
        super().__init__()
        fold_batch_norms(network)
        self.network, self.fed, self.with_mask = network, fed, with_mask
        own, spec = network.preprocess, network.backbone.input
        mean, std = torch.tensor(fed.mean), torch.tensor(fed.std)
        mixing = own.luma.view(1, 3) if spec.channels == 1 else torch.eye(3)
        if fed.channel_order != spec.channel_order:
            mixing = mixing.flip(1)
        self.mixes = not torch.equal(mixing, torch.eye(3))
        gain = mixing * std / own.std.view(-1, 1)
        self.gain = gain[:, :, None, None] if self.mixes else gain.diag().view(1, 3, 1, 1)
        self.offset = ((mixing @ mean).view(1, -1, 1, 1) - own.mean) / own.std
        self.rescales = bool((self.gain != 1).any() or self.offset.any())

    def forward(self, faces: Tensor) -> tuple[Tensor, ...]:
        """The embeddings and, if asked, the probability (N, H, W) that each pixel is covered."""
        images = faces.float()
        if self.fed.layout == "NHWC":
            images = images.permute(0, 3, 1, 2)
        if spare := self.fed.height - self.fed.width:
            images = F.pad(images, (spare // 2, spare - spare // 2))
        images = _resized(images, self.network.backbone.input.size)
        if self.mixes:
            images = F.conv2d(images, self.gain, self.offset.flatten())
        elif self.rescales:
            images = images * self.gain + self.offset
        output = self.network(images, self.with_mask)
        if not self.with_mask:
            return (output.embedding,)
        covered = _resized(output.mask_logits.softmax(1)[:, :1], self.fed.height)
        return output.embedding, covered[:, 0]


def _resized(images: Tensor, side: int) -> Tensor:
    return images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear")


def convert(
    module: nn.Module, example: Tensor, input_name: str, output_names: Sequence[str], what: str
) -> Any:
    """The ONNX model of `module`, for any batch size. `what` names it in an error."""
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module.eval(),
                (example,),
                input_names=[input_name],
                output_names=list(output_names),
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
    model = program.model_proto
    for number, node in enumerate(model.graph.node):
        # InsightFace feeds raw pixels if early nodes are named Sub… and Mul….
        node.name = f"{number}_{node.op_type}"
        # Stack traces, with this machine's paths in them.
        node.ClearField("metadata_props")
    for end in (*model.graph.input, *model.graph.output):
        end.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its notes concern PyTorch's internals, and the result is checked anyway."""
    names = ("torch.onnx", "torch.fx.experimental.symbolic_shapes", "onnxscript", "onnx_ir")
    with warnings.catch_warnings(), at_level(logging.ERROR, *map(logging.getLogger, names)):
        warnings.simplefilter("ignore")
        yield
