"""Opening the models that a config names, each with the permissions that the config gives."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msml.config import Config
from msml.errors import MSMLError
from msml.models import Network
from msml.models.files.formats import name_in_errors
from msml.models.files.model_input import parse_declaration
from msml.models.files.opened import OpenedModel, open_model
from msml.models.weights import rebuild_network
from msml.plugins import UntrustedBackboneError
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


def check_declarations(config: Config) -> None:
    for text in (config.init_input, config.distillation.teacher_input):
        parse_declaration(text)


def open_init(config: Config) -> OpenedModel | None:
    if config.init is None:
        return None
    model = config.model
    backbone = model.backbone if model.backbone in model.parts_to_trust() else None
    return open_model(
        config.init, backbone=backbone, trust=trusted_parts(config), model_input=config.init_input
    )


def open_other(model: str, model_input: str | None, config: Config) -> OpenedModel:
    """A model other than the student. It is built as what it is, or not at all."""
    try:
        return open_model(model, model_input=model_input, trust=trusted_parts(config))
    except UntrustedBackboneError as error:
        needed = ",".join([*config.trusted_backbones, *error.needed])
        raise MSMLError(
            f"{model} needs {' and '.join(error.needed)}, and a file may not import or fetch "
            f"anything by itself. If you trust that code, add --set trusted_backbones=[{needed}]."
        ) from None


def open_checkpointed(
    checkpoint: Checkpoint, description: dict[str, Any], prefix: str, config: Config
) -> Network:
    """The student or the teacher, whose tensors lie under `prefix`."""
    tensors = checkpoint.tensors(prefix)
    with name_in_errors(checkpoint.path):
        return rebuild_network(description, tensors, trust=trusted_parts(config))


def open_stage_weights(path: Path, config: Config) -> Network:
    return open_model(path, trust=trusted_parts(config)).network()
