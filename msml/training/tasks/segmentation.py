"""Training the segmentation branch alone."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from msml.config import Config
from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.training.sources import Sources
from msml.training.storage.checkpoints import Progress
from msml.training.tasks.base import Setup, Task, Verdict
from msml.training.tasks.objective import MaskObjective, consensus_term, covered_share
from msml.training.tasks.student import has_masks_to_learn, obtain_student
from msml.training.validation import Validator, crop_recognizer, fitted_threshold, mean_quality


class Segment(Task):
    """Training of the branch alone. As an earlier stage, only its snapshots show how it does."""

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
        self._run_objective = self.add("objective", MaskObjective(network, [term], segments=True))
        self._validator = Validator(setup.sources, self.processes, None)
        self.validation_images = self._validator.images

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"segmentation": list(self.network.parameters())}

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        self._covered_share = covered_share(batches, self.network, self.processes)

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        with self.autocast():
            return self._run_objective(
                batch.faces, batch.spots, batch.labels, batch.covered, self._covered_share
            )

    def begin(self, progress: Progress) -> None:
        self.enter_start(progress, self._validator)

    def validate(self, progress: Progress) -> Verdict | None:
        model = crop_recognizer(self.network)
        self.sheet = self._validator.snapshot(model, self.setup.folder.snapshots(progress.step))
        if not self.validation_images:
            return None
        scores = self._validator.score(model, None)
        progress.threshold_step = progress.step
        return Verdict(scores, mean_quality(scores, with_covered=True), fitted_threshold(scores))
