"""Any timm model with feature maps, as `timm:NAME`."""

import math
import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from msml.config import ModelConfig
from msml.errors import MSMLError
from msml.models.backbones.base import AfterStage, Backbone
from msml.models.layers import EmbeddingLayer
from msml.models.preprocessing import InputSpec
from msml.plugins import require_extra

# timm's models share no way to run one stage at a time, so hooks swap each stage's output.
# They find the current call's `after_stage` here, which keeps threads and deep copies apart.
_call = threading.local()


class TimmBackbone(Backbone):
    """A timm model whose last four feature maps are the stages, under IResNet's embedding layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.width != 1 or config.blocks is not None:
            raise MSMLError(
                f"model.width and model.blocks do not apply to {config.backbone}. "
                "Set them to 1 and null, and choose a timm model of the size you want."
            )
        self.features, self.input = _create(config)
        self.embedding_size = config.embedding_size or 512
        try:
            ends = self.features.feature_info.get_dicts()[-4:]
            for index, end in enumerate(ends):
                hook = partial(_swap_output, index, end["num_chs"])
                _find_layer(self.features, end["module"]).register_forward_hook(hook)
            self.stage_channels = [end["num_chs"] for end in ends]
            side = self._freeze_unused()
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise MSMLError(
                f"{config.backbone} gives no usable feature maps at a side of {self.input.size} "
                f"({error}). Try another model.input_size, or another model."
            ) from error
        self.embedding = EmbeddingLayer(
            self.stage_channels[-1], side, self.embedding_size, config.dropout
        )

    def forward(self, images: Tensor, after_stage: AfterStage) -> Tensor:
        return self.embedding(self._stage_outputs(images, after_stage)[-1])

    def _stage_outputs(self, images: Tensor, after_stage: AfterStage) -> list[Tensor]:
        outputs = []

        def record(index: int, features: Tensor) -> Tensor:
            outputs.append(after_stage(index, features))
            return outputs[-1]

        _call.after_stage = record
        try:
            self.features(images)
        finally:
            _call.after_stage = None
        return outputs

    def _freeze_unused(self) -> int:
        """Freeze what plays no part in the last map, as DDP requires, and give that map's side."""
        self.eval()
        with torch.enable_grad():
            images = torch.zeros(1, self.input.channels, self.input.size, self.input.size)
            outputs = self._stage_outputs(images, lambda _, features: features)
        self.train()
        if len(outputs) != len(self.stage_channels):
            raise ValueError("its stages do not each run once")
        used = _parameters_behind(outputs[-1])
        for parameter in self.parameters():
            parameter.requires_grad_(parameter in used)
        return outputs[-1].shape[-1]


def _create(config: ModelConfig) -> tuple[Any, InputSpec]:
    timm = require_extra("timm", "timm")
    name = config.backbone.removeprefix("timm:")
    try:
        usual = timm.models.get_pretrained_cfg(name)
        size, settings = config.input_size or 112, {}
        if usual is not None and usual.fixed_input_size:
            size = config.input_size or usual.input_size[-1]
            settings = {"img_size": size}
        create = partial(timm.create_model, name, config.pretrained, features_only=True, **settings)
        model = create()
        available = len(model.feature_info.info)
        if len(model.feature_info) < 4 <= available:  # Transformers offer three unless asked.
            model = create(out_indices=tuple(range(available - 4, available)))
    except Exception as error:  # timm and the hub raise many types.
        way_out = "`timm.list_models()` gives the names"
        if config.pretrained:
            way_out += ", and model.pretrained needs a connection to huggingface.co"
        raise MSMLError(f"Cannot build {config.backbone}: {error}. {way_out}.") from error
    mean, std = (tuple(255 * x for x in model.pretrained_cfg[key]) for key in ("mean", "std"))
    return model, InputSpec(size, mean, std)


def _find_layer(features: nn.Module, name: str) -> nn.Module:
    # timm's feature wrappers flatten or nest the names that its `feature_info` gives.
    layers = dict(features.named_modules())
    for candidate in (name, name.replace(".", "_", 1), f"model.{name}", f"body.{name}"):
        if candidate in layers:
            return layers[candidate]
    raise ValueError(f"it has no layer '{name}'")


def _swap_output(index: int, channels: int, layer: nn.Module, inputs: Any, output: Any) -> Tensor:
    """Show `after_stage` the output as (N, C, H, W), and hand its answer on in the same layout."""
    if not isinstance(output, Tensor):
        raise ValueError("a stage gives several tensors")
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        special, patches = output[:, : -(side**2)], output[:, -(side**2) :]
        maps = _call.after_stage(index, patches.transpose(1, 2).unflatten(2, (side, side)))
        return torch.cat([special, maps.flatten(2).transpose(1, 2)], 1)
    if output.shape[1] == channels and output.shape[2] == output.shape[3]:
        return _call.after_stage(index, output)
    return _call.after_stage(index, output.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _parameters_behind(result: Tensor) -> set[Tensor]:
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            waiting.extend(earlier for earlier, _ in step.next_functions)
    return {step.variable for step in seen if hasattr(step, "variable")}
