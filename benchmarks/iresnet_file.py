"""An IResNet-50 ONNX file as InsightFace writes them, made from the generated parity weights."""

import runpy
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from msml.models import load_model

_RECIPE = Path(__file__).parent.parent / "tests/fixtures/parity/recipe.py"
_NOT_THE_BACKBONE = ("frb.fm_ops.", "frb.peer.", "frb.decoder.")


class _Plain(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images, lambda _, features: features)


def write_iresnet50(file: Path) -> Path:
    weights = {
        name.removeprefix("frb."): tensor
        for name, tensor in runpy.run_path(str(_RECIPE))["state_dict"]("msml-r50-add").items()
        if name.startswith("frb.") and not name.startswith(_NOT_THE_BACKBONE)
    }
    checkpoint = file.with_suffix(".pth")
    torch.save(weights, checkpoint)
    backbone = load_model(checkpoint).network.backbone
    checkpoint.unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # InsightFace's exporter is deprecated.
        torch.onnx.export(
            _Plain(backbone).eval(),
            (torch.zeros(1, 3, 112, 112),),
            file,
            input_names=["input.1"],
            dynamic_axes={"input.1": {0: "batch"}},
            opset_version=11,
            dynamo=False,
        )
    return file
