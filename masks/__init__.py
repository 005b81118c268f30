"""Occluders for aligned faces, on NumPy and OpenCV alone.

image, covered = masks.occluder("scarf")(face, np.random.default_rng(0))
"""

from masks.faces import TEMPLATE, Occluder
from masks.registry import KINDS, occluder

__all__ = ["KINDS", "TEMPLATE", "Occluder", "occluder"]
