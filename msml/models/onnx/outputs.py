"""What each output of an ONNX recogniser holds."""

from typing import Literal

from msml.models.onnx.session import MASK_OUTPUT, OnnxFile

Role = Literal["embedding", "length", "mask", None]

_KEEP_VALUES = {"Identity", "Cast", "Clip", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def output_roles(file: OnnxFile) -> dict[str, Role]:
    """By name, in order. None marks an output that only this graph can give."""
    makers = {name: node for node in file.graph.graph.node for name in node.output}

    def role_of(name: str) -> Role:
        if name == file.interface.embedding:
            return "embedding"
        if name == MASK_OUTPUT and file.has_mask:
            return "mask"
        node = makers.get(name)
        while node is not None and node.op_type in _KEEP_VALUES:
            node = makers.get(node.input[0])
        return "length" if node is not None and node.op_type in ("ReduceL2", "Sqrt") else None

    return {port.name: role_of(port.name) for port in file.interface.outputs}
