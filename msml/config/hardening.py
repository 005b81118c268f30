"""The settings of hardening."""

from pydantic import Field, NonNegativeFloat

from msml.config.section import Section


class HardeningConfig(Section):
    enabled: bool = False
    """Harden the `--init` model: judge on held-out faces, and hand over only a better model."""
    covers: int = Field(default=4, ge=1, le=16)
    """Covered copies of each face in a batch, which share one pass of the original."""
    neighbour_weight: NonNegativeFloat = 0.3
    """Weight of the term that keeps a covered face's similarities to other, bare faces."""
    stranger_weight: NonNegativeFloat = 0.6
    """Weight of the term that keeps covered strangers apart."""
