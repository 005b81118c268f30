"""The settings that change when a recipe for new models starts from a trained one."""

import logging
from typing import Any

from msml.config.run import Config

logger = logging.getLogger(__name__)

# A file with its BatchNorm folded in, as most ONNX files are, loses accuracy within a few steps at
# the 0.01 of the published fine-tuning. Adam's steps are larger at the same rate.
_SGD_RATE, _ADAM_RATE = 1e-3, 1e-5
_HIGHEST_USUAL_RATE = 0.05
_UNCHANGED_FEATURES = {
    "model.masking.identity_start": True,
    "model.masking.activation": "tanh",
    "model.masking.combine": "mul",
    "model.masking.skip": True,
    "model.masking.guided": False,
}
_TRAINED_BRANCH = {"train.segmentation_lr": 0.01, "pretraining.length": 0.0}
_RATES = ("train.lr", "train.masking_lr", "train.head_lr")
FINE_TUNING_KEYS = (*_RATES, "train.freeze_batch_norm", *_UNCHANGED_FEATURES, *_TRAINED_BRANCH)


def for_trained_model(config: Config, has_branches: bool) -> Config:
    """`config` with the settings for fine-tuning its `init` model, unless it gives `train.lr`."""
    train = config.train
    if config.needs_init or config.hardening.enabled:
        return config
    if config.is_given("train.lr"):
        if train.lr > _HIGHEST_USUAL_RATE and not (
            train.freeze_backbone or train.fit_lr_to_backbone
        ):
            logger.warning(
                f"train.lr is {train.lr:g}, which suits a new model and may ruin {config.init}. "
                "Leave it out, and the rates are those for a trained model."
            )
        return config
    rate = _SGD_RATE if train.optimizer == "sgd" else _ADAM_RATE
    # The head is new, and sends the backbone noise until it has learnt.
    defaults: dict[str, Any] = dict(zip(_RATES, (rate, 10 * rate, train.lr), strict=True))
    defaults["train.freeze_batch_norm"] = True
    asked = config.flat()
    if has_branches:
        defaults |= _TRAINED_BRANCH
    elif config.model.masking.operator == "published" and all(
        asked[k] == v for k, v in _UNCHANGED_FEATURES.items() if config.is_given(k)
    ):
        defaults |= _UNCHANGED_FEATURES
    suited = config.with_defaults(defaults)
    changes = ", ".join(f"{k}={v}" for k, v in suited.flat().items() if v != asked[k])
    logger.info(f"This config is for a new model. For a trained one, it takes {changes}.")
    return suited
