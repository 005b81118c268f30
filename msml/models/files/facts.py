"""What a model's file says of it: input, embedding space, threshold and calibration.

`stamp` writes these facts into ONNX metadata, and `as_header` into a weight file's header.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import msml
from msml.config.section import Section
from msml.errors import MSMLError
from msml.models.files import calibration as calibrations
from msml.models.files.calibration import Calibration
from msml.models.files.model_input import INPUT_KEYS, ModelInput
from msml.provenance import Provenance, parse_provenance

logger = logging.getLogger(__name__)

FORMAT_KEY, FORMAT_VERSION = "msml_format", "1"
"""Marks an ONNX graph that MSML made."""
METADATA_KEY = "msml"
"""Holds a weight file's whole header, since safetensors writes several keys in a random order."""
SPACE_KEY = "embedding_space"
THRESHOLD_KEY = "cosine_threshold"
_STATED_KEY = "threshold_is_stated"
WRITER_KEY = "written_by"
"""The command that wrote the file, and so may replace it unasked."""
_GUESSED_KEY = "guessed_space"
PROVENANCE_KEY = "provenance"
HEADER_KEYS = (
    *(THRESHOLD_KEY, _STATED_KEY, WRITER_KEY, _GUESSED_KEY),
    *(PROVENANCE_KEY, calibrations.METADATA_KEY),
)


@dataclass(frozen=True)
class ModelFacts:
    """What a model is fed, and how its embeddings are to be compared."""

    model_input: ModelInput
    space: str
    """The identifier of its embedding space."""
    threshold: float | None = None
    """The cosine above which two faces count as one person."""
    threshold_is_stated: bool = False
    """Whether a user or the model's maker chose it. Training's is only best on balanced pairs."""
    calibration: Calibration | None = None
    guessed_space: str | None = None
    """The space of `OpenedModel.as_guessed`, for this model or the one that it was made from."""
    provenance: Provenance = field(default_factory=Provenance, compare=False)

    def with_threshold(self, cosine: float) -> "ModelFacts":
        """A user's threshold, in place of the model's own and of its calibration."""
        threshold = check_threshold(cosine)
        return replace(self, threshold=threshold, threshold_is_stated=True, calibration=None)

    def with_calibration(self, calibration: Calibration) -> "ModelFacts":
        if calibration.space not in (None, self.space):
            raise MSMLError(
                "This calibration is of another model, or of this one with another "
                "--model-input. Calibrate this one."
            )
        cosine = calibration.threshold
        return replace(self, threshold=cosine, threshold_is_stated=False, calibration=calibration)

    def moved_to(self, model_input: ModelInput, space: str, file: object) -> "ModelFacts":
        """The facts under another input. What was fitted in another space is dropped."""
        if space == ((self.calibration and self.calibration.space) or self.space):
            return replace(self, model_input=model_input, space=space)
        if self.threshold is not None or self.calibration:
            logger.warning(
                "%s: its %s was fitted to other weights or another input, and is dropped. "
                "Run msml-calibrate for a new one.",
                file,
                "calibration" if self.calibration else "threshold",
            )
        return ModelFacts(model_input, space, provenance=self.provenance)

    def as_header(self, written_by: str | None = None) -> dict[str, Any]:
        """The JSON values that a weight file holds beside its network's description."""
        header: dict[str, Any] = {THRESHOLD_KEY: self.threshold}
        header[PROVENANCE_KEY] = self.provenance.after(written_by).model_dump(mode="json")
        if self.threshold_is_stated:
            header[_STATED_KEY] = True
        if self.guessed_space:
            header[_GUESSED_KEY] = self.guessed_space
        if self.calibration:
            header[calibrations.METADATA_KEY] = self.calibration.model_dump(mode="json")
        return header | ({WRITER_KEY: written_by} if written_by else {})


class Port(Section):
    """An input or output of an ONNX graph."""

    name: str
    type: str
    """NumPy's name for it, such as `float32`."""
    shape: list[int | str | None] | None
    """A free axis has a name, or None. The whole is None where the file gives no shape."""


class Interface(Section):
    """How an ONNX file is called, which a drop-in replacement has to match."""

    input: Port
    outputs: list[Port]
    embedding: str
    """The name of the output that holds the embedding."""
    model_input: ModelInput
    """What the caller feeds, before any scaling that the graph does itself."""


def stamp(model: Any, facts: ModelFacts, written_by: str | None = None) -> None:
    """Write `facts` into an ONNX model's metadata, in place of any that it holds."""
    stale = (*INPUT_KEYS, *HEADER_KEYS)
    entries = {each.key: each.value for each in model.metadata_props if each.key not in stale}
    entries |= {SPACE_KEY: facts.space, "msml_version": msml.__version__}
    entries[PROVENANCE_KEY] = facts.provenance.after(written_by).model_dump_json()
    entries |= facts.model_input.as_metadata()
    entries |= calibrations.calibration_to_metadata(facts.calibration)
    if facts.threshold is not None:
        entries[THRESHOLD_KEY] = repr(facts.threshold)
        entries[_STATED_KEY] = str(facts.threshold_is_stated).lower()
    if facts.guessed_space:
        entries[_GUESSED_KEY] = facts.guessed_space
    if written_by:
        entries[WRITER_KEY] = written_by
    model.ClearField("metadata_props")
    for key, value in entries.items():
        model.metadata_props.add(key=key, value=value)


def facts_in_metadata(metadata: Mapping[str, str], fed: ModelInput, space: str) -> ModelFacts:
    """The facts of an ONNX file. Its threshold is its maker's, unless MSML wrote the file."""
    threshold = check_threshold(metadata.get(THRESHOLD_KEY))
    calibration = calibrations.calibration_from_metadata(metadata)
    is_makers = FORMAT_KEY not in metadata and calibration is None
    is_stated = metadata[_STATED_KEY] == "true" if _STATED_KEY in metadata else is_makers
    is_stated = is_stated and threshold is not None
    guessed, made = metadata.get(_GUESSED_KEY), parse_provenance(metadata.get(PROVENANCE_KEY))
    return ModelFacts(fed, space, threshold, is_stated, calibration, guessed, made)


def facts_in_header(header: Mapping[str, Any], fed: ModelInput, space: str) -> ModelFacts:
    threshold = check_threshold(header.get(THRESHOLD_KEY))
    calibration = calibrations.parse_calibration(header.get(calibrations.METADATA_KEY))
    is_stated = header.get(_STATED_KEY) is True
    guessed, made = header.get(_GUESSED_KEY), provenance_in_header(header)
    return ModelFacts(fed, space, threshold, is_stated, calibration, guessed, made)


def provenance_in_header(header: Mapping[str, Any]) -> Provenance:
    return parse_provenance(json.dumps(header.get(PROVENANCE_KEY, {})))


def check_threshold(threshold: object) -> float | None:
    """`threshold` as a cosine from -1 to 1, or None. Anything else is refused."""
    if threshold is None:
        return None
    try:
        cosine = float(threshold)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise MSMLError(f"The threshold {threshold!r:.40} is not a number.") from None
    if not -1 <= cosine <= 1:
        hint = f" A squared distance of {cosine:g} is a cosine of {1 - cosine / 2:.3f}."
        raise MSMLError(
            f"The threshold is a cosine similarity, from -1 to 1, and {cosine:g} is not one."
            + (hint if 1 < cosine <= 4 else "")
        )
    return cosine


def space_of(origin: str, model_input: ModelInput) -> str:
    """The identifier of a space: the same weights embed otherwise when they are fed otherwise."""
    return hashlib.sha256(f"{origin} {model_input.pixels}".encode()).hexdigest()[:32]


def hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()
