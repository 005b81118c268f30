"""The whole recogniser: a backbone, the segmentation branch and the operators between them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from msml.config import ModelConfig
from msml.models.backbones import Backbone, build_backbone
from msml.models.hardening import parts
from msml.models.masking import FeatureMasking
from msml.models.preprocessing import Preprocess
from msml.models.segmentation import build_segmentation


class Output(NamedTuple):
    embedding: Tensor
    """(N, D), not normalised."""
    mask_logits: Tensor | None
    """(N, 2, H, W) at the input size: channel 0 is covered, channel 1 visible."""
    stages: tuple[Tensor, ...]
    """Each stage's features, after its masking operator."""


class Network(nn.Module):
    """`network(network.preprocess(faces))`, for RGB faces (N, H, W, 3) from 0 to 255.

    `backbone` puts the other branches around an existing backbone, which `config` describes.
    """

    def __init__(self, config: ModelConfig, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.config = config
        self.backbone = build_backbone(config) if backbone is None else backbone
        self.preprocess = Preprocess(self.backbone.input)
        self.segmentation: Any = None
        self.masking = nn.ModuleDict()
        if self.reads_features:
            masking, self.segmentation, self.masking = parts.build_parts(
                config.masking, self.backbone
            )
            self.config = config.model_copy(update={"masking": masking})
        elif config.segmentation.enabled:
            self.segmentation = build_segmentation(config.segmentation, self.backbone)
            for stage, channels in enumerate(self.backbone.stage_channels, 1):
                if stage in config.masking.stages:
                    self.masking[str(stage)] = FeatureMasking(
                        channels, self.segmentation.map_channels[stage - 1], config.masking
                    )

    @property
    def reads_features(self) -> bool:
        """Whether the branch reads the backbone's features, and not the pixels."""
        return self.config.segmentation.enabled and self.config.segmentation.design == parts.DESIGN

    def forward(self, images: Tensor, with_mask: bool = True) -> Output:
        """Scaled images (N, C, H, W). `with_mask=False` skips the full-size mask."""
        if self.reads_features:
            finder = self.segmentation
            embedding, logit, repaired = parts.run_hardened(
                self.backbone, finder, self.masking, images
            )
            mask = finder.mask_logits(logit, images.shape[-1]) if with_mask else None
            return Output(embedding, mask, repaired)
        maps, mask_logits, stages = [], None, []
        if self.segmentation is not None and (with_mask or len(self.masking)):
            maps, mask_logits = self.segmentation(images, with_mask)

        def correct(index: int, features: Tensor) -> Tensor:
            if str(index + 1) in self.masking:
                # Detached, so that only the consensus loss trains the segmentation branch.
                features = self.masking[str(index + 1)](features, maps[index].detach())
            stages.append(features)
            return features

        return Output(self.backbone(images, correct), mask_logits, tuple(stages))
