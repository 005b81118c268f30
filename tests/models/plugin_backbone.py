"""A user's own backbone, as docs/models.md shows it."""

from torch import nn

from msml.models import Backbone, InputSpec


class Plain(Backbone):
    def __init__(self, config):
        super().__init__()
        self.input = InputSpec(config.input_size or 112)
        self.stage_channels = [16, 32, 64, 128]
        self.embedding_size = config.embedding_size or 128
        self.stem = nn.Identity()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in zip([3, 16, 32, 64], self.stage_channels, strict=True)
        )
        self.embedding = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, self.embedding_size)
        )


class Incomplete(Backbone):
    def __init__(self, config):
        super().__init__()
