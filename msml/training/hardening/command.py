"""Hardening in one call: from a model, and perhaps some faces, to a file that takes its place."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from msml.errors import MSMLError, NotImprovedError
from msml.files import as_paths, check_replaceable, check_writable, write_file
from msml.inference.exporting.around import REALIGNER_ONLY, warn_of_lost_calibration, write_around
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader
from msml.inference.recognizer import Recognizer
from msml.models.files.opened import OpenedModel, check_output, open_model, written_by
from msml.models.hardening.support import has_hardening_parts
from msml.models.onnx.graph import read_metadata
from msml.models.onnx.realigner import STILL, Move
from msml.models.onnx.session import MASKING_KEY
from msml.plugins import needs_full_install
from msml.training.hardening.acceptance import AcceptanceTest, Switches, closing_tables
from msml.training.hardening.real_photos import (
    RealPhotos,
    crop_sizes,
    measure_framing,
    read_real_photos,
)

if TYPE_CHECKING:
    from msml.training.hardening.repairs import RepairRun

logger = logging.getLogger(__name__)

_Scores = Mapping[str, Mapping[str, float | None]]


@dataclass(frozen=True)
class HardeningResult:
    """What `harden` wrote, and how it scored."""

    output: Path | None
    """None after a trial, which stops at `train.max_steps` and is not tested."""
    added: tuple[str, ...]
    """The parts in `output`, of `realigner` and `repairs`."""
    run: Path | None = None
    """The run folder, which is a MODEL too. None unless repairs were trained and kept."""
    sheet: Path | None = None
    """A picture of the masks that the model predicts, beside the true ones."""
    scores: _Scores = field(default_factory=dict)
    """Of `output`, as in `scores["real photos/mask"]["true_accepts"]`. Rates run from 0 to 1."""
    original_scores: _Scores = field(default_factory=dict)
    """The same figures for the original. Both are empty without faces or real photos."""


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
    """Write a replacement for a recogniser that copes with occlusion, in the same embedding space.

    Without `inputs`, the ready-made re-aligner is put in front of `model`, which takes seconds.
    With them, FM operators ("repairs") are trained too, and kept where they beat the re-aligner
    alone. Called again, such a run resumes.

    Args:
        model: The original, as any MODEL. Its weights are not changed.
        inputs: Some thousands of clean faces to train on, as photos or crops, without labels.
        output: The ONNX file to write. With `inputs`, it may be a `.safetensors` file.
        align: Whether or how images are aligned. By default photos are, and crops are not.
        real: A folder per person with clean and really occluded photos, to test the result on.
        framing: A folder of your own clean crops, if those are not on the five-point template.
        around: Add only the re-aligner, even if there are `inputs`.
        minutes: How long to train. The default is 45 on a CPU and 10 on a GPU.
        model_input: What `model` is fed, such as `"unit,bgr"`, if its file does not say.
        backbone: The `module:Class` of a backbone of your own, which may then be imported.
        trust: Each further `module:Class` that `model` may import.
        device: `"cpu"` or `"cuda"`. The default is a GPU if there is one.
        overwrite: Replace an `output` that hardening did not write.
        settings: Changes to the `harden` recipe, as `KEY=VALUE`.

    Raises:
        NotImprovedError: The result would be no better than the original, and is not written.
        MSMLError: The model is hardened already, or an input or the output cannot be used.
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
        return _with_faces(run, paths, reader, real or run.config.hardening.real, device, overwrite)

    original = open_model(model, model_input=model_input, backbone=backbone, trust=trust)
    _refuse_hardened(original)
    _check_output(output, original, overwrite)
    sizes, move = crop_sizes(original.facts.model_input), STILL
    if framing:
        reader = replace(reader, align=False)  # Aligning would take their framing from the crops.
        move = measure_framing(framing, reader, sizes)
    photos = read_real_photos(real, reader, sizes) if real else None
    return _add_realigner(original, output, move, photos, device)


def is_first_process() -> bool:
    """Whether this process writes and prints. Under `torchrun`, the others only train."""
    return os.environ.get("RANK", "0") == "0"


def _with_faces(
    run: "RepairRun",
    paths: list[Path],
    reader: FaceReader,
    real: str | Path | None,
    device: str | None,
    overwrite: bool,
) -> HardeningResult:
    """Train the repairs. Where they cannot be added or gain nothing, add the re-aligner alone."""
    original, output = run.original, run.output
    # Only the repairs in a weight file can be trained further.
    if not (original.onnx is None and original.has_segmentation and original.network().is_hardened):
        _refuse_hardened(original)
    record = run.folder.path / "output.sha256"
    _check_output(output, original, overwrite, record)
    run.check_inputs(paths, real, reader)
    sizes = crop_sizes(original.facts.model_input)
    photos = read_real_photos(real, reader, sizes) if real else None
    trained = None
    try:
        if run.can_repair():
            trained = run.train(paths, reader, photos, is_first_process())
    except NotImprovedError as error:
        if not _is_onnx(output) or original.has_segmentation:
            raise
        if is_first_process():
            logger.warning(f"{error} {output} gets the re-aligner alone.")
    if is_first_process():
        _check_output(output, original, overwrite, record)  # Again, since training takes long.
    if trained is None:
        return _add_realigner(original, output, STILL, photos, device)
    if trained.finished and is_first_process():
        run.export()
        write_file(record, _digest(output))
    parts = ("realigner", "repairs") if run.config.hardening.realigner else ("repairs",)
    return HardeningResult(
        output if trained.finished else None,
        parts if trained.finished else (),
        trained.folder,
        run.sheet(trained.steps),
        trained.scores,
        trained.original_scores,
    )


def _add_realigner(
    original: OpenedModel, output: Path, framing: Move, real: RealPhotos | None, device: str | None
) -> HardeningResult:
    """Write `original` with the re-aligner in front, which is off where it loses on `real`."""
    result = HardeningResult(output, ("realigner",))
    if not is_first_process():
        return result
    if not _is_onnx(output):
        raise MSMLError(
            f"The re-aligner alone goes into an ONNX file, so name {output.with_suffix('.onnx')}. "
            "MSML's own commands need none: they re-align covered faces for any model."
        )
    warn_of_lost_calibration(original, replace(original.facts, calibration=None))
    with TemporaryDirectory() as scratch:
        if original.onnx is None:
            from msml.inference.exporting.export import export

            original = open_model(export(original, Path(scratch, "original.onnx")).output)

        @cache
        def built(switches: Switches) -> Path:
            file = Path(scratch, f"hardened-{'-'.join(switches.realigns)}.onnx")
            write_around(file, original, switches.realigns, framing)
            return file

        if real is None:
            open_model(file := built(Switches()), images=1)  # It has to run.
        else:
            facts, before = original.facts, _recognizer(original, device)
            after = cache(lambda switches: _recognizer(built(switches), device))
            outcome = AcceptanceTest(
                before, after, facts.threshold, (), real, facts.threshold_is_stated
            ).run()
            logger.info(closing_tables(outcome, facts.threshold is not None))
            if outcome.faults:
                raise NotImprovedError(
                    f"The original is better than the same with a re-aligner: "
                    f"{' and '.join(outcome.faults)}. Nothing is written, so keep it."
                )
            file = built(outcome.switches)
            result = replace(result, scores=outcome.hardened, original_scores=outcome.original)
        write_file(output, file.read_bytes())
    return result


def _recognizer(model: Path | OpenedModel, device: str | None) -> Recognizer:
    return Recognizer.load(model, device=device, exact=True).for_crops()


def _is_onnx(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def _refuse_hardened(original: OpenedModel) -> None:
    if has_hardening_parts(original):
        raise MSMLError(
            f"{original} is hardened already, or has a segmentation branch. Harden its original."
        )


def _check_output(
    output: Path, original: OpenedModel, overwrite: bool, record: Path | None = None
) -> None:
    """A file with only the re-aligner may be replaced unasked, and so may the one in `record`."""

    def is_ours(file: Path) -> bool:
        if _is_onnx(file) and read_metadata(file).get(MASKING_KEY) == REALIGNER_ONLY:
            return written_by(file) == "msml-harden"  # And not a calibrated copy.
        return record is not None and _digest(file) == record.read_text()

    check_output(output, original.file)
    check_writable(output)
    check_replaceable(output, is_ours, overwrite)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
