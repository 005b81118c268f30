"""Hardening in one call: from a model, and perhaps some faces, to a file that takes its place."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from msml.errors import MSMLError, NotImprovedError
from msml.files import as_paths, check_replaceable, check_writable, write_file
from msml.inference.exporting.around import REALIGNER_ONLY, warn_of_lost_calibration, write_around
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader
from msml.inference.recognizer import Recognizer
from msml.models.files.opened import OpenedModel, check_output, open_model, written_by
from msml.models.onnx.graph import read_metadata
from msml.models.onnx.realigner import STILL, Move
from msml.models.onnx.session import MASKING_KEY
from msml.plugins import needs_full_install
from msml.training.hardening.acceptance import Judge, Switches, closing_tables
from msml.training.hardening.real_photos import (
    RealPhotos,
    crop_sizes,
    measure_framing,
    read_real_photos,
)

logger = logging.getLogger(__name__)

_Scores = Mapping[str, Mapping[str, float | None]]


@dataclass(frozen=True)
class HardeningResult:
    output: Path | None
    """None after a trial, which stops at `train.max_steps` and is not judged."""
    added: tuple[str, ...]
    """The parts in `output`, of `realigner` and `repairs`."""
    run: Path | None = None
    """The run folder, which is a MODEL too. None unless repairs were trained and kept."""
    sheet: Path | None = None
    """A picture of the masks that the repairs' finder sees, beside the true ones."""
    scores: _Scores = field(default_factory=dict)
    """Of `output`, on held-out faces and on the real photos, if there were any."""
    original_scores: _Scores = field(default_factory=dict)


def harden(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path] = (),
    output: str | Path | None = None,
    *,
    align: bool | Aligner | FaceReader | None = None,
    real: str | Path | None = None,
    framing: str | Path | None = None,
    around: bool = False,
    minutes: float | None = None,
    model_input: str | None = None,
    backbone: str | None = None,
    trust: Sequence[str] = (),
    device: str | None = None,
    overwrite: bool = False,
    settings: Sequence[str] = (),
) -> HardeningResult:
    """Write `output`, a replacement for `model` that copes with covered faces.

    Without `inputs`, or with `around`, the ready-made re-aligner is put in front of `model` at
    once. `framing` is a folder of the caller's own bare crops, if those are not on the five-point
    template. With `inputs`, which are some thousands of bare faces, repairs are trained too, and
    kept where they beat that instant result. Called again, such a run resumes. `settings` change
    its recipe, as `KEY=VALUE`.

    Raises `NotImprovedError`, and writes nothing, if the original does better on the `real` photos.
    """
    if output is None:
        raise MSMLError('Name the file to write, as in harden(model, output="hardened.onnx").')
    paths, output = [] if around else as_paths(inputs), Path(output).expanduser()
    if paths and framing:
        raise MSMLError(
            "Repairs are trained for the five-point template, so they cannot follow --framing. "
            "Leave out the faces to train on."
        )
    if not (inputs or around) and (minutes is not None or settings):
        raise MSMLError("--minutes and --set are for training. Give faces, or leave them out.")
    reader = FaceReader(align=align) if isinstance(align, bool) else FaceReader.of(align)
    if paths:
        with needs_full_install("Without faces, msml-harden works here. Training on them"):
            from msml.training.hardening.repairs import RepairRun
        run = RepairRun(model, output, minutes, model_input, backbone, trust, device, settings)
        original, real = run.original, real or run.config.hardening.real
    else:
        original = open_model(model, model_input=model_input, backbone=backbone, trust=trust)
    is_hardened = original.onnx is not None and original.onnx.metadata.get(MASKING_KEY)
    if is_hardened or (original.has_segmentation and (original.onnx or not paths)):
        raise MSMLError(
            f"{original} is hardened already, or has a segmentation branch. Harden its original."
        )
    check_output(output, original.file)
    check_writable(output)
    record = output.with_name(f"{output.stem}-run") / "output.sha256"
    _check_ours(output, record if paths else None, overwrite)
    if paths:
        run.check_inputs(paths, real, reader)

    sizes, move = crop_sizes(original.facts.model_input), STILL
    if framing:
        reader = replace(reader, align=False)  # Aligning would take their framing from the crops.
        move = measure_framing(framing, reader, sizes)
    photos = read_real_photos(real, reader, sizes) if real else None
    if paths and run.can_repair():
        try:
            trained = run.train(paths, reader, photos)
        except NotImprovedError as error:
            if not _is_onnx(output) or original.has_segmentation:
                raise
            if _leads():
                logger.warning(f"{error} {output} gets the re-aligner alone.")
        else:
            if trained.finished and _leads():
                _check_ours(output, record, overwrite)
                run.export()
                write_file(record, _digest(output))
            parts = ("realigner",) * run.config.hardening.realigner + ("repairs",)
            return HardeningResult(
                output if trained.finished else None,
                parts if trained.finished else (),
                trained.folder,
                run.sheet(trained.steps),
                trained.scores,
                trained.original_scores,
            )
    if not _leads():
        return HardeningResult(output, ("realigner",))
    _check_ours(output, record if paths else None, overwrite)
    return _add_realigner(original, output, move, photos, device)


def _add_realigner(
    original: OpenedModel, output: Path, framing: Move, real: RealPhotos | None, device: str | None
) -> HardeningResult:
    if not _is_onnx(output):
        raise MSMLError(
            f"The re-aligner alone goes into an ONNX file, so name {output.with_suffix('.onnx')}. "
            "MSML's own commands need none: they re-align covered faces for any model."
        )
    warn_of_lost_calibration(original, replace(original.facts, calibration=None))
    switches, result = Switches(), HardeningResult(output, ("realigner",))
    with TemporaryDirectory() as scratch:
        if original.onnx is None:
            from msml.inference.exporting.export import export

            original = open_model(export(original, Path(scratch, "original.onnx")).output)

        @cache
        def hardened(chosen: Switches) -> Recognizer:
            write_around(file := Path(scratch, "hardened.onnx"), original, chosen.realigns, framing)
            return _recognizer(file, device)

        if real is None:
            write_around(file := Path(scratch, "hardened.onnx"), original, framing=framing)
            open_model(file, images=1)  # It has to run.
        else:
            threshold, is_stated = original.facts.threshold, original.facts.threshold_is_stated
            judge = Judge(_recognizer(original, device), hardened, threshold, (), real, is_stated)
            judgement = judge.judge()
            logger.info(closing_tables(judgement, threshold is not None))
            if judgement.faults:
                raise NotImprovedError(
                    f"The original is better than the same with a re-aligner: "
                    f"{' and '.join(judgement.faults)}. Nothing is written, so keep it."
                )
            switches = judgement.switches
            result = replace(result, scores=judgement.hardened, original_scores=judgement.original)
    write_around(output, original, switches.realigns, framing)
    return result


def _recognizer(model: Path | OpenedModel, device: str | None) -> Recognizer:
    return Recognizer.load(model, device=device, exact=True).for_crops()


def _is_onnx(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _check_ours(output: Path, record: Path | None, overwrite: bool) -> None:
    """An instant result may be replaced unasked, and so may the file that this very run wrote."""

    def is_ours(file: Path) -> bool:
        if _is_onnx(file) and read_metadata(file).get(MASKING_KEY) == REALIGNER_ONLY:
            return written_by(file) == "msml-harden"  # And not a calibrated copy.
        return record is not None and _digest(file) == record.read_text()

    check_replaceable(output, is_ours, overwrite)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
