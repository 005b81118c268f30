"""Opening the models that a config names, each with the permissions that the config gives."""

from pathlib import Path

from msml.config import Config
from msml.errors import MSMLError
from msml.models import Network
from msml.models.description import describe_model
from msml.models.files.formats import file_format, find_model_file
from msml.models.files.model_input import parse_declaration
from msml.models.loading import LoadedModel, load_model
from msml.models.weights import needs_permission


def permitted_backbone(config: Config) -> str | None:
    """The user's own backbone, which the student's weight files may then import."""
    return config.model.backbone if needs_permission(config.model.backbone) else None


def backbone_needed_by(model: str, config: Config) -> str | None:
    """For a model other than the student. It is built as what it is, or not at all."""
    if file_format(find_model_file(model)) != "safetensors":
        return None
    needed = describe_model(model)["backbone"]
    if not needs_permission(needed):
        return None
    if needed not in (config.model.backbone, *config.trusted_backbones):
        raise MSMLError(
            f"{model} needs the backbone '{needed}', and a file may not import or fetch anything "
            f"by itself. If you trust that backbone, add --set trusted_backbones=[{needed}]."
        )
    return needed


def check_declarations(config: Config) -> None:
    for text in (
        config.init_input,
        config.distillation.teacher_input,
        config.data.skip_covered_input,
    ):
        parse_declaration(text)


def open_start(config: Config) -> LoadedModel | None:
    if config.init is None:
        return None
    return load_model(
        config.init, backbone=permitted_backbone(config), model_input=config.init_input
    )


def open_stage_weights(path: Path, config: Config) -> Network:
    return load_model(path, backbone=permitted_backbone(config)).network
