"""The task that hardens a network: its loss terms, rates and batches, and its acceptance test."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from msml.assets import faces_of_nobody
from msml.config import Config
from msml.data.faces import spread
from msml.data.loader import Loader
from msml.data.samples import Batch
from msml.errors import MSMLError, NotImprovedError
from msml.evaluation import write_snapshots
from msml.images import resize
from msml.inference import Recognizer
from msml.inference.examination import is_called_covered
from msml.inference.photos.alignment import place_faces
from msml.inference.photos.reader import FaceReader
from msml.inference.runners import open_runner
from msml.inference.runners.base import export_size
from msml.losses.collectives import gathered
from msml.losses.terms import EmbeddingDistillation
from msml.models import Network
from msml.models.hardening.realigner import Realigner, raw_pixels
from msml.models.onnx.realigner import switches
from msml.models.weights import embedding_space
from msml.training.hardening.acceptance import (
    DRAWN,
    HELD_OUT,
    REPAIRED,
    AcceptanceResult,
    AcceptanceTest,
    Embedder,
    Switches,
    closing_tables,
    drawn_cover,
    usual_cosine,
)
from msml.training.hardening.losses import (
    FeatureDistillation,
    ImpostorLoss,
    MaskCrossEntropy,
    MemoryBank,
    NeighbourLoss,
)
from msml.training.hardening.objective import HardeningObjective
from msml.training.hardening.real_photos import RealPhotos, crop_sizes, read_real_photos
from msml.training.hardening.samples import OccludedCopies
from msml.training.optim import REFERENCE_BATCH
from msml.training.sources import Sources, hold_out, readable_faces
from msml.training.start_model import open_init
from msml.training.storage.checkpoints import StageProgress
from msml.training.tasks.base import Setup
from msml.training.tasks.objective import own_terms
from msml.training.tasks.recognition import RecognitionTask
from msml.training.validation import crop_recognizer, fitted_threshold, table

logger = logging.getLogger(__name__)

_REJECTED_WEIGHTS = "rejected.safetensors"
_FEWEST_STEPS = 150
_FACES_TO_COUNT_COVERS = 1000
_FEWEST_HELD_OUT, _ENOUGH_HELD_OUT, _MOST_HELD_OUT = 8, 64, 384
_MOST_USUAL_COSINE = 0.4
# Beyond this many faces in a step, the gradient is no longer what limits the rate.
_LARGEST_RATE_BATCH = 128
# With their copies, about as many as stay in a CPU's caches.
_FACES_AT_ONCE_ON_A_CPU = 2
_HARD_NEGATIVES = "objective.doubtful."


class Harden(RecognitionTask):
    """Teaches the repairs to give, for an occluded face, the original's embedding of the clean one.

    The result stands in for the `--init` model, and is kept only if it is better.
    """

    name = "harden"
    purpose = "a trained recogniser, to cope with covered faces"
    samples = OccludedCopies
    objective: HardeningObjective

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        count, batch = len(sources.faces), config.train.batch_size * config.train.accumulate
        held_out = max(_FEWEST_HELD_OUT, count // 10, min(count // 4, _ENOUGH_HELD_OUT))
        held_out = min(held_out, _MOST_HELD_OUT)
        check_face_count(count, held_out + batch)
        return hold_out(sources, held_out)

    @classmethod
    def rates(cls, config: Config, total_batch: int) -> dict[str, float]:
        """These scale with the square root of the batch, as suits an optimiser like Adam."""
        train = config.train
        rates = {
            "masking": train.lr if train.masking_lr is None else train.masking_lr,
            "segmentation": train.segmentation_lr,
        }
        if config.losses:
            rates["head"] = train.lr if train.head_lr is None else train.head_lr
        factor = math.sqrt(min(total_batch, _LARGEST_RATE_BATCH) / REFERENCE_BATCH)
        return {name: rate * factor for name, rate in rates.items()}

    def __init__(self, setup: Setup) -> None:
        # The held-out faces are scored here, which leaves the pair files to the validator.
        super().__init__(replace(setup, sources=replace(setup.sources, held_out=[])))
        self.setup, backbone = setup, self.network.backbone
        if setup.start is not None:
            backbone.space, backbone.loaded_weights = embedding_space(setup.start.network), None
        side = export_size(backbone.input.size)
        self._faces = [resize(face, side) for face in setup.sources.held_out]
        self._step_results: list[tuple[Tensor, ...]] = []
        if setup.checkpoint and "places" not in setup.checkpoint.tensors(_HARD_NEGATIVES):
            self.not_restored += (_HARD_NEGATIVES,)  # Format 1 held their pictures.

    def _obtain_student(self) -> Network:
        network = super()._obtain_student()
        if not network.is_hardened:
            raise MSMLError(
                f"{self.config.init} has a segmentation branch already, so it cannot be hardened. "
                "Fine-tune it instead, with msml-train --config webface --init MODEL."
            )
        is_new = self.setup.checkpoint is None and network.realigner is None
        if is_new and self.config.hardening.realigner:
            network.add_realigner()
        return network

    def _obtain_teacher(self) -> None:
        """The frozen backbone teaches, within the objective."""

    def _gallery_model(self) -> Recognizer:
        """The backbone without the added parts."""
        plain = self.network.config.model_copy(deep=True)
        plain.segmentation.enabled = False
        return crop_recognizer(Network(plain, self.network.backbone).to(self.processes.device))

    def _build_objective(self, projection: int | None) -> HardeningObjective:
        config, bank = self.config, MemoryBank(self.network.backbone.embedding_size)
        terms = [
            MaskCrossEntropy(config.consensus.weight, 0),
            EmbeddingDistillation(config.distillation.embedding_weight),
            FeatureDistillation(config.distillation.stage_weight),
            NeighbourLoss(config.hardening.neighbour_weight, bank),
            ImpostorLoss(config.hardening.stranger_weight, bank),
            *own_terms(config),
        ]
        terms, device = [term for term in terms if term.weight], self.processes.device
        return HardeningObjective(self.network, terms, self._segments, bank, device)

    def build_loader(self, config: Config | None = None) -> Loader:
        """On a CPU, a step's batch comes in small pieces, whose gradients add up."""
        train = self.config.train
        pieces, rest = divmod(train.batch_size, _FACES_AT_ONCE_ON_A_CPU)
        if rest or self.processes.device.type != "cpu":
            return super().build_loader()
        smaller = {
            "train.batch_size": _FACES_AT_ONCE_ON_A_CPU,
            "train.accumulate": pieces * train.accumulate,
        }
        return super().build_loader(self.config.changed(smaller))

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        self._step_results.clear()

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        with self.autocast():
            hard = self.objective.doubtful.sample(self.setup.sources.faces, *batch.clean.shape[:2])
            results = self._ddp_objective(batch.faces, batch.clean, batch.covered, hard)
        wrong = results.false_positives
        errors = () if wrong is None else (batch.labels, wrong.float())
        self._step_results.append((results.clean.float(), results.occluded.float(), *errors))
        return results.terms

    def after_step(self, step: int) -> None:
        clean, occluded, *errors = (
            gathered(torch.cat(rows), self.processes.group)
            for rows in zip(*self._step_results, strict=True)
        )
        self.objective.recent.add(clean, occluded)
        if errors:
            self.objective.doubtful.add(*errors)

    def check_length(self, steps: int) -> None:
        if steps < _FEWEST_STEPS and self.config.train.max_steps is None:
            logger.warning(
                f"{steps:,} steps are too short to help: the repairs need {_FEWEST_STEPS} or "
                "more. Stop now, and raise --minutes."
            )

    def begin(self, progress: StageProgress) -> None:
        """Check the faces, and keep the original's threshold, or fit one to the pair files."""
        start, faces = self.setup.start, self.setup.sources.faces
        assert start is not None
        original = self._original(progress)
        self._check_faces(original)
        progress.notes["starts_plain"] = not start.opened.has_segmentation
        progress.threshold = start.threshold
        if progress.threshold is None:
            progress.threshold = fitted_threshold(self.validator.score(original, None))
        if self.network.realigner is not None:
            sample = readable_faces(faces, spread(len(faces), _FACES_TO_COUNT_COVERS))
            covered = place_faces(list(sample.values())).worn != "bare"
            logger.info(
                f"About {round(len(faces) * covered.mean()):,} of the {len(faces):,} faces "
                "look covered already. They do not teach that a cover is skin."
            )

    def _check_faces(self, original: Recognizer) -> None:
        """Refuse, before any training, faces on which no model could be tested."""
        faces = self._faces
        if len(faces) < _FEWEST_HELD_OUT // 2:
            raise MSMLError(f"Most of {self.setup.sources.name} cannot be read. Copy it again.")
        self._real_photos()
        sample = [faces[index] for index in spread(len(faces), _ENOUGH_HELD_OUT)]
        if (cosine := usual_cosine(original.embed(sample))[0]) > _MOST_USUAL_COSINE:
            message = (
                f"To {self.config.init}, these faces are all one person: the usual cosine between "
                f"two of them is {cosine:.2f}. Hardening needs faces of many people. If they are, "
                "check the model's pixel scaling with msml-inspect."
            )
            if self.config.train.max_steps is None:
                raise MSMLError(message)
            logger.warning(message)

    def _real_photos(self) -> RealPhotos | None:
        if self.config.hardening.real is None:
            return None
        reader = FaceReader(align=None if self.config.data.check_alignment else False)
        sizes = crop_sizes(self.network.backbone.model_input)
        return read_real_photos(self.config.hardening.real, reader, sizes)

    def validate(self, progress: StageProgress) -> None:
        """Draw the sheet of masks. Only the last weights are scored, since the rate falls to zero.

        The sheet shows faces of nobody, so that the run folder keeps no picture of anyone.
        """
        if self.processes.writes:
            side, names = len(self._faces[0]), list(DRAWN)
            drawn = [
                drawn_cover(resize(face, side), name, 0)
                for face, name in zip(faces_of_nobody(), names, strict=False)
            ]
            faces, truth = zip(*drawn, strict=True)
            labels = [name.replace("_", " ") for name in names]
            folder = self.setup.folder.snapshots(progress.step)
            self.sheet = write_snapshots(
                crop_recognizer(self.network), faces, labels, folder, truth, overwrite=True
            )

    def conclude(self, progress: StageProgress, finished: bool) -> None:
        """Run the acceptance test, and keep the weights or set them aside."""
        if not finished:
            logger.warning(
                f"This trial stopped before its end, so {self.setup.folder.latest_weights} is "
                "untested, and may be worse than the original. Resume to finish."
            )
            return
        original, model = self._original(progress), crop_recognizer(self.network)
        own = self._test(original, model, progress) if self.processes.writes else None
        outcome: AcceptanceResult = self.processes.gather(own)[0]
        self._set_switches(outcome.switches)
        if self.processes.writes:
            self._save_outcome(outcome, progress)
        if outcome.faults:
            raise NotImprovedError(
                f"The model that was trained is set aside: {' and '.join(outcome.faults)}. Try a "
                "longer run, more faces of more people (bare and aligned), or the recipe's own "
                "settings if you changed them."
            )
        on_pairs = [self.validator.score(each, progress.threshold) for each in (original, model)]
        progress.original_scores, progress.best_scores = (
            {name: {**row} for name, row in (own | pairs).items()}
            for own, pairs in zip(outcome[:2], on_pairs, strict=True)
        )
        parts = [closing_tables(outcome, progress.threshold is not None)]
        called = outcome.hardened[f"{HELD_OUT}/clean"]["called_covered"]
        parts.append(f"{called:.1%} of the held-out faces are called covered as they are.")
        if all(on_pairs):
            parts.append(table({"original": on_pairs[0], "hardened": on_pairs[1]}))
        logger.info("\n".join(parts))

    def _test(
        self, original: Recognizer, model: Recognizer, progress: StageProgress
    ) -> AcceptanceResult:
        logger.info("Comparing the model with its original.")

        def hardened(chosen: Switches) -> Embedder:
            if not chosen.repairs:
                return _RealignerAlone(original, chosen.realigns)
            self._set_switches(chosen)
            return model

        real, is_stated = self._real_photos(), progress.threshold_is_stated
        test = AcceptanceTest(original, hardened, progress.threshold, self._faces, real, is_stated)
        outcome = test.run(REPAIRED, can_switch=self.network.realigner is not None)
        called = np.mean([is_called_covered(mask) for mask in model.segment(self._faces)])
        outcome.hardened[f"{HELD_OUT}/clean"]["called_covered"] = float(called)
        return outcome

    def _set_switches(self, chosen: Switches) -> None:
        if (realigner := self.network.realigner) is not None:
            # An occlusion that only the segmentation branch finds is of the kind "other".
            repairs = [*chosen.repairs, *["bare"] * ("other" in chosen.repairs)]
            realigner.realigns.copy_(torch.from_numpy(switches(chosen.realigns)))
            realigner.repairs.copy_(torch.from_numpy(switches(repairs)))

    def _save_outcome(self, outcome: AcceptanceResult, progress: StageProgress) -> None:
        folder = self.setup.folder
        rejected = folder.path / _REJECTED_WEIGHTS
        # Under a usual name, every command would take rejected weights for the run's model.
        self.save_weights(rejected if outcome.faults else folder.best_weights, progress)
        if not outcome.faults:
            self.save_weights(folder.latest_weights, progress)  # With the same switches.
        for stale in (folder.latest_weights, folder.best_weights) if outcome.faults else [rejected]:
            stale.unlink(missing_ok=True)

    def _original(self, progress: StageProgress) -> Recognizer:
        """The `--init` model. A resumed run needs its file only if that was hardened already."""
        if self.setup.start is not None:
            opened = self.setup.start.opened
        elif progress.notes.get("starts_plain", True):
            return self._gallery_model()
        else:
            init = open_init(self.config)
            assert init is not None
            opened = init.fed(self.network.backbone.model_input)
        return Recognizer(open_runner(opened, device=self.processes.device, exact=True)).for_crops()


def check_face_count(count: int, fewest: int) -> None:
    if count < fewest:
        raise MSMLError(
            f"There are only {count} faces, and training the repairs needs {fewest} or more: at "
            "best a few thousand, of many people. Give more faces, or give none, and msml-harden "
            "adds the ready-made re-aligner at once."
        )


class _RealignerAlone:
    """What the repairs have to beat: the re-aligner, and then `original`."""

    def __init__(self, original: Recognizer, kinds: Sequence[str]) -> None:
        self._original = original
        self._realigner = Realigner(raw_pixels(original.face_size)).take_ready_made()
        self._realigner.realigns.copy_(torch.from_numpy(switches(kinds)))

    def embed(self, faces: Sequence[np.ndarray], *, flip: bool) -> np.ndarray:
        pixels = np.stack([resize(face, self._original.face_size) for face in faces])
        placed = [
            self._realigner(some.float()).images.clamp(0, 255).round().byte()
            for some in torch.from_numpy(pixels).permute(0, 3, 1, 2).split(64)
        ]
        return self._original.embed(torch.cat(placed).permute(0, 2, 3, 1).numpy(), flip=flip)
