"""Learning without labels to give, for any face, a teacher's embedding of the clean one."""

from torch import Tensor

from msml.config import Config
from msml.data.samples import Batch
from msml.inference import Recognizer
from msml.training.sources import Sources, hold_out
from msml.training.storage.checkpoints import Progress
from msml.training.tasks.base import Setup
from msml.training.tasks.recognise import Recognise
from msml.training.validation import fitted_threshold

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 512


class Distil(Recognise):
    """Training without a head, judged against the teacher on pair files or held-out faces."""

    name = "distil"
    purpose = "a recogniser, from its teacher's embeddings"

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        if sources.pairs:
            return sources
        count = round(_HELD_OUT_SHARE * len(sources.faces))
        return hold_out(sources, min(_MOST_HELD_OUT, max(1, count)))

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self._teacher_is_the_start:
            backbone = self.network.backbone
            backbone.space, backbone.loaded_weights = self._gallery_model().space, None

    @property
    def _teacher_is_the_start(self) -> bool:
        """Then the student stands in for that model, and keeps its space and threshold."""
        return self.config.distillation.teacher in ("init", self.config.init)

    def _gallery_model(self) -> Recognizer:
        assert self.teacher is not None
        return self.teacher.recognizer

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        return self.features_and_terms(batch)[1]

    def begin(self, progress: Progress) -> None:
        super().begin(progress)
        if (start := self.setup.start) is not None and self._teacher_is_the_start:
            fitted = fitted_threshold(progress.original_scores)
            progress.threshold = fitted if start.threshold is None else start.threshold

    def _kept_threshold(self, progress: Progress) -> float | None:
        return progress.threshold if self._teacher_is_the_start else None

    def conclude(self, progress: Progress, finished: bool) -> None:
        kept, note = self._kept_threshold(progress), ""
        if kept is not None and self.setup.sources.pairs:
            note = f", with accepts at the original's cosine threshold of {kept:.3f}"
        self.report_best(progress, note)
