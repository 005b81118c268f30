"""The typed settings of a run, and how they are read."""

from msml.config.model import MaskingConfig, ModelConfig, SegmentationConfig

__all__ = ["MaskingConfig", "ModelConfig", "SegmentationConfig"]
