"""How hardening is judged: on held-out faces, with the original as a candidate."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import nn

import masks
from msml.config import Config
from msml.errors import MSMLError, NotImprovedError
from msml.evaluation import write_snapshots
from msml.images import resize
from msml.inference import Recognizer
from msml.inference.coverage import is_called_covered
from msml.inference.runners.base import export_size
from msml.models.spaces import embedding_space
from msml.training.hardening.figures import Embedded, Yardstick
from msml.training.hardening.table import HELD_OUT, plain_table
from msml.training.sources import Sources, hold_out
from msml.training.storage.checkpoints import Progress, Scores
from msml.training.tasks.base import Setup, Verdict
from msml.training.tasks.recognise import Recognise
from msml.training.validation import fitted_threshold

logger = logging.getLogger(__name__)

_FEWEST_HELD_OUT, _ENOUGH_HELD_OUT, _MOST_HELD_OUT = 8, 64, 384
_KINDS = ("surgical_mask", "hand", "scarf", "object", "rectangle", "ellipse", "polygon", "block")
_DRAWS = 2
REJECTED_WEIGHTS = "rejected.safetensors"


class Judged(Recognise):
    """A task whose model stands in for the `--init` model, and is kept only if it is better."""

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        count, batch = len(sources.faces), config.train.batch_size * config.train.accumulate
        held_out = max(_FEWEST_HELD_OUT, count // 10, min(count // 4, _ENOUGH_HELD_OUT))
        held_out = min(held_out, _MOST_HELD_OUT)
        if count < held_out + batch:
            raise MSMLError(
                f"There are only {count} faces: hardening holds out {held_out} to judge by, and "
                f"needs {batch} more for one batch (train.batch_size). Give it more faces. It "
                "works best with a few thousand, of many people."
            )
        return hold_out(sources, held_out)

    def __init__(self, setup: Setup) -> None:
        # The held-out faces are judged here, which leaves the pair files to the validator.
        super().__init__(replace(setup, sources=replace(setup.sources, held_out=[])))
        backbone, faces = self.network.backbone, setup.sources.held_out
        if len(faces) < _FEWEST_HELD_OUT // 2:
            raise MSMLError(f"Most of {setup.sources.name} cannot be read. Copy it again.")
        if setup.start is not None:
            backbone.space, backbone.loaded_weights = embedding_space(setup.start.network), None
        self._faces = [resize(face, export_size(backbone.input.size)) for face in faces]
        # In checkpoints, since a resumed run may no longer have the original.
        self._original = nn.Module()
        shape = (1 + _DRAWS, len(faces), backbone.embedding_size)
        self._original.register_buffer("embeddings", torch.zeros(shape))
        self.add("original", self._original, replicated=False)
        self.validation_images += (1 + _DRAWS) * len(faces)

    def begin(self, progress: Progress) -> None:
        start = self.setup.start
        assert start is not None
        original = Recognizer(start.network.to(self.processes.device))
        bare, covered = embedded = self._embed(original)
        self._original.get_buffer("embeddings").copy_(
            torch.from_numpy(np.vstack([[bare], covered]))
        )
        pairs = self.validator.score(original, start.threshold)
        fitted = fitted_threshold(pairs)
        progress.threshold = fitted if start.threshold is None else start.threshold
        yardstick = self._yardstick(progress)
        if yardstick.sees_one_person:
            message = (
                f"To {self.config.init}, these faces are all one person: the usual cosine between "
                f"two of them is {yardstick.usual_cosine:.2f}. Hardening needs aligned faces of "
                "many people. For photos, use msml-harden --align or msml-align. If they are many "
                "people, check the model's pixel scaling with msml-inspect."
            )
            if self.config.train.max_steps is None:
                raise MSMLError(message)
            logger.warning(message)
        progress.original_scores = self._scores(yardstick, embedded) | pairs
        progress.best = progress.original_scores[f"{HELD_OUT}/covered"]["lead"]

    def validate(self, progress: Progress) -> Verdict | None:
        model = Recognizer(self.network)
        if self.processes.writes and model.has_segmentation:
            self._draw_sheet(model, progress.step)
        if progress.step == self.config.train.max_steps and progress.step < self.final_step:
            return None
        yardstick, embedded = self._yardstick(progress), self._embed(model)
        scores = self._scores(yardstick, embedded)
        if model.has_segmentation:
            called = [
                is_called_covered(mask) for mask in model.segment(self._own_share(self._faces))
            ]
            everyone = [each for part in self.processes.gather(called) for each in part]
            scores[f"{HELD_OUT}/clean"]["called_covered"] = float(np.mean(everyone))
        scores |= self.validator.score(model, progress.threshold)
        faults = yardstick.faults(embedded)
        progress.notes |= {"faults": faults, "latest_scores": scores}
        quality = None if faults else scores[f"{HELD_OUT}/covered"]["lead"]
        return Verdict(scores, quality, progress.threshold)

    def show(self, columns: dict[str, Scores]) -> str:
        return plain_table(columns)

    def conclude(self, progress: Progress, finished: bool) -> None:
        folder = self.setup.folder
        if not finished:
            logger.warning(
                f"This trial stopped before its end, so {folder.latest_weights} is unjudged, and "
                "may be worse than the original. It can be exported. Resume to finish."
            )
            return
        scores = progress.best_scores or progress.notes.get("latest_scores", {})
        columns = {"original": progress.original_scores, "hardened": scores}
        whose = "fitted to 1 stranger in 1,000" if progress.threshold is None else "the original's"
        logger.info(
            f"On {len(self._faces)} faces that were held out of training, with matches at a cosine "
            f"of {self._yardstick(progress).threshold:.3f} ({whose}):\n{self.show(columns)}"
        )
        if progress.best_scores:
            logger.info(f"The hardened model is {folder.best_weights}.")
            return
        # Under its usual name, every command would take it for the run's model.
        if self.processes.writes and folder.latest_weights.exists():
            folder.latest_weights.replace(folder.path / REJECTED_WEIGHTS)
        self.processes.gather(None)  # Or a rank that fails first ends the one that renames.
        faults = " and ".join(progress.notes.get("faults") or ["it could not be judged"])
        raise NotImprovedError(
            f"The original is better than the model that was trained: {faults}. No model is "
            f"handed over, so keep {self.config.init}. Try a longer run, more faces of more "
            "people (bare and aligned), or the recipe's own settings if you changed them."
        )

    def _yardstick(self, progress: Progress) -> Yardstick:
        embeddings = self._original.get_buffer("embeddings").cpu().numpy()
        return Yardstick(Embedded(embeddings[0], embeddings[1:]), progress.threshold)

    def _scores(self, yardstick: Yardstick, embedded: Embedded) -> Scores:
        return {f"{HELD_OUT}/{key}": dict(row) for key, row in yardstick.figures(embedded).items()}

    def _covered(self, index: int, draw: int) -> tuple[np.ndarray, np.ndarray]:
        kind = _KINDS[(index + 3 * draw) % len(_KINDS)]
        return masks.occluder(kind)(self._faces[index], np.random.default_rng([index, draw]))

    def _own_share(self, items: list) -> list:
        rank, size, count = self.processes.rank, self.processes.size, len(items)
        return items[rank * count // size : (rank + 1) * count // size]

    def _embed(self, model: Recognizer) -> Embedded:
        indices = self._own_share(list(range(len(self._faces))))
        own = [model.embed(self._faces[index] for index in indices)]
        own += [model.embed(self._covered(i, draw)[0] for i in indices) for draw in range(_DRAWS)]
        embeddings = np.concatenate(self.processes.gather(np.stack(own)), 1)
        return Embedded(embeddings[0], embeddings[1:])

    def _draw_sheet(self, model: Recognizer, step: int) -> None:
        count = min(len(_KINDS), len(self._faces))
        shown = [self._covered(index, 0) for index in range(count)]
        shown += [(face, np.zeros(face.shape[:2], bool)) for face in self._faces[-count:]]
        names = [*_KINDS[:count], *["bare"] * count]
        faces, truth = zip(*shown, strict=True)
        write_snapshots(model, faces, names, self.setup.folder.snapshots(step), truth)
