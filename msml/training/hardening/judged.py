"""The base of the tasks that harden a network: it is judged at the end, beside its original."""

import logging
from dataclasses import replace

import numpy as np

from msml.config import Config
from msml.data.faces import spread
from msml.images import resize
from msml.inference import Recognizer
from msml.inference.coverage import is_called_covered
from msml.inference.runners.base import export_size
from msml.models import Network
from msml.models.spaces import embedding_space
from msml.training.hardening import judging
from msml.training.hardening.judge import HELD_OUT, Judge, Judgement
from msml.training.hardening.realigning import read_realigner
from msml.training.hardening.sheet import draw_sheet
from msml.training.opening import open_init
from msml.training.sources import Sources, readable_faces
from msml.training.storage.checkpoints import NETWORK, Progress
from msml.training.tasks.base import Setup
from msml.training.tasks.recognise import Recognise
from msml.training.validation import crop_recognizer, fitted_threshold

logger = logging.getLogger(__name__)

REJECTED_WEIGHTS = "rejected.safetensors"
_FEWEST_STEPS = 150
_FACES_TO_COUNT_COVERS = 1000


class Judged(Recognise):
    """A task whose model stands in for the `--init` model, and is kept only if it is better."""

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        return judging.hold_out_faces(sources, config)

    @classmethod
    def earlier_stages(cls, config: Config) -> list[str]:
        return [*super().earlier_stages(config), *["realigner"] * _realigns(config)]

    @classmethod
    def minutes(cls, config: Config) -> float:
        return super().minutes(config) * (1 - config.hardening.realigner_share * _realigns(config))

    def __init__(self, setup: Setup) -> None:
        # The held-out faces are judged here, which leaves the pair files to the validator.
        super().__init__(replace(setup, sources=replace(setup.sources, held_out=[])))
        self.setup, backbone = setup, self.network.backbone
        if setup.start is not None:
            backbone.space, backbone.loaded_weights = embedding_space(setup.start.network), None
        if "realigner" in setup.earlier:
            self.not_restored += (f"{NETWORK}realigner.",)
        side = export_size(backbone.input.size)
        self._faces = [resize(face, side) for face in setup.sources.held_out]

    def _obtain_student(self) -> Network:
        network = super()._obtain_student()
        weights = self.setup.earlier.get("realigner")
        if weights is not None and network.config.masking.places:
            read_realigner(weights.parent, network.add_realigner())
        return network

    def check_length(self, steps: int) -> None:
        judging.warn_if_short(self, steps, _FEWEST_STEPS)

    def begin(self, progress: Progress) -> None:
        start, faces = self.setup.start, self.setup.sources.faces
        assert start is not None
        if "realigner" not in self.setup.earlier:
            judging.check_faces(self.setup)
        progress.notes["starts_plain"] = not start.opened.has_segmentation
        progress.threshold = start.threshold
        if progress.threshold is None:
            progress.threshold = fitted_threshold(
                self.validator.score(self._original(progress), None)
            )
        if self.network.realigner is not None:
            sample = readable_faces(faces, spread(len(faces), _FACES_TO_COUNT_COVERS))
            kinds = judging.cover_kinds(self.network.realigner, list(sample.values()))
            logger.info(
                f"About {round(len(faces) * (kinds > 0).mean()):,} of the {len(faces):,} faces "
                "look covered already. They do not teach that a cover is skin."
            )

    def validate(self, progress: Progress) -> None:
        """Only the last weights are judged, since the rate falls to zero."""
        if self.processes.writes and self.network.segmentation is not None:
            draw_sheet(
                crop_recognizer(self.network),
                self._faces,
                self.setup.folder.snapshots(progress.step),
            )

    def conclude(self, progress: Progress, finished: bool) -> None:
        folder = self.setup.folder
        if not finished:
            logger.warning(
                f"This trial stopped before its end, so {folder.latest_weights} is unjudged, and "
                "may be worse than the original. It can be exported. Resume to finish."
            )
            return
        original, model = self._original(progress), crop_recognizer(self.network)
        on_pairs = [self.validator.score(each, progress.threshold) for each in (original, model)]
        own = self._judge(original, model, progress) if self.processes.writes else None
        if own is not None:
            own.original.update(on_pairs[0])
            own.hardened.update(on_pairs[1])
            self._hand_over(own, progress)
        judging.report(self, self.processes.gather(own)[0], progress)

    def _judge(self, original: Recognizer, model: Recognizer, progress: Progress) -> Judgement:
        logger.info("Judging the model beside its original.")
        realigner = self.network.realigner
        real = judging.read_real_photos(self.config, realigner)
        judge = Judge(original.embed, model.embed, realigner, has_repairs=True)
        judgement = judge.judge(self._faces, progress.threshold, real)
        if model.has_segmentation:
            called = np.mean([is_called_covered(mask) for mask in model.segment(self._faces)])
            judgement.hardened[f"{HELD_OUT}/clean"]["called_covered"] = float(called)
        return judgement

    def _hand_over(self, judgement: Judgement, progress: Progress) -> None:
        folder = self.setup.folder
        rejected = folder.path / REJECTED_WEIGHTS
        # Under a usual name, every command would take rejected weights for the run's model.
        self.save_weights(rejected if judgement.faults else folder.best_weights, progress)
        for stale in (
            (folder.latest_weights, folder.best_weights) if judgement.faults else [rejected]
        ):
            stale.unlink(missing_ok=True)

    def _original(self, progress: Progress) -> Recognizer:
        """A resumed run may no longer have its file, but mostly holds it anyway."""
        config, train = self.config, self.config.train
        if self.setup.start is not None:
            return judging.original_recognizer(self.setup.start.opened, self.setup)
        if self.teacher is not None and config.distillation.teacher in ("init", config.init):
            return self.teacher.recognizer
        frozen = train.freeze_backbone and train.freeze_batch_norm
        if frozen and progress.notes.get("starts_plain", True):
            return self._bare_backbone()
        opened = open_init(config)
        assert opened is not None
        return judging.original_recognizer(
            opened.fed(self.network.backbone.model_input), self.setup
        )

    def _bare_backbone(self) -> Recognizer:
        plain = self.network.config.model_copy(deep=True)
        plain.segmentation.enabled = False
        return crop_recognizer(Network(plain, self.network.backbone).to(self.processes.device))


def _realigns(config: Config) -> bool:
    segmentation = config.model.segmentation
    wanted = config.hardening.realigner_share > 0 and config.occlusion.enabled
    return wanted and segmentation.enabled and segmentation.design == "features"
