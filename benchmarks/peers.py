"""The other ways to run an ONNX recogniser, each used as its own documentation shows."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

from msml.models.files.model_input import ModelInput
from msml.models.onnx.graph import read_graph
from msml.models.onnx.ports import read_port

Embed = Callable[[np.ndarray], np.ndarray]
"""From uint8 RGB faces (N, 112, 112, 3) to embeddings of unit length."""


def onnxruntime(file: Path, fed: ModelInput) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    port = session.get_inputs()[0]

    def embed(faces: np.ndarray) -> np.ndarray:
        batches = faces[:, None] if port.shape[0] == 1 else [faces]
        return _unit([session.run(None, {port.name: fed.feed(each)})[0] for each in batches])

    return embed


def opencv(file: Path, fed: ModelInput) -> Embed:
    network = cv2.dnn.readNetFromONNX(str(file))
    takes_one = read_port(read_graph(file)[0].graph.input[0]).shape[0] == 1  # type: ignore[index]

    def forward(faces: np.ndarray) -> np.ndarray:
        network.setInput(fed.feed(faces))
        return network.forward().copy()

    return lambda faces: _unit([*map(forward, faces[:, None] if takes_one else [faces])])


def face_recognizer_sf(file: Path) -> Embed:
    model = cv2.FaceRecognizerSF.create(str(file), "")
    return lambda faces: _unit(
        [model.feature(cv2.cvtColor(face, cv2.COLOR_RGB2BGR)).copy() for face in faces]
    )


def _unit(parts: list[np.ndarray]) -> np.ndarray:
    rows = np.concatenate(parts)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
