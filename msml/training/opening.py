"""Opening the models that a config names, each with the permissions that the config gives."""

from pathlib import Path

from msml.config import Config
from msml.models import Network
from msml.models.loading import LoadedModel, load_model
from msml.models.weights import needs_permission


def permitted_backbone(config: Config) -> str | None:
    """The user's own backbone, which the student's weight files may then import."""
    return config.model.backbone if needs_permission(config.model.backbone) else None


def open_start(config: Config) -> LoadedModel | None:
    if config.init is None:
        return None
    return load_model(config.init, backbone=permitted_backbone(config))


def open_stage_weights(path: Path, config: Config) -> Network:
    return load_model(path, backbone=permitted_backbone(config)).network
