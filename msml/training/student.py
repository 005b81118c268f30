"""The network to train: new, or built around the `--init` model."""

import copy
import logging

from torch import nn

from msml.config import Config
from msml.errors import MSMLError
from msml.models import Network

logger = logging.getLogger(__name__)


def build_student(config: Config, original: Network | None) -> Network:
    """`original` is left untouched."""
    segmentation = config.model.segmentation
    if not config.occlusion.enabled:
        segmentation = segmentation.model_copy(update={"enabled": False})
    if original is None:
        return Network(config.model.model_copy(update={"segmentation": segmentation}))

    student = copy.deepcopy(original)
    student.config = student.config.model_copy(update={"dropout": config.model.dropout})
    for layer in student.backbone.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = config.model.dropout
    loaded = "backbone"
    if student.segmentation is not None:
        loaded = "backbone, segmentation branch and masking operators"
    elif segmentation.enabled:
        branches = {"segmentation": segmentation, "masking": config.model.masking}
        student = Network(student.config.model_copy(update=branches), student.backbone)
    anew = "The optimiser starts" if config.head.kind == "none" else "The head and optimiser start"
    logger.info(f"Loaded the {loaded} of {config.init}. {anew} anew.")
    return student


def permitted_backbone(config: Config) -> str | None:
    """The user's own backbone, which the weight files that this run opens may then import."""
    return config.model.backbone if ":" in config.model.backbone else None


def set_training_modes(network: Network, config: Config) -> None:
    """Put `network` in training mode, but for the parts that `config` freezes."""
    network.train()
    if config.train.segmentation_only:
        if network.segmentation is None or not trains_segmentation(config):
            raise MSMLError(
                "Training the segmentation branch alone needs model.segmentation.enabled, "
                "occlusion and a consensus.weight above 0."
            )
        for part in (network.backbone, network.masking):
            part.requires_grad_(False).eval()
    if config.train.freeze_backbone:
        network.backbone.requires_grad_(False)
    if config.train.freeze_batch_norm:
        for layer in batch_norms(network.backbone):
            layer.eval()
    if network.segmentation is not None and not trains_segmentation(config):
        network.segmentation.requires_grad_(False).eval()


def trains_segmentation(config: Config) -> bool:
    return _has_masks_to_learn(config) and not pretrains_segmentation(config)


def pretrains_segmentation(config: Config) -> bool:
    wanted = config.pretraining.length > 0 and not config.train.segmentation_only
    return wanted and config.model.segmentation.enabled and _has_masks_to_learn(config)


def _has_masks_to_learn(config: Config) -> bool:
    return config.occlusion.enabled and config.consensus.weight > 0


def batch_norms(module: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d)
    return [layer for layer in module.modules() if isinstance(layer, kinds)]
