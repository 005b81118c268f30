"""Teachers: frozen recognisers that see the clean face."""

import copy
import logging
from pathlib import Path

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.errors import MSMLError
from msml.inference import Recognizer
from msml.models import Network
from msml.models.loading import load_model
from msml.models.network import Output
from msml.training.student import permitted_backbone

logger = logging.getLogger(__name__)


class Teacher(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.embedding_size = network.backbone.embedding_size

    @property
    def recognizer(self) -> Recognizer:
        return Recognizer(self.network)

    def forward(self, clean: Tensor) -> Output:
        return self.network(self.network.preprocess(clean), with_mask=False)


class OnnxTeacher(nn.Module):
    """A graph that only onnxruntime can run, and so offers no stage outputs."""

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__()
        self.recognizer = recognizer
        self.embedding_size = recognizer.embedding_size

    @torch.compiler.disable
    def forward(self, clean: Tensor) -> Output:
        embeddings = torch.from_numpy(self.recognizer.embed(clean.cpu().numpy()))
        return Output(embeddings.to(clean.device), None, ())


class MovingAverage:
    """Moves a teacher towards its student, in one fused call."""

    def __init__(self, teacher: Network, student: Network, decay: float) -> None:
        self._decay = decay
        self._teacher, self._student = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (teacher, student)
        )

    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(self._teacher, self._student, 1 - decay)

    def copy(self) -> None:
        torch._foreach_copy_(self._teacher, self._student)


def teacher_in_effect(config: Config) -> str:
    """`distillation.teacher`, as the other settings leave it."""
    settings = config.distillation
    # Without occlusion, a teacher made from the same data would see what the student sees.
    idle = settings.teacher in ("ema", "clean") and not config.occlusion.enabled
    weighted = settings.embedding_weight or settings.stage_weight
    if idle or not weighted or config.train.segmentation_only:
        return "none"
    return "init" if settings.teacher == "clean" and config.init else settings.teacher


def build_teacher(
    config: Config, student: Network, original: Network | None, clean: Path | None = None
) -> Teacher | OnnxTeacher | None:
    """`original` is the `--init` model, and `clean` the file of a teacher trained for this run."""
    settings, name = config.distillation, teacher_in_effect(config)
    if name == "none":
        return None
    if name == "ema":
        return Teacher(copy.deepcopy(student))
    if name == "init":
        assert original is not None
        return Teacher(original)
    teacher = _load(clean or Path(name), config)
    if settings.embedding_weight and teacher.embedding_size != student.backbone.embedding_size:
        raise MSMLError(
            f"The teacher {settings.teacher} gives {teacher.embedding_size} numbers for a face, "
            f"and the student {student.backbone.embedding_size}. Set model.embedding_size to match."
        )
    return teacher


def _load(path: Path, config: Config) -> Teacher | OnnxTeacher:
    try:
        return Teacher(load_model(path, backbone=permitted_backbone(config)).network)
    except MSMLError:
        if path.suffix.lower() != ".onnx":
            raise
    teacher = OnnxTeacher(Recognizer.load(path))
    logger.info(f"The teacher {path} runs in onnxruntime, and teaches only its embeddings.")
    return teacher
