"""The network and every loss term but the head's, as one module that compiles in one piece."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config import Config
from msml.losses import RingLoss, consensus_loss, embedding_distillation, stage_distillation
from msml.models import Network
from msml.models.network import Output
from msml.training.student import trains_segmentation


def apply_spots(faces: Tensor, spots: Tensor) -> Tensor:
    """`masks.lighting.apply_spot` for a whole batch (N, H, W, 3), as floats."""
    x, y, radius, gain = spots[:, :, None].unbind(1)
    down, across = (
        torch.exp(-0.5 * ((torch.linspace(0, 1, side, device=faces.device) - centre) / radius) ** 2)
        for side, centre in zip(faces.shape[1:3], (y, x), strict=True)
    )
    factor = 1 + ((gain - 1) * down)[:, :, None] * across[:, None, :]
    return (faces * factor[..., None]).clamp(max=255)


def resize_masks(covered: Tensor, side: int) -> Tensor:
    if covered.shape[-1] == side:
        return covered
    return F.interpolate(covered[:, None].float(), (side, side), mode="bilinear")[:, 0] >= 0.5


class Objective(nn.Module):
    def __init__(self, network: Network, config: Config) -> None:
        super().__init__()
        self.network = network
        size, head = network.backbone.embedding_size, config.head
        self.projection: nn.Module = nn.Identity()
        if head.projection and head.kind != "none":
            self.projection = nn.Linear(size, head.projection, bias=False)
        # The radius starts at the length that BN gives an embedding.
        self.ring = RingLoss(math.sqrt(size)) if head.ring_weight else None
        self.segments = network.segmentation is not None and trains_segmentation(config)
        self._alpha, self._beta = config.consensus.alpha, config.consensus.beta
        self.weights = {
            "cross_entropy": 1.0,
            "consensus": config.consensus.weight,
            "embedding_distillation": config.distillation.embedding_weight,
            "stage_distillation": config.distillation.stage_weight,
            "ring": head.ring_weight,
        }

    def forward(
        self,
        faces: Tensor,
        spots: Tensor | None,
        covered: Tensor | None,
        covered_share: Tensor | None,
        taught: Output | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The head's input, and the unweighted terms by name. `covered` has the input's size."""
        lit = faces if spots is None else apply_spots(faces, spots)
        output = self.network(self.network.preprocess(lit), with_mask=self.segments)
        terms = {}
        if output.mask_logits is not None and covered is not None:
            terms["consensus"] = consensus_loss(
                output.mask_logits, covered, self._alpha, self._beta, covered_share
            )
        if taught is not None and self.weights["embedding_distillation"]:
            terms["embedding_distillation"] = embedding_distillation(
                output.embedding, taught.embedding
            )
        if taught is not None and self.weights["stage_distillation"]:
            difference = stage_distillation(output.stages, taught.stages)
            if difference is not None:
                terms["stage_distillation"] = difference
        if self.ring is not None:
            terms["ring"] = self.ring(output.embedding)
        with torch.autocast(faces.device.type, enabled=False):
            return self.projection(output.embedding.float()), terms
