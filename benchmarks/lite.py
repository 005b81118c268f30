"""The time that the `lite` design takes for one face, beside its backbone alone."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.networks import settled_network
from benchmarks.timing import Row, at_most, computing, row
from msml import Recognizer
from msml.config import load_config
from msml.inference.exporting.export import export
from msml.models.onnx.session import noise_faces
from msml.models.weights import save_weights


def measure() -> Iterator[Row]:
    changes = {"lite": [], "backbone": ["model.segmentation.enabled=false"]}
    networks = {
        name: settled_network(load_config("lite", each).model) for name, each in changes.items()
    }
    face = noise_faces(1, 112)
    with tempfile.TemporaryDirectory() as folder:
        for name, network in networks.items():
            save_weights(weights := Path(folder, f"{name}.safetensors"), network)
            export(weights, weights.with_suffix(".onnx"))
        for suffix in (".safetensors", ".onnx"):
            calls = {}
            for name in networks:
                file = Path(folder, name + suffix)
                calls[name] = partial(Recognizer.load(file, device="cpu").for_crops().embed, face)
            seconds = computing(calls, 101)
            ratio = seconds["lite"] / seconds["backbone"]
            result = row(
                f"The time of lite{suffix} for one face", "its backbone", ratio, at_most(1.4)
            )
            yield result | {f"{name} ms": 1000 * taken for name, taken in seconds.items()}
