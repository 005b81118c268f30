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


def build_teacher(
    config: Config, student: Network, original: Network | None
) -> Teacher | OnnxTeacher | None:
    settings = config.distillation
    if settings.teacher == "none" or not (settings.embedding_weight or settings.stage_weight):
        return None
    if settings.teacher == "ema":
        # Without occlusion, it would see just what the student sees.
        return Teacher(copy.deepcopy(student)) if config.occlusion.enabled else None
    if settings.teacher == "init":
        assert original is not None
        return Teacher(original)
    teacher = _load(Path(settings.teacher), config)
    if settings.embedding_weight and teacher.embedding_size != student.backbone.embedding_size:
        raise MSMLError(
            f"The teacher {settings.teacher} gives {teacher.embedding_size} numbers for a face, "
            f"and the student {student.backbone.embedding_size}. Set model.embedding_size to match."
        )
    return teacher


def _load(path: Path, config: Config) -> Teacher | OnnxTeacher:
    try:
        return Teacher(load_model(path, backbone=config.model.backbone).network)
    except MSMLError:
        if path.suffix.lower() != ".onnx":
            raise
    teacher = OnnxTeacher(Recognizer.load(path))
    logger.info(f"The teacher {path} runs in onnxruntime, and teaches only its embeddings.")
    return teacher
