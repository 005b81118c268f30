"""Training the re-aligner, which knows nothing of the recogniser that it will stand before."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from masks.faces import TEMPLATE, TEMPLATE_SIDE
from msml.config import Config
from msml.data.loader import Loader
from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.files import atomic_path
from msml.models.hardening.realigner import GRID, SIDE, Realigner, raw_pixels
from msml.models.hardening.warping import Points, inverse, pixel_centres
from msml.training.hardening.judging import check_faces, hold_out_faces, warn_if_short
from msml.training.hardening.samples import MisplacedCopies
from msml.training.optimization.soap import Soap
from msml.training.sources import Sources
from msml.training.storage.checkpoints import Progress
from msml.training.tasks.base import Described, Setup, Task

WEIGHTS = "realigner.safetensors"
_FORMAT = {"format_version": "1"}
_RATE, _RATE_BATCH, _LARGEST_RATE_BATCH = 5e-3, 8, 32
_FEWEST_STEPS = 300
# Some "bare" faces are covered already. Once the re-aligner is sure of that, they teach little.
_CHANCE_OF_WRONG_LABEL = 0.1


def read_realigner(folder: Path, into: Realigner) -> Realigner:
    """Fill `into` with what the stage in `folder` trained."""
    try:
        into.load_state_dict(load_file(folder / WEIGHTS))
    except Exception as error:  # safetensors' errors share no narrower base.
        raise MSMLError(f"Cannot read {folder / WEIGHTS}: {error}. Delete {folder}.") from None
    return into


class RealigningObjective(nn.Module):
    def __init__(self, network: Realigner) -> None:
        super().__init__()
        self.network, self.cells = network, Points(pixel_centres(GRID))
        # Wider than the template, since the outline of a face matters too.
        self.landmarks = Points(1.5 * (2 * (TEMPLATE.T + 0.5) / TEMPLATE_SIDE - 1))

    def forward(self, faces: Tensor, labels: Tensor) -> dict[str, Tensor]:
        moves, kinds = labels[:, :4], labels[:, 4].long()
        found = self.network.place(faces.permute(0, 3, 1, 2))
        with torch.autocast(faces.device.type, enabled=False):
            x, y = self.cells(inverse(moves))
            on_the_face = (-2 * (x * x + y * y)).softmax(1)
            missed = _distance(found.votes[0] - x, found.votes[1] - y)
            chance = F.softmax(found.kind_logits, 1).gather(1, kinds[:, None])[:, 0]
            return {
                "placing": _distance(*self.landmarks(found.moves - moves)).mean(),
                "votes": (on_the_face * missed).sum(1).mean(),
                "cover_kind": -(chance + 1e-6 + _CHANCE_OF_WRONG_LABEL * (kinds == 0)).log().mean(),
            }


def _distance(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y + 1e-5).sqrt()


class Realign(Task):
    """Teaches a re-aligner to undo made-up errors of a detector, and to tell what is worn."""

    name = "realign"
    purpose = "a re-aligner, to put right the crops of covered faces"
    samples = MisplacedCopies

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        return hold_out_faces(sources, config)

    @classmethod
    def rates(cls, config: Config, total_batch: int) -> dict[str, float]:
        return {"realigner": _RATE * math.sqrt(min(total_batch, _LARGEST_RATE_BATCH) / _RATE_BATCH)}

    @classmethod
    def minutes(cls, config: Config) -> float:
        return super().minutes(config) * config.hardening.realigner_share

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.realigner = Realigner(raw_pixels(SIDE))
        self.weights = {"placing": 1, "votes": 1, "cover_kind": 0.1}
        self._run_objective = self.add("objective", RealigningObjective(self.realigner))

    @property
    def trained(self) -> nn.Module:
        return self.realigner

    def describe(self) -> Described:
        return Described("a re-aligner", self.config.model, {})

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"realigner": list(self.realigner.parameters())}

    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return Soap(groups, momentum=0.9, weight_decay=0.01)

    def build_loader(self, config: Config | None = None) -> Loader:
        return self._loader(self.config, TEMPLATE_SIDE)

    def check_length(self, steps: int) -> None:
        warn_if_short(self, steps, _FEWEST_STEPS)

    def begin(self, progress: Progress) -> None:
        if self.setup.start is not None:
            check_faces(self.setup)

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        with self.autocast():
            return self._run_objective(batch.faces, batch.labels)

    def validate(self, progress: Progress) -> None:
        """It is judged with its recogniser."""

    def save_weights(self, path: Path, progress: Progress) -> None:
        """Not under the name of a run's model, since it embeds nothing."""
        tensors = {
            name: each.cpu().contiguous() for name, each in self.realigner.state_dict().items()
        }
        with atomic_path(path.with_name(WEIGHTS)) as partial:
            save_file(tensors, partial, _FORMAT)
