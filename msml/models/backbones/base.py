"""What the rest of the network needs to know about a backbone."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from msml.models.preprocessing import InputSpec

AfterStage = Callable[[int, Tensor], Tensor]


class Backbone(nn.Module):
    """A recogniser in up to four stages, built as `Class(config: ModelConfig)`.

    A subclass sets the three attributes below. It then either sets the modules `stem`, `stages`
    and `embedding`, or overrides `forward`.
    """

    input: InputSpec
    stage_channels: Sequence[int]
    embedding_size: int

    stem: nn.Module
    stages: nn.ModuleList
    embedding: nn.Module

    def forward(self, images: Tensor, after_stage: AfterStage) -> Tensor:
        """Scaled images (N, C, H, W) to embeddings (N, D) of any length.

        `after_stage(index, features)` is called on each stage's output, counting from 0, and
        the network goes on with what it returns.
        """
        features = self.stem(images)
        for index, stage in enumerate(self.stages):
            features = after_stage(index, stage(features))
        return self.embedding(features)
