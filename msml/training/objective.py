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
    # Over whole rows, since a CPU cannot vectorise along three channels.
    factor = 1 + ((gain - 1) * down)[:, :, None] * across.repeat_interleave(3, 1)[:, None, :]
    return (faces.flatten(2) * factor).clamp(max=255).view(faces.shape)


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
        self._recognises = not config.train.segmentation_only
        if head.projection and head.kind != "none" and self._recognises:
            self.projection = nn.Linear(size, head.projection, bias=False)
        # The radius starts at the length that BN gives an embedding.
        self.ring = RingLoss(math.sqrt(size)) if head.ring_weight and self._recognises else None
        self.segments = network.segmentation is not None and trains_segmentation(config)
        self._alpha, self._beta = config.consensus.alpha, config.consensus.beta
        self._offset = config.consensus.offset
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
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The head's input, and the unweighted terms by name. `covered` has the input's size."""
        # Before the lighting, which then has fewer pixels to light.
        faces = self.network.preprocess.resize(faces.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        lit = faces if spots is None else apply_spots(faces, spots)
        images = self.network.preprocess(lit)
        if not self._recognises:
            assert self.network.segmentation is not None
            _, mask_logits = self.network.segmentation(images, with_mask=True)
            return None, self._consensus(mask_logits, covered, covered_share)
        output = self.network(images, with_mask=self.segments)
        terms = self._consensus(output.mask_logits, covered, covered_share)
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

    def _consensus(
        self, logits: Tensor | None, covered: Tensor | None, share: Tensor | None
    ) -> dict[str, Tensor]:
        if logits is None or covered is None:
            return {}
        if self._offset:
            logits = torch.cat([logits[:, :1] + self._offset, logits[:, 1:]], 1)
        return {"consensus": consensus_loss(logits, covered, self._alpha, self._beta, share)}
