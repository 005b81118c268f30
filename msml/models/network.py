"""MSML: Enhancing Occlusion-Robustness by Multi-Scale Segmentation-Based Mask Learning for Face
Recognition. Ge Yuan, Huicheng Zheng and Jiayu Dong, AAAI 2022. github.com/ygtxr1997/MSML

    face ─► occlusion segmentation branch (OSB) ───────────────────► mask logits
      │               │ S1         │ S2         │ S3         │ S4
      └─► stage 1 ─► FM ─► stage 2 ─► FM ─► stage 3 ─► FM ─► stage 4 ─► FM ─► embedding

The lower row is the face recognition branch (FRB), which is one of `backbones/`. After each of its
stages, a feature-masking (FM) operator corrects the features Y by the segmentation map S of that
scale. The operator is in `fm_operator.py`, and the OSB in `segmentation.py`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from msml.config import ModelConfig
from msml.models.backbones import Backbone, build_backbone
from msml.models.fm_operator import build_operator
from msml.models.hardening.adapters import build_parts, run_hardened
from msml.models.hardening.realigner import VERSION, Realigned, Realigner
from msml.models.preprocessing import Preprocess
from msml.models.segmentation import DESIGNS, build_segmentation


class Output(NamedTuple):
    """What `Network` gives for N faces, in training and in eval mode alike."""

    embedding: Tensor
    """(N, D), not normalised."""
    mask_logits: Tensor | None
    """(N, 2, H, W) at the input size: channel 0 is occluded, channel 1 visible."""
    stages: tuple[Tensor, ...]
    """Each stage's features, after its FM operator."""
    fm_masks: Mapping[int, Tensor] = {}
    """With `by_stage`, each FM operator's mask M (N, C, h, w), by its stage's number from 1."""
    segmentation_maps: Mapping[int, Tensor] = {}
    """With `by_stage`, each stage's segmentation map S as the branch gives it, with gradient."""


class Network(nn.Module):
    """The MSML network, or a plain recogniser if its config turns segmentation off.

    Call it as `network(network.preprocess(faces))`, on RGB faces (N, H, W, 3) from 0 to 255.

    Args:
        config: The `model` section of a config.
        backbone: An existing recognition branch to put the other parts around.

    Attributes:
        backbone: The recognition branch.
        segmentation: The occlusion segmentation branch, or None.
        masking: The FM operators, by their stage's number as a string.

    Raises:
        MSMLError: If the config names a part that is unknown or cannot be built.
    """

    def __init__(self, config: ModelConfig, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.config = config
        self.backbone = build_backbone(config) if backbone is None else backbone
        self.preprocess = Preprocess(self.backbone.input)
        self.segmentation: Any = None
        self.masking = nn.ModuleDict()
        self.realigner: Realigner | None = None
        self.is_hardened = config.segmentation.enabled and config.segmentation.design == "features"
        if self.is_hardened:
            self._add_hardening_parts()
        elif config.segmentation.enabled:
            self.segmentation = build_segmentation(config.segmentation, self.backbone)
            for stage, channels in enumerate(self.backbone.stage_channels, 1):
                if stage in config.masking.stages:
                    map_channels = self.segmentation.map_channels[stage - 1]
                    operator = build_operator(channels, map_channels, config.masking)
                    self.masking[str(stage)] = operator

    def forward(self, images: Tensor, with_mask: bool = True, by_stage: bool = False) -> Output:
        """The paper's forward pass.

        Args:
            images: (N, C, H, W), as `preprocess` gives them.
            with_mask: Whether to compute the full-size mask logits.
            by_stage: Whether to keep each stage's FM mask M and segmentation map S.
        """
        if self.is_hardened:
            return self._forward_hardened(images, with_mask)

        # The segmentation branch finds the occlusion, and gives a map S at each of four scales.
        maps: list[Tensor] = []
        mask_logits = None
        if self.segmentation is not None and (with_mask or by_stage or len(self.masking)):
            maps, mask_logits = self.segment(images, with_mask)

        stages, fm_masks = [], {}

        def fm(index: int, features: Tensor) -> Tensor:
            """Y ← Y + Y·M, where the stage's FM operator makes the mask M from Y and S."""
            if (stage := str(index + 1)) in self.masking:
                # S is detached, so only the consensus loss trains the segmentation branch.
                segmentation_map = _resized_like(features, maps[index].detach())
                features, mask = self.masking[stage](features, segmentation_map)
                if by_stage:
                    fm_masks[index + 1] = mask
            stages.append(features)
            return features

        # The recognition branch: stage, FM, stage, FM, stage, FM, stage, FM, embedding.
        embedding = self.backbone(images, fm)

        kept_maps = dict(enumerate(maps[: len(stages)], 1)) if by_stage else {}
        return Output(embedding, mask_logits, tuple(stages), fm_masks, kept_maps)

    def segment(self, images: Tensor, with_mask: bool = True) -> tuple[list[Tensor], Tensor | None]:
        """The segmentation branch alone: each stage's map S, and the mask logits (N, 2, H, W)."""
        if self.is_hardened:
            return [], self._forward_hardened(images, with_mask).mask_logits
        if self.config.segmentation.design in DESIGNS:
            return self.segmentation(images, with_mask)
        maps, mask_logits = self.segmentation(images)  # A user's branch always gives both.
        return maps, mask_logits if with_mask else None

    # The paper ends here. The rest serves hardening, whose parts are in `hardening/`. Its branch
    # reads a trained backbone's own features, and a re-aligner may stand in front.

    def _add_hardening_parts(self) -> None:
        masking, self.segmentation, self.masking = build_parts(self.config.masking, self.backbone)
        self.config = self.config.model_copy(update={"masking": masking})
        if self.config.realigner:
            version = self.config.realigner_version
            self.realigner = Realigner(self.backbone.input, version).requires_grad_(False)

    def add_realigner(self) -> Realigner:
        """Put the ready-made re-aligner in front of a hardened network. It is never trained."""
        self.config = self.config.model_copy(
            update={"realigner": True, "realigner_version": VERSION}
        )
        self.realigner = Realigner(self.backbone.input).take_ready_made()
        return self.realigner

    def realign(self, images: Tensor) -> Realigned | tuple[Tensor, None, None]:
        """The re-aligner's result for scaled images (N, C, H, W). Without one, they stay."""
        return (images, None, None) if self.realigner is None else self.realigner(images)

    def _forward_hardened(self, images: Tensor, with_mask: bool) -> Output:
        branch, (images, moves, repairing) = self.segmentation, self.realign(images)
        embedding, logit, stages = run_hardened(
            self.backbone, branch, self.masking, images, repairing
        )
        mask_logits = branch.mask_logits(logit, images.shape[-1], moves) if with_mask else None
        return Output(embedding, mask_logits, stages)


def _resized_like(features: Tensor, segmentation_map: Tensor) -> Tensor:
    """The map at the features' height, width and precision."""
    if segmentation_map.shape[-2:] != features.shape[-2:]:
        segmentation_map = F.interpolate(segmentation_map, features.shape[-2:], mode="bilinear")
    return segmentation_map.to(features.dtype)
