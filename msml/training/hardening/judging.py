"""What every hardening task does before it trains, and at its end, so as to be judged."""

import logging

import numpy as np
import torch

from msml.config import Config
from msml.data.faces import spread
from msml.errors import MSMLError, NotImprovedError
from msml.images import resize
from msml.inference import Recognizer
from msml.inference.photos.reader import FaceReader
from msml.inference.runners import open_runner
from msml.models.files.opening import OpenedModel
from msml.models.hardening.realigner import SIDE, Realigner, raw_pixels
from msml.training.hardening.figures import Yardstick
from msml.training.hardening.judge import Judgement, RealPhotos
from msml.training.hardening.table import closing_tables
from msml.training.sources import Sources, hold_out
from msml.training.storage.checkpoints import Progress
from msml.training.tasks.base import Setup, Task

logger = logging.getLogger(__name__)

_FEWEST_HELD_OUT, _ENOUGH_HELD_OUT, _MOST_HELD_OUT = 8, 64, 384
_MOST_REAL_PHOTOS = 4000


def hold_out_faces(sources: Sources, config: Config) -> Sources:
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


def original_recognizer(original: OpenedModel, setup: Setup) -> Recognizer:
    model = Recognizer(open_runner(original, device=setup.processes.device, exact=True))
    model.align = False
    return model


def check_faces(setup: Setup) -> None:
    """Refuse, before any training, faces by which no model could be judged."""
    config, faces = setup.config, setup.sources.held_out
    if len(faces) < _FEWEST_HELD_OUT // 2:
        raise MSMLError(f"Most of {setup.sources.name} cannot be read. Copy it again.")
    read_real_photos(config, None)
    assert setup.start is not None
    sample = [faces[index] for index in spread(len(faces), _ENOUGH_HELD_OUT)]
    yardstick = Yardstick(original_recognizer(setup.start.opened, setup).embed(sample), None)
    if yardstick.sees_one_person:
        message = (
            f"To {config.init}, these faces are all one person: the usual cosine between two of "
            f"them is {yardstick.usual_cosine:.2f}. Hardening needs faces of many people. If they "
            "are, check the model's pixel scaling with msml-inspect."
        )
        if config.train.max_steps is None:
            raise MSMLError(message)
        logger.warning(message)


def read_real_photos(config: Config, realigner: Realigner | None) -> RealPhotos | None:
    """Without a re-aligner to say what they wear, all count as covered."""
    if config.hardening.real is None:
        return None
    reader = FaceReader(align=None if config.data.check_alignment else False)
    inputs = reader.open(config.hardening.real)
    if len(inputs) > _MOST_REAL_PHOTOS:
        raise MSMLError(
            f"--real takes up to {_MOST_REAL_PHOTOS:,} photos, and got {len(inputs):,}."
        )
    found = [face for face in reader.read(inputs) if face.person]
    faces, people = [face.image for face in found], np.array([face.person for face in found])
    if not 2 <= len(set(people)) < len(people):
        raise MSMLError(
            "--real needs a folder for each of two or more people, with bare and covered photos "
            f"of them. It has {len(people)} faces of {len(set(people))} people."
        )
    kinds = np.full(len(faces), -1) if realigner is None else cover_kinds(realigner, faces)
    return RealPhotos(faces, people, kinds)


@torch.no_grad()
def cover_kinds(realigner: Realigner, faces: list[np.ndarray]) -> np.ndarray:
    """Each uint8 RGB face's place in `COVER_KINDS`."""
    viewer = Realigner(raw_pixels(SIDE))
    viewer.load_state_dict(realigner.state_dict())
    small = torch.from_numpy(np.stack([resize(face, SIDE) for face in faces])).permute(0, 3, 1, 2)
    return torch.cat([viewer.place(some).kinds for some in small.split(64)]).numpy()


def warn_if_short(task: Task, steps: int, fewest: int) -> None:
    if steps < fewest and task.config.train.max_steps is None:
        logger.warning(
            f"{steps:,} steps are too short to help: {task.purpose.partition(',')[0]} needs "
            f"{fewest} or more. Stop now, and raise --minutes."
        )


def report(task: Task, judgement: Judgement, progress: Progress) -> None:
    """Show the closing tables, and raise `NotImprovedError` if the original is better."""
    held_out = len(task.setup.sources.held_out)
    logger.info(closing_tables(judgement, held_out, progress.threshold is not None))
    progress.original_scores, progress.best_scores = judgement.original, judgement.hardened
    if judgement.faults:
        raise NotImprovedError(
            "The original is better than the model that was trained: "
            f"{' and '.join(judgement.faults)}. No model is handed over, so keep "
            f"{task.config.init}. Try a longer run, more faces of more people (bare and aligned), "
            "or the recipe's own settings if you changed them."
        )
