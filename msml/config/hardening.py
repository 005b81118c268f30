"""The settings of hardening."""

from pydantic import Field, NonNegativeFloat

from msml.config.section import Section


class HardeningConfig(Section):
    enabled: bool = False
    """Harden the `--init` model: judge on held-out faces, and hand over only a better model."""
    realigner_share: float = Field(default=0, ge=0, le=0.9)
    """The share of the time that first trains a re-aligner. 0 adds none."""
    around: bool = False
    """Add only the re-aligner, and leave an ONNX graph untouched."""
    real: str | None = None
    """A folder per person, with real covered photos to be judged on."""
    covers: int = Field(default=4, ge=1, le=16)
    """Covered copies of each face in a batch, which share one pass of the original."""
    neighbour_weight: NonNegativeFloat = 0.3
    """Weight of the term that keeps a covered face's similarities to other, bare faces."""
    stranger_weight: NonNegativeFloat = 0.6
    """Weight of the term that keeps covered strangers apart."""
