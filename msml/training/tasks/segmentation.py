"""Training the segmentation branch alone."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from msml.config import Config
from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.training.sources import Sources
from msml.training.tasks.base import Setup, Task
from msml.training.tasks.objective import MaskObjective, consensus_term, covered_share
from msml.training.tasks.student import has_masks_to_learn, obtain_student


class Segment(Task):
    """Trains the segmentation branch by the consensus loss, and freezes all else."""

    name = "segment"
    purpose = "the segmentation branch alone"

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        return replace(sources, pairs=[]) if config.data.validation == [] else sources

    @classmethod
    def rates(cls, config: Config, total_batch: int) -> dict[str, float]:
        return {"segmentation": super().rates(config, total_batch)["segmentation"]}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.network = network = obtain_student(setup).train()
        if network.segmentation is None or not has_masks_to_learn(self.config):
            raise MSMLError(
                "Training the segmentation branch alone needs model.segmentation.enabled, "
                "occlusion and a consensus.weight above 0."
            )
        for part in (network.backbone, network.masking):
            part.requires_grad_(False).eval()
        term = consensus_term(self.config)
        self.weights = {term.name: term.weight}
        self._ddp_objective = self.add("objective", MaskObjective(network, [term], segments=True))

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"segmentation": list(self.network.parameters())}

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        self._covered_share = covered_share(batches, self.network, self.processes)

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        with self.autocast():
            return self._ddp_objective(
                batch.faces, batch.spots, batch.labels, batch.covered, self._covered_share
            )
