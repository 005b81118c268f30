"""Tiny transformers, and their files as PyTorch writes them."""

import warnings

import timm
import torch


def stirred_timm(name, **settings):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=16, **settings).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def vit(**settings):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return stirred_timm("vit_tiny_patch16_224", **shape | settings)


def write_with_pytorch(file, model, side=32, batch=None, opset=17, dynamo=False):
    free = {"dynamic_axes": {"x": {0: "n"}}}
    if dynamo:  # It puts the weights in a file beside the graph.
        free = {"dynamic_shapes": ({0: torch.export.Dim("n", max=999)},), "verbose": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = torch.zeros(batch or 2, 3, side, side)
        options = {"input_names": ["x"], "opset_version": opset, "dynamo": dynamo}
        torch.onnx.export(model.eval(), (example,), file, **options, **{} if batch else free)
    return file
