"""Opening the `--init` model and the teachers, with only the code that the config trusts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msml.config import Config
from msml.models import Network
from msml.models.files.formats import name_in_errors
from msml.models.files.opened import OpenedModel, open_model
from msml.models.weights import rebuild_network
from msml.training.storage.checkpoints import Checkpoint


@dataclass
class StartModel:
    """The `--init` model."""

    opened: OpenedModel

    @cached_property
    def network(self) -> Network:
        """Shared by the stages, so train a copy."""
        return self.opened.network()

    @property
    def threshold(self) -> float | None:
        return self.opened.facts.threshold


def trusted_parts(config: Config) -> list[str]:
    """The code that the user has named, which weight files may then import."""
    model = config.model
    return [
        model.backbone,
        model.segmentation.design,
        model.masking.operator,
        *config.trusted_backbones,
    ]


def open_init(config: Config) -> OpenedModel | None:
    if config.init is None:
        return None
    model = config.model
    backbone = model.backbone if model.backbone in model.parts_to_trust() else None
    return open_model(
        config.init, backbone=backbone, trust=trusted_parts(config), model_input=config.init_input
    )


def open_checkpointed(
    checkpoint: Checkpoint, description: dict[str, Any], prefix: str, config: Config
) -> Network:
    """The student or the teacher, whose tensors lie under `prefix`."""
    tensors = checkpoint.tensors(prefix)
    with name_in_errors(checkpoint.path):
        return rebuild_network(description, tensors, trust=trusted_parts(config))


def open_stage_weights(path: Path, config: Config) -> Network:
    return open_model(path, trust=trusted_parts(config)).network()
