"""Teaching a trained recogniser to cope with covered faces, and never making it worse."""

from msml.training.tasks.harden.task import Harden, HardenWithLabels

__all__ = ["Harden", "HardenWithLabels"]
