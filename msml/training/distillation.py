"""Knowledge distillation (KD) from clean faces: the teachers, and the EMA.

A frozen teacher sees each face before it is occluded, and the student learns to give the same
features for the occluded face. KD adds two terms to the loss, from `msml/losses/distillation.py`:

    embedding_weight × (1 − cosine of the embeddings) + stage_weight × MSE of the stage outputs

The teacher is an EMA of the student, a plain model that is trained first, or any trained model.
"""

import copy
import logging

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.errors import MSMLError
from msml.inference import Recognizer
from msml.models import Network
from msml.models.files.opened import OpenedModel, open_model
from msml.models.network import Output
from msml.models.onnx.rebuild import CannotRebuildError
from msml.plugins import UntrustedBackboneError
from msml.training.start_model import open_checkpointed, open_stage_weights, trusted_parts
from msml.training.storage.checkpoints import TEACHER
from msml.training.tasks.base import Setup
from msml.training.validation import crop_recognizer

logger = logging.getLogger(__name__)


class Teacher(nn.Module):
    """A frozen network in eval mode, which takes uint8 faces (N, H, W, 3)."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.embedding_size = network.backbone.embedding_size

    @property
    def recognizer(self) -> Recognizer:
        return crop_recognizer(self.network)

    def forward(self, clean: Tensor) -> Output:
        return self.network(self.network.preprocess(clean), with_mask=False)


class OnnxTeacher(nn.Module):
    """A teacher that only onnxruntime can run, and that so offers no stage outputs."""

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__()
        self.recognizer, recognizer.align = recognizer, False
        self.embedding_size = recognizer.embedding_size

    @torch.compiler.disable
    def forward(self, clean: Tensor) -> Output:
        embeddings = torch.from_numpy(self.recognizer.embed(clean.cpu().numpy()))
        return Output(embeddings.to(clean.device), None, ())


class EMA:
    """Keeps a teacher at the exponential moving average of its student's weights.

    Step n sets teacher = d · teacher + (1 − d) · student, with d = min(decay, (1 + n) / (10 + n)).
    """

    def __init__(self, teacher: Network, student: Network, decay: float) -> None:
        self._decay = decay
        self._teacher, self._student = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (teacher, student)
        )

    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(self._teacher, self._student, 1 - decay)

    def copy_student(self) -> None:
        torch._foreach_copy_(self._teacher, self._student)


def teacher_in_effect(config: Config) -> str:
    """`distillation.teacher`, or "none" or "init" where the other settings make it that."""
    settings = config.distillation
    # Without occlusion, a teacher made from the same data would see what the student sees.
    idle = settings.teacher in ("ema", "clean") and not config.occlusion.enabled
    weighted = settings.embedding_weight or settings.stage_weight
    if idle or not weighted:
        return "none"
    return "init" if settings.teacher == "clean" and config.init else settings.teacher


def obtain_teacher(setup: Setup, student: Network) -> Teacher | OnnxTeacher | None:
    """The teacher that the config names, or the one that a resumed run began with."""
    config, checkpoint, name = setup.config, setup.checkpoint, teacher_in_effect(setup.config)
    if name == "none":
        return None
    if "teacher" in setup.earlier:
        return Teacher(open_stage_weights(setup.earlier["teacher"], config))
    if checkpoint is not None and checkpoint.manifest.teacher is not None:
        return Teacher(open_checkpointed(checkpoint, checkpoint.manifest.teacher, TEACHER, config))
    if name == "ema":
        return Teacher(copy.deepcopy(student))
    if name == "init":
        assert setup.start is not None
        return Teacher(setup.start.network)
    try:
        declared = config.distillation.teacher_input
        opened = open_model(name, model_input=declared, trust=trusted_parts(config))
    except UntrustedBackboneError as error:
        needed = ",".join([*config.trusted_backbones, *error.needed])
        raise MSMLError(
            f"{name} needs {' and '.join(error.needed)}, and a file may not import or fetch "
            f"anything by itself. If you trust that code, add --set trusted_backbones=[{needed}]."
        ) from None
    teacher = _build(opened, config, setup.processes.device)
    size = student.backbone.embedding_size
    if config.distillation.embedding_weight and teacher.embedding_size != size:
        raise MSMLError(
            f"The teacher {name} gives {teacher.embedding_size} numbers for a face, "
            f"and the student {size}. Set model.embedding_size to match."
        )
    return teacher


def _build(opened: OpenedModel, config: Config, device: torch.device) -> Teacher | OnnxTeacher:
    try:
        return Teacher(opened.network())
    except CannotRebuildError as error:
        if not config.distillation.embedding_weight:
            raise
        logger.info(
            f"{error}\nSo this teacher runs in onnxruntime, and teaches only its embeddings."
        )
    return OnnxTeacher(Recognizer.load(opened, device=device))
