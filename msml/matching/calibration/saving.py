"""Writing a model with its calibration."""

from collections.abc import Sequence
from pathlib import Path

from msml.errors import MSMLError
from msml.files import check_replaceable, check_writable
from msml.models.files.calibration import Calibration
from msml.models.files.opening import Model, OpenedModel, open_model, written_by

_WRITER = "msml-calibrate"


def check_output(
    model: OpenedModel,
    output: str | Path,
    overwrite: bool = False,
    backbone: str | None = None,
    trust: Sequence[str] = (),
) -> None:
    """Fail now, and not after calibrating, where `save_calibrated` would."""
    if Path(output).suffix.lower() != model.copy_suffix:
        raise MSMLError(
            f"Cannot write {output}: calibrating {model} gives a {model.copy_suffix} file, so end "
            "the name with that. msml-export converts it afterwards, and keeps the calibration."
        )

    def is_calibrated_copy(path: Path) -> bool:
        other = open_model(path, backbone=backbone, trust=trust)
        return (
            other.facts.calibration is not None
            and written_by(path) in (_WRITER, None)
            and other.has_segmentation == model.has_segmentation
            and other.facts.space == model.fed(other.facts.model_input).facts.space
        )

    check_replaceable(output, is_calibrated_copy, overwrite)
    check_writable(output)


def save_calibrated(
    model: Model,
    output: str | Path,
    calibration: Calibration,
    *,
    backbone: str | None = None,
    trust: Sequence[str] = (),
    model_input: str | None = None,
    overwrite: bool = False,
) -> None:
    """Copy `model` with `calibration`. Of an ONNX file, only the metadata changes.

    Without `overwrite`, it replaces nothing but a calibrated copy of the same model.
    """
    opened = open_model(model, backbone=backbone, trust=trust, model_input=model_input)
    facts = opened.facts.with_calibration(calibration)
    check_output(opened, output, overwrite, backbone, trust)
    opened.save(output, facts, _WRITER)
