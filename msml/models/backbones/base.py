"""What the rest of the network needs to know about a backbone."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from msml.models.files.facts import Interface
from msml.models.files.model_input import ModelInput, Source
from msml.models.preprocessing import InputSpec

AfterStage = Callable[[int, Tensor], Tensor]


class Backbone(nn.Module):
    """The recognition branch: a recogniser in up to four stages, built as `Class(config)`.

    A subclass sets the attributes below in its `__init__`, which gets the `ModelConfig`. It then
    either sets the modules `stem`, `stages` and `embedding`, or overrides `forward`.

    Attributes:
        input: The size and pixel scaling that it takes.
        stage_channels: The channels of each stage's output.
        embedding_size: The length D of an embedding.
    """

    input: InputSpec
    stage_channels: Sequence[int]
    embedding_size: int

    stem: nn.Module
    stages: nn.ModuleList
    embedding: nn.Module

    input_source: Source = "metadata"
    interface: Interface | None = None
    """If it was rebuilt from an ONNX file, that file's input and outputs."""
    space: str | None = None
    """The embedding space that it has inherited. Training that leaves the space sets None."""
    loaded_weights: str | None = None
    """If set, `space` holds only while the weights have this fingerprint."""

    @property
    def model_input(self) -> ModelInput:
        """Its input as users declare it: for a rebuilt ONNX file, what that file is fed."""
        if self.interface is not None:
            return self.interface.model_input
        spec = self.input
        return ModelInput(
            height=spec.size,
            width=spec.size,
            channel_order=spec.channel_order,
            mean=spec.mean,
            std=spec.std,
            per_image=spec.per_image,
            source=self.input_source,
            order_source=self.input_source,
        )

    def forward(self, images: Tensor, after_stage: AfterStage) -> Tensor:
        """The embeddings (N, D), which need not be normalised.

        Args:
            images: Scaled faces (N, C, H, W).
            after_stage: To be called as `after_stage(index, features)` on each stage's output,
                counting from 0. It applies the FM operator, so go on with what it returns.
        """
        features = self.stem(images)
        for index, stage in enumerate(self.stages):
            features = after_stage(index, stage(features))
        return self.embedding(features)
