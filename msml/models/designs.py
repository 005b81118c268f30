"""The designs of a segmentation branch and its operators, by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from msml.config.model import SegmentationConfig
from msml.errors import MSMLError, choices_hint
from msml.models.backbones.graph import GraphBackbone
from msml.models.hardening import parts
from msml.models.hardening.realigner import Realigned, Realigner
from msml.models.masking import FeatureMasking
from msml.models.preprocessing import InputSpec
from msml.models.segmentation.lite import LiteSegmentation
from msml.models.segmentation.published import Segmentation
from msml.models.segmentation.separable import SeparableSegmentation

if TYPE_CHECKING:
    from msml.models.network import Network


class Output(NamedTuple):
    embedding: Tensor
    """(N, D), not normalised."""
    mask_logits: Tensor | None
    """(N, 2, H, W) at the input size: channel 0 is covered, channel 1 visible."""
    stages: tuple[Tensor, ...]
    """Each stage's features, after its masking operator."""


class Design(ABC):
    """How a network's `segmentation` and `masking` are built, and run with its backbone."""

    @abstractmethod
    def add_branches(self, network: "Network") -> None: ...

    @abstractmethod
    def run(self, network: "Network", images: Tensor, with_mask: bool) -> Output: ...

    @abstractmethod
    def corrected_values(self, network: "Network", backbone: GraphBackbone) -> set[int]:
        """The values of a rebuilt graph that the operators change."""

    def mask_logits(self, network: "Network", images: Tensor) -> Tensor | None:
        """The mask alone, with no more work than it needs."""
        return self.run(network, images, with_mask=True).mask_logits

    def adapt(self, network: "Network", images: Callable[[], Tensor]) -> None:  # noqa: B027
        """Suit new branches to a trained backbone, on a sample of scaled faces."""


@dataclass(frozen=True)
class FromPixels(Design):
    """A branch that reads the pixels, and an operator after each of the backbone's stages.

    The branch is built as `branch(spec, width, config)`. It has `map_channels`, and its
    `forward(images, with_mask)` gives the four maps for the operators, and the mask logits.
    """

    branch: Callable[[InputSpec, float, SegmentationConfig], nn.Module] | None

    def add_branches(self, network: "Network") -> None:
        if self.branch is None:
            return
        config, backbone = network.config, network.backbone
        width = config.segmentation.width or min(max(max(backbone.stage_channels) / 512, 0.25), 1.0)
        network.segmentation = self.branch(backbone.input, width, config.segmentation)
        for stage, channels in enumerate(backbone.stage_channels, 1):
            if stage in config.masking.stages:
                network.masking[str(stage)] = FeatureMasking(
                    channels, network.segmentation.map_channels[stage - 1], config.masking
                )

    def run(self, network: "Network", images: Tensor, with_mask: bool) -> Output:
        maps, mask_logits, stages, masking = [], None, [], network.masking
        if network.segmentation is not None and (with_mask or len(masking)):
            maps, mask_logits = network.segmentation(images, with_mask)

        def correct(index: int, features: Tensor) -> Tensor:
            if str(index + 1) in masking:
                # Detached, so that only the consensus loss trains the segmentation branch.
                features = masking[str(index + 1)](features, maps[index].detach())
            stages.append(features)
            return features

        return Output(network.backbone(images, correct), mask_logits, tuple(stages))

    def mask_logits(self, network: "Network", images: Tensor) -> Tensor:
        return network.segmentation(images, with_mask=True)[1]

    def corrected_values(self, network: "Network", backbone: GraphBackbone) -> set[int]:
        return {backbone.graph.stage_ends[int(stage) - 1] for stage in network.masking}


class FromFeatures(Design):
    """Hardening's: a finder that reads the backbone's features, and repairs after its blocks."""

    def add_branches(self, network: "Network") -> None:
        masking, network.segmentation, network.masking = parts.build_parts(
            network.config.masking, network.backbone
        )
        network.config = network.config.model_copy(update={"masking": masking})
        if network.config.realigner:
            version = network.config.realigner_version
            network.realigner = Realigner(network.backbone.input, version).requires_grad_(False)

    def run(self, network: "Network", images: Tensor, with_mask: bool) -> Output:
        finder, (images, moves, repairing) = network.segmentation, realigned(network, images)
        embedding, logit, repaired = parts.run_hardened(
            network.backbone, finder, network.masking, images, repairing
        )
        mask = finder.mask_logits(logit, images.shape[-1], moves) if with_mask else None
        return Output(embedding, mask, repaired)

    def corrected_values(self, network: "Network", backbone: GraphBackbone) -> set[int]:
        return {int(place) for place in network.masking}

    def adapt(self, network: "Network", images: Callable[[], Tensor]) -> None:
        backbone = network.backbone.eval()
        parts.measure_features(backbone, network.segmentation, network.masking, images())


def realigned(network: "Network", images: Tensor) -> Realigned | tuple[Tensor, None, None]:
    return (images, None, None) if network.realigner is None else network.realigner(images)


DESIGNS: dict[str, Design] = {
    "published": FromPixels(Segmentation),
    "lite": FromPixels(LiteSegmentation),
    "separable": FromPixels(SeparableSegmentation),
    "features": FromFeatures(),
}


def choose_design(config: SegmentationConfig) -> Design:
    if not config.enabled:
        return FromPixels(None)
    if config.design not in DESIGNS:
        hint = choices_hint(config.design, DESIGNS)
        raise MSMLError(f"model.segmentation.design '{config.design}' is unknown. {hint}")
    return DESIGNS[config.design]
