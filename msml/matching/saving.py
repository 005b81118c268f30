"""Writing a model with its calibration."""

from pathlib import Path

from msml.errors import MSMLError
from msml.files import check_writable, write_file
from msml.models.files.calibration import Calibration, calibration_to_metadata
from msml.models.files.formats import file_format, find_model_file
from msml.models.loading import load_model, open_onnx
from msml.models.onnx.session import SPACE_KEY
from msml.models.spaces import embedding_space
from msml.models.weights import save_weights
from msml.plugins import require_extra


def check_output(model: str | Path, output: str | Path) -> None:
    """Fail now, and not after calibrating, where `save_calibrated` would."""
    file, suffix = find_model_file(model), Path(output).suffix.lower()
    wanted = ".onnx" if file_format(file) == "onnx" else ".safetensors"
    if suffix != wanted:
        raise MSMLError(
            f"Cannot write {output}: calibrating {file} gives a {wanted} file, so end the name "
            "with that. msml-export converts it afterwards, and keeps the calibration."
        )
    check_writable(output)


def save_calibrated(
    model: str | Path,
    output: str | Path,
    calibration: Calibration,
    *,
    backbone: str | None = None,
    model_input: str | None = None,
) -> None:
    """Copy `model` with `calibration`. Of an ONNX file, only the metadata changes."""
    check_output(model, output)
    file = find_model_file(model)
    if file_format(file) != "onnx":
        network = load_model(file, backbone=backbone, model_input=model_input).network
        _check_space(calibration, embedding_space(network), file)
        save_weights(output, network, calibration=calibration)
        return
    onnx, original = require_extra("onnx", "onnx"), open_onnx(file, model_input=model_input)
    _check_space(calibration, original.space, file)
    added = {SPACE_KEY: original.space} | calibration_to_metadata(calibration)
    copy = onnx.load(file, format="protobuf")
    onnx.helper.set_model_props(
        copy, original.metadata | original.model_input.as_metadata() | added
    )
    write_file(output, copy.SerializeToString())


def _check_space(calibration: Calibration, space: str, file: Path) -> None:
    if calibration.space not in (None, space):
        raise MSMLError(f"This calibration is of another model than {file}. Calibrate that one.")
