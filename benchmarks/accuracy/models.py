"""The models of the table. All share one recipe's backbone, schedule and occluders."""

from msml.config import Config
from msml.config.model import MaskingConfig, SegmentationConfig

PLAIN = "plain"
AUGMENTED = "augmented"
PUBLISHED = "published"
DISTILLED = "published and distilled"
LITE = "lite"
LONGER = "augmented, for longer"
"""Gets as much training time as the slowest of the others."""

MODELS = (PLAIN, AUGMENTED, LONGER, PUBLISHED, DISTILLED, LITE)


def configure(model: str, lite: Config) -> Config:
    config = lite.model_copy(deep=True)
    config.occlusion.enabled = model != PLAIN
    if model not in (DISTILLED, LITE):
        config.distillation.teacher = "none"
    if model in (PLAIN, AUGMENTED, LONGER):
        config.model.segmentation.enabled = False
    if model in (PUBLISHED, DISTILLED):
        # As narrow and as shallow as the backbone is beside IResNet-18.
        blocks = min(2, *(config.model.blocks or [2]))
        config.model.segmentation = SegmentationConfig(width=config.model.width, blocks=blocks)
        config.model.masking = MaskingConfig()
    return config
