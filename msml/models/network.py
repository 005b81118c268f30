"""The whole recogniser: a backbone, the segmentation branch and the operators between them."""

from typing import Any

from torch import Tensor, nn

from msml.config import ModelConfig
from msml.models.backbones import Backbone, build_backbone
from msml.models.designs import Output, choose_design
from msml.models.hardening.realigner import VERSION, Realigner
from msml.models.preprocessing import Preprocess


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
        self.realigner: Realigner | None = None
        self.design = choose_design(config.segmentation)
        self.design.add_branches(self)

    def add_realigner(self) -> Realigner:
        """Put the ready-made one in front. It is never trained with the network."""
        self.config = self.config.model_copy(
            update={"realigner": True, "realigner_version": VERSION}
        )
        self.realigner = Realigner(self.backbone.input).take_ready_made()
        return self.realigner

    def forward(self, images: Tensor, with_mask: bool = True) -> Output:
        """Scaled images (N, C, H, W). `with_mask=False` skips the full-size mask."""
        return self.design.run(self, images, with_mask)
