"""Learning to tell labelled people apart, from scratch or from a trained model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from msml.data.samples import Batch
from msml.losses import PartialFC
from msml.losses.collectives import summed
from msml.training.storage.checkpoints import Progress
from msml.training.tasks.base import Setup, Verdict
from msml.training.tasks.head import build_head
from msml.training.tasks.recognise import Recognise


class Classify(Recognise):
    """Training with a head. The best model has the highest mean accuracy on the pair files."""

    name = "classify"
    purpose = "a recogniser, on labelled people"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, setup.config.head.projection)
        size, classes = self.network.backbone.embedding_size, self.config.data.num_classes
        assert classes is not None
        self.head = build_head(
            self.config.head, size, classes, self.processes.group, setup.total_batch
        )
        self.shard = self.head if isinstance(self.head, PartialFC) else None
        self._run_head = self.add("head", self.head, replicated=self.shard is None)
        self.weights["cross_entropy"] = 1.0

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().parameter_groups()
        return groups | {"head": [*self.head.parameters(), *groups["head"]]}

    def begin(self, progress: Progress) -> None:
        if self.config.train.keep_best:
            super().begin(progress)

    def validate(self, progress: Progress) -> Verdict | None:
        verdict = super().validate(progress)
        if verdict is None or self.config.train.keep_best:
            return verdict
        return verdict._replace(quality=None)

    def compile(self) -> None:
        super().compile()
        # On a CPU the head is mostly matrix products, which are faster uncompiled.
        if self.processes.group is None and self.processes.device.type != "cpu":
            self.head.compile(dynamic=False)

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        super().before_step(batches, step)
        if self.shard is not None and self.shard.sampled:
            self.shard.select(torch.cat([batch.labels for batch in batches]))

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        features, terms = self.features_and_terms(batch)
        if self.watched is not None:
            right = (self.head.predict(features) == batch.labels).sum()
            share = summed(right, self.processes.group) / self.setup.total_batch
            self.watched["accuracy"] = self.watched.get("accuracy", 0) + share
        return {"cross_entropy": self._run_head(features, batch.labels), **terms}
