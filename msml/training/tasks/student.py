"""The student, which is the network to train: new, resumed, or built around the `--init` model."""

import copy
import logging
from pathlib import Path

import numpy as np
import torch
from torch import nn

from msml.config import Config, ModelConfig
from msml.data.faces import spread
from msml.errors import MSMLError
from msml.images import resize
from msml.models import Network
from msml.models.hardening.adapters import measure_features
from msml.plugins import is_plugin
from msml.training.batch_norm import batch_norms
from msml.training.sources import readable_faces
from msml.training.start_model import open_checkpointed, open_stage_weights
from msml.training.storage.checkpoints import NETWORK
from msml.training.tasks.base import Setup

logger = logging.getLogger(__name__)

_FACES_TO_MEASURE = 48
_PARTS = ("model.masking.operator", "model.segmentation.design")


def obtain_student(setup: Setup) -> Network:
    if (checkpoint := setup.checkpoint) is not None:
        return open_checkpointed(checkpoint, checkpoint.manifest.network, NETWORK, setup.config)
    original = None if setup.start is None else setup.start.network
    student = build_student(setup.config, original)
    if original is not None and original.segmentation is None and student.is_hardened:
        faces = setup.sources.faces
        sample = readable_faces(faces, spread(len(faces), _FACES_TO_MEASURE)).values()
        if not sample:
            raise MSMLError("Most of the faces cannot be read. Copy them again.")
        pixels = np.stack([resize(face, student.backbone.input.size) for face in sample])
        images = student.cpu().preprocess(torch.from_numpy(pixels))
        measure_features(student.backbone.eval(), student.segmentation, student.masking, images)
    elif student.config.parts_to_trust():
        # A part that breaks its contract is refused here, before anything is written.
        side = student.backbone.input.size
        with torch.no_grad():
            student.cpu().eval()(student.preprocess(torch.zeros(2, side, side, 3)))
    return student


def build_student(config: Config, original: Network | None) -> Network:
    """A new network, or a copy of the `--init` model `original` with any branches that it lacks."""
    segmentation = config.model.segmentation
    if not config.occlusion.enabled:
        segmentation = segmentation.model_copy(update={"enabled": False})
    if original is None:
        return Network(config.model.model_copy(update={"segmentation": segmentation}))

    student = copy.deepcopy(original)
    student.backbone.space = None  # Training makes a new embedding space.
    student.config = student.config.model_copy(update={"dropout": config.model.dropout})
    for layer in student.backbone.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = config.model.dropout
    asked, own = config.model.backbone, original.config.backbone
    if asked not in (own, ModelConfig().backbone):
        logger.warning(f"The config names {asked}, but {config.init} is trained as it is: {own}.")
    loaded = "backbone"
    if student.segmentation is not None:
        _check_own_branches(config, student)
        loaded = "backbone, segmentation branch and FM operators"
    elif segmentation.enabled:
        branches = {"segmentation": segmentation, "masking": config.model.masking}
        student = Network(student.config.model_copy(update=branches), student.backbone)
    anew = "The optimiser starts" if config.head.kind == "none" else "The head and optimiser start"
    logger.info(f"Loaded the {loaded} of {config.init}. {anew} anew.")
    return student


def _check_own_branches(config: Config, student: Network) -> None:
    """Refuse settings for branches that the `--init` model brings, since they would be ignored."""
    asked, own = config.flat(), config.changed({"model": student.config}).flat()
    # Without a recipe, every setting counts as stated. A part of the user's own is meant for sure.
    stated = config.stated_keys() if config.origin.recipe else []
    for key in stated + [key for key in _PARTS if is_plugin(asked[key])]:
        if key.startswith(("model.masking.", "model.segmentation.")) and asked[key] != own[key]:
            raise MSMLError(
                f"{config.init} brings its own branches, whose {key} is {own[key]!r}, and not "
                f"{asked[key]!r}. Leave that setting out, or start from a plain recogniser."
            )


def take_pretrained_branch(network: Network, weights: Path, config: Config) -> None:
    branch = open_stage_weights(weights, config).segmentation
    assert branch is not None and network.segmentation is not None
    network.segmentation.load_state_dict(branch.state_dict())


def freeze_parts(network: Network, config: Config, trains_segmentation: bool) -> None:
    """Put `network` in training mode, but for the parts that stay as they are."""
    network.train()
    if config.train.freeze_backbone:
        network.backbone.requires_grad_(False)
    if config.train.freeze_batch_norm:
        for layer in batch_norms(network.backbone):
            layer.eval()
    if network.segmentation is not None and not trains_segmentation:
        network.segmentation.requires_grad_(False).eval()


def has_masks_to_learn(config: Config) -> bool:
    return config.occlusion.enabled and config.consensus.weight > 0
