"""The settings of hardening."""

from typing import Any

from pydantic import Field, NonNegativeFloat, model_validator

from msml.config.section import Section


class HardeningConfig(Section):
    retired = ("around",)

    enabled: bool = False
    """Harden the `--init` model: judge on held-out faces, and hand over only a better model."""
    realigner: bool = False
    """Put the ready-made re-aligner in front, and train the repairs behind it."""
    real: str | None = None
    """A folder per person, with real covered photos to be judged on."""
    covers: int = Field(default=4, ge=1, le=16)
    """Covered copies of each face in a batch, which share one pass of the original."""
    neighbour_weight: NonNegativeFloat = 0.3
    """Weight of the term that keeps a covered face's similarities to other, bare faces."""
    stranger_weight: NonNegativeFloat = 0.6
    """Weight of the term that keeps covered strangers apart."""

    @model_validator(mode="before")
    @classmethod
    def _from_stored_runs(cls, values: Any) -> Any:
        """Runs once trained their own re-aligner, for a share of their time."""
        if isinstance(values, dict) and "realigner_share" in values:
            values = dict(values)
            values["realigner"] = bool(values.pop("realigner_share"))
        return values
