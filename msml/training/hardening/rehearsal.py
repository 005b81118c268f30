"""The first minute of a hardening: choosing its way, by exporting the model before it trains."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from msml.config import Config
from msml.errors import MSMLError
from msml.inference.exporting.around import write_around
from msml.inference.exporting.onnx_file import check_faces, require_within, to_onnx
from msml.log_levels import at_level
from msml.models.files.opening import OpenedGraph, OpenedModel
from msml.models.hardening.realigner import SIDE, Realigner, raw_pixels
from msml.models.hardening.ways import hardening_way
from msml.training.tasks.student import build_student

logger = logging.getLogger(__name__)

# Of a unit embedding. The original may compute in float16.
_TOLERANCE = 1e-2


def goes_around(original: OpenedModel, config: Config, output: Path) -> bool:
    """Whether it is hardened around its graph. If neither way can end in `output`, an error."""
    is_onnx = output.suffix.lower() == ".onnx"
    if original.onnx is None and not config.hardening.around:
        if is_onnx and config.train.max_steps is None:
            _rehearse_inside(original, config)
        return False
    way = hardening_way(original)
    reason = "you asked for that" if config.hardening.around else way.reason
    if way.kind is None:
        raise MSMLError(f"{original} cannot be hardened: {way.reason}. Harden its original.")
    if reason is None and is_onnx and config.train.max_steps is None:
        reason = _rehearse_inside(original, config)
    if reason is None:
        return False
    if original.onnx is None or not is_onnx:
        raise MSMLError(
            f"{original} would be hardened around its graph, because {reason}. That needs an "
            "ONNX original, and an --output that ends in .onnx."
        )
    with TemporaryDirectory() as scratch, _quietly():
        write_around(Path(scratch, "new.onnx"), original, Realigner(raw_pixels(SIDE)).state_dict())
    logger.warning(
        f"{original} is hardened around its graph, because {reason.rstrip('.')}. Only its crops "
        "are put right: it gains less under a mask, nothing under a hand or a block, and cannot "
        "say what is covered."
    )
    return True


def _rehearse_inside(original: OpenedModel, config: Config) -> str | None:
    """Export the untrained model. Gives why that fails for an ONNX original, or raises it."""
    like = original if isinstance(original, OpenedGraph) else None
    with _quietly():
        student = build_student(config, original.network())
        if config.hardening.realigner_share and student.config.masking.places:
            student.add_realigner().realigns.zero_()  # Untrained, it would only sharpen.
        try:
            exported = to_onnx(student, original.facts, like).opened()
            if like is not None and student.config.masking.places:
                faces = check_faces(exported.model_input.height)
                found, wanted = (each.run(faces)[0] for each in (exported, like.onnx))
                difference = np.abs(found - wanted).max() / np.linalg.norm(wanted, axis=1).min()
                require_within("embeddings", float(difference), _TOLERANCE)
        except MSMLError as error:
            if like is None:
                raise
            return f"its export fails ({error})"
    return None


def _quietly() -> AbstractContextManager[None]:
    """The real run says all that there is to say."""
    return at_level(logging.ERROR, logging.getLogger("msml"))
