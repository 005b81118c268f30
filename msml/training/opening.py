"""Opening the models that a config names, each with the permissions that the config gives."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msml.config import Config
from msml.errors import MSMLError
from msml.models import Network
from msml.models.files.model_input import parse_declaration
from msml.models.files.opening import OpenedModel, open_model
from msml.models.weights import needs_permission
from msml.plugins import UntrustedBackboneError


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


def permitted_backbone(config: Config) -> str | None:
    """The user's own backbone, which the student's weight files may then import."""
    return config.model.backbone if needs_permission(config.model.backbone) else None


def check_declarations(config: Config) -> None:
    for text in (
        config.init_input,
        config.distillation.teacher_input,
        config.data.skip_covered_input,
    ):
        parse_declaration(text)


def open_init(config: Config) -> OpenedModel | None:
    if config.init is None:
        return None
    backbone = permitted_backbone(config)
    return open_model(config.init, backbone=backbone, model_input=config.init_input)


def open_other(model: str, model_input: str | None, config: Config) -> OpenedModel:
    """A model other than the student. It is built as what it is, or not at all."""
    try:
        return open_model(model, model_input=model_input)
    except UntrustedBackboneError as error:
        needed = error.backbone
    if needed not in (config.model.backbone, *config.trusted_backbones):
        raise MSMLError(
            f"{model} needs the backbone '{needed}', and a file may not import or fetch anything "
            f"by itself. If you trust that backbone, add --set trusted_backbones=[{needed}]."
        )
    return open_model(model, model_input=model_input, backbone=needed)


def open_stage_weights(path: Path, config: Config) -> Network:
    return open_model(path, backbone=permitted_backbone(config)).network()
