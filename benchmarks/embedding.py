"""Embedding speed of the `ms1m` model: our paths beside eager PyTorch, at batch 1 and 64.

python -m benchmarks.embedding [--device cuda]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.networks import settled_network
from benchmarks.timing import at_least, computing, report, side_by_side
from msml import Recognizer
from msml.config import load_config
from msml.inference.exporting.export import export
from msml.inference.runners.base import export_size
from msml.models import Network
from msml.models.onnx.session import noise_faces
from msml.models.weights import save_weights

TARGET = at_least(1.5)
LEAST_COSINE = 0.999
EAGER = "eager PyTorch"


def measure(device: str) -> list[dict[str, Any]]:
    """A row for each path and batch size. The target applies to the fastest path alone."""
    network = settled_network(load_config("ms1m", []).model).to(device)
    paths = _our_paths(network, device) | {EAGER: partial(_embed_eagerly, network, device)}
    rows = []
    for batch in (1, 64):
        faces = noise_faces(batch, export_size(network.backbone.input.size))
        calls = {name: partial(embed, faces) for name, embed in paths.items()}
        results = {name: call() for name, call in calls.items()}
        seconds = (
            computing(calls, 41 if batch == 1 else 3)
            if device == "cpu"
            else side_by_side(calls, 41)
        )
        eager = seconds.pop(EAGER)
        for name, taken in seconds.items():
            cosine = float((results[name] * results[EAGER]).sum(1).min())
            if not cosine >= LEAST_COSINE:
                raise RuntimeError(f"{name} has a cosine of only {cosine} with {EAGER}")
            rows.append(
                {
                    "work": f"Embedding at batch {batch}, {name}",
                    "beside": EAGER,
                    "ratio": eager / taken,
                    "target": TARGET if taken == min(seconds.values()) else None,
                    "faces_per_second": batch / taken,
                    "cosine": cosine,
                }
            )
    return rows


def _embed_eagerly(network: Network, device: str, faces: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        images = network.preprocess(torch.from_numpy(faces).to(device)).contiguous()
        return nn.functional.normalize(network(images).embedding).cpu().numpy()


def _our_paths(network: Network, device: str) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    with tempfile.TemporaryDirectory() as folder:
        files = {"weight file": Path(folder, "model.safetensors")}
        save_weights(files["weight file"], network)
        if device == "cpu" and find_spec("onnxruntime"):
            files["ONNX file"] = Path(folder, "model.onnx")
            export(files["weight file"], files["ONNX file"])
        return {
            name: Recognizer.load(file, device=device).for_crops().embed
            for name, file in files.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    report(measure(parser.parse_args().device))


if __name__ == "__main__":
    main()
