"""The models of the table. All share one recipe's backbone, schedule and occluders."""

from msml.config import Config
from msml.config.model import MaskingConfig, SegmentationConfig
from msml.config.run import DistillationConfig, PretrainingConfig

PLAIN = "plain"
AUGMENTED = "augmented"
BRANCHLESS = "augmented and distilled"
"""`lite` less its branches, which shows what those add to its teacher."""
PUBLISHED = "published"
DISTILLED = "published and distilled"
LITE = "lite"
LONGER = "augmented, for longer"
"""Gets as much training time as the slowest other model, with its teacher and pretraining."""

MODELS = (PLAIN, AUGMENTED, LONGER, BRANCHLESS, PUBLISHED, DISTILLED, LITE)
WITH_TEACHER = (BRANCHLESS, DISTILLED, LITE)


def configure(model: str, lite: Config) -> Config:
    config = lite.model_copy(deep=True)
    config.occlusion.enabled = model != PLAIN
    if model not in WITH_TEACHER:
        config.distillation = DistillationConfig(teacher="none")
    if model != LITE:
        config.pretraining = PretrainingConfig()
        config.consensus.offset = 0
        config.model.segmentation = SegmentationConfig(enabled=False)
        config.model.masking = MaskingConfig()
    if model in (PUBLISHED, DISTILLED):
        # As narrow and as shallow as the backbone is beside IResNet-18.
        blocks = min(2, *(config.model.blocks or [2]))
        config.model.segmentation = SegmentationConfig(width=config.model.width, blocks=blocks)
    return config
