"""How an ONNX file is called: what a replacement for it has to match."""

from msml.config.section import Section
from msml.models.files.model_input import ModelInput


class Port(Section):
    name: str
    type: str
    """NumPy's name for it, such as `float32`."""
    shape: list[int | str | None] | None
    """A free axis has a name, or None. The whole is None where the file gives no shape."""


class Interface(Section):
    input: Port
    outputs: list[Port]
    embedding: str
    """The name of the output that holds the embedding."""
    model_input: ModelInput
    """What the caller feeds, before any scaling that the graph does itself."""
