"""From a PyTorch module to an ONNX graph that takes its caller's pixels, and that OpenCV reads."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import ir, rewriter
from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleClassBase
from torch import Tensor, nn
from torch.nn import functional as F

from msml.errors import MSMLError
from msml.inference.runners.folding import fold_batch_norms
from msml.models import Network
from msml.models.files.model_input import ModelInput
from msml.models.onnx.graph import nodes_behind
from msml.models.onnx.runtime import open_session
from msml.models.onnx.session import INNER_MASK_KEY, MASK_OUTPUT, OnnxFile
from msml.models.preprocessing import standardise
from msml.terminal import at_level

INNER_MASK = "msml_covered"
_RESIZE_ATTRIBUTES = {"mode", "coordinate_transformation_mode", "nearest_mode"}
_BACKWARDS = [-1, -(2**63), -1]  # Start, end and step.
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
        # The file's pixels become the network's by one affine map: `gain` and `offset`.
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

    def forward(self, faces: Tensor) -> tuple[Tensor, ...]:
        """The embeddings and then, if it segments, the probability (N, 1, H, W) of occlusion."""
        images, fed = faces.float(), self.model_input
        if fed.layout == "NHWC":
            images = images.permute(0, 3, 1, 2)
        left = (fed.height - fed.width) // 2
        if self.network.realigner is not None:
            images = _with_edges_repeated(images)  # It may move them into view.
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
            return (output.embedding,)
        covered = (output.mask_logits[:, :1] - output.mask_logits[:, 1:]).sigmoid()
        return output.embedding, _resized(covered, fed.height)[..., left : left + fed.width]


def _with_edges_repeated(images: Tensor) -> Tensor:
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
        _make_portable(program.model)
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


def keep_mask_inside(model: Any) -> None:
    """Turn the last output, the mask (N, 1, H, W), into an inner value that the metadata names."""
    graph = model.graph
    name = graph.output.pop().name
    model.metadata_props.add(key=INNER_MASK_KEY, value=name)
    # A runtime may take the last node's result for the output.
    early = {node.output[0] for node in nodes_behind(model, [name])}
    graph.node.sort(key=lambda node: node.output[0] not in early)


def add_mask_output(model: Any, opened: OnnxFile) -> None:
    """Give the mask inside `model`, a copy of `opened`'s graph, as an output (N, H, W)."""
    graph, fed, port = model.graph, opened.model_input, opened.interface.input
    if any(output.name == MASK_OUTPUT for output in graph.output):
        return
    inner, size = opened.metadata[INNER_MASK_KEY], [fed.height, fed.width]
    batch = port.shape[0] if port.shape else None
    faces = np.zeros((batch if isinstance(batch, int) else 1, fed.height, fed.height, 3), np.uint8)
    graph.output.add(name=inner)
    [found] = open_session(model).run([inner], {port.name: fed.feed(faces).astype(port.type)})
    constants = {"msml_mask_shape": np.array([-1, *size], np.int64)}
    if list(found.shape[2:]) != size:
        # A little over, since sizes are rounded down.
        scales = np.array([1, 1, *np.divide(size, found.shape[2:]) + 1e-6], np.float32)
        constants |= {"msml_mask_region": np.empty(0, np.float32), "msml_mask_scales": scales}
        inputs, inner = [inner, "msml_mask_region", "msml_mask_scales"], "msml_mask_resized"
        graph.node.append(helper.make_node("Resize", inputs, [inner], mode="linear"))
    graph.node.append(helper.make_node("Reshape", [inner, "msml_mask_shape"], [MASK_OUTPUT]))
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    output = helper.make_tensor_value_info(MASK_OUTPUT, TensorProto.FLOAT, [batch, *size])
    graph.output[-1].CopyFrom(output)


# Rewriting the forms that PyTorch exports and OpenCV cannot read.


def _make_portable(model: Any) -> None:
    """Change `model`, which is in onnxscript's form, and keep its results."""
    rules = [
        RewriteRule(_slice, _mirror_by_product, _is_mirroring),
        RewriteRule(lambda op, x, low: op.Clip(x, low), _clip_on_both_sides),
        RewriteRule(lambda op, x, curve: op.Mul(x, op.Mul(0.5, curve)), _halved_last),
        _PlainResize.rule(),
    ]
    rewriter.rewrite(model, rules)


def _constant(op: Any, array: np.ndarray) -> Any:
    return op.Constant(value=ir.tensor(array))


def _number(value: Any) -> Any:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


def _slice(op: Any, x: Any, start: Any, end: Any, axis: Any, step: Any) -> Any:
    return op.Slice(x, start, end, axis, step)


def _is_mirroring(_: Any, x: Any, start: Any, end: Any, axis: Any, step: Any) -> bool:
    return [*map(_number, (start, end, step))] == _BACKWARDS and _number(axis) == 3


def _mirror_by_product(op: Any, x: Any, **_: Any) -> Any:
    """OpenCV 4 misreads a Slice that runs backwards, and onnxruntime gathers columns slowly."""
    mirror = np.eye(x.shape[3], dtype=np.float32)[::-1].copy()
    return op.MatMul(x, _constant(op, mirror))


def _clip_on_both_sides(op: Any, x: Any, low: Any) -> Any:
    """OpenCV crashes on a Clip that leaves out its upper bound."""
    return op.Clip(x, low, _constant(op, np.array(np.finfo(np.float32).max)))


def _halved_last(op: Any, x: Any, curve: Any) -> Any:
    """OpenCV crashes on a GELU whose factors are in PyTorch's new order."""
    return op.Mul(op.Mul(x, curve), _constant(op, np.array(0.5, np.float32)))


class _PlainResize(RewriteRuleClassBase):
    """OpenCV 4 knows Resize only with constant scales and its oldest attributes."""

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Resize(x, _allow_other_inputs=True, _outputs=["resized"])

    def check(self, _: Any, x: Any, resized: Any) -> Any:
        node = resized.producer()
        return len(node.inputs) > 3 or not node.attributes.keys() <= _RESIZE_ATTRIBUTES

    def rewrite(self, op: Any, x: Any, resized: Any) -> Any:
        before, after = x.shape[2:], resized.shape[2:]
        ratios = np.divide(after, before).astype(np.float32)
        # Sizes are rounded down, so a ratio must not be rounded down too.
        ratios = np.where(ratios.astype(float) * before < after, np.nextafter(ratios, 1e9), ratios)
        given = resized.producer().attributes
        kept = {name: given[name] for name in given if name in _RESIZE_ATTRIBUTES}
        return op.Resize(x, None, _constant(op, np.array([1, 1, *ratios], np.float32)), **kept)
