"""A re-aligner in front of a graph that is not rebuilt."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import masks
from msml import harden
from msml.assets import faces_of_nobody
from msml.models.files.opened import open_model
from msml.models.hardening.layers import Warp
from msml.models.hardening.realigner import Realigner, raw_pixels
from msml.models.hardening.support import hardening_support
from msml.training.hardening.samples import misplaced
from tests.inference.test_drop_in import ports
from tests.matching.toys import CALIBRATION
from tests.models.helpers import random_faces, unit

WEIGHT = np.random.default_rng(0).normal(size=(4, 3, 24, 24)).astype(np.float32)


def write_original(file):
    """Narrow BGR bytes, channels last, two at a time, at an early opset, with a second output."""
    nodes = [
        helper.make_node("Cast", ["in"], ["float"], "Sub_0", to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["float"], ["first"], "Mul_1", perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["first", "weight"], ["map"], strides=[24, 24]),
        helper.make_node("LRN", ["map"], ["odd"], size=3, alpha=1e-9),
        helper.make_node("Flatten", ["odd"], ["out"]),
        helper.make_node("ReduceMax", ["out"], ["quality"], axes=[1]),
    ]
    shapes = {"out": [2, 64], "quality": [2, 1]}
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("in", TensorProto.UINT8, [2, 112, 96, 3])],
        [helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items()],
        [numpy_helper.from_array(WEIGHT, "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)], ir_version=4)
    helper.set_model_props(model, {"channel_order": "BGR", "licence": "theirs"})
    onnx.save(model, file)


def test_a_warp_shows_what_lies_where_the_move_takes_each_point():
    image, (a, b, x, y) = random_faces(1, 32)[0].astype(np.float32), (0.9, 0.2, 0.1, -0.05)
    turn = np.array([[a, -b], [b, a]])
    matrix = np.column_stack([turn, 16 * np.array([x, y]) + 15.5 - turn @ [15.5, 15.5]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    expected = cv2.warpAffine(image, matrix, (32, 32), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    found = Warp(32)(torch.from_numpy(image).permute(2, 0, 1)[None], torch.tensor([[a, b, x, y]]))
    # OpenCV 4 places pixels to a 32nd of their width.
    assert found[0].permute(1, 2, 0).numpy() == pytest.approx(expected, abs=6)


def test_the_original_gets_the_realigned_faces(tmp_path, caplog):
    source, output = tmp_path / "theirs.onnx", tmp_path / "out.onnx"
    write_original(source)
    (plain := open_model(source)).save(source, plain.facts.with_calibration(CALIBRATION))
    realigner = Realigner(raw_pixels(112)).take_ready_made()
    harden(source, output=output)

    def embed(file, narrow):
        feed = {"in": narrow[..., ::-1].copy()}
        return unit(onnxruntime.InferenceSession(file).run(["out"], feed)[0])

    rng, mask = np.random.default_rng(0), masks.occluder("worn_mask")
    faces = [misplaced(mask(face, rng)[0], (1, 0.15, 0.05, 0.05)) for face in faces_of_nobody()[:2]]
    faces = np.stack(faces)[:, :, 8:104]
    faces[:, :, [0, 1, -2, -1]] = 90  # Each leaves its own outermost columns unsharpened.
    square = torch.from_numpy(np.pad(faces, [(0, 0), (0, 0), (8, 8), (0, 0)], "edge")).float()
    moved = realigner(square.permute(0, 3, 1, 2)).images.permute(0, 2, 3, 1)[:, :, 8:104]
    expected = embed(source, moved.clamp(0, 255).round().byte().numpy())
    assert embed(output, faces) == pytest.approx(expected, abs=5e-4)
    assert abs(embed(source, faces) - expected).max() > 1e-2

    written, hardened = onnx.load(output), open_model(output)
    onnx.checker.check_model(written, full_check=True)
    assert ports(output) == ports(source) and hardened.onnx.metadata["licence"] == "theirs"
    assert [node.op_type for node in written.graph.node[-6:]] == [
        node.op_type for node in onnx.load(source).graph.node
    ]
    assert [node.name[:3] for node in written.graph.node[:2]] == ["Sub", "Mul"]
    assert (hardened.facts.space, hardened.facts.threshold) == (plain.facts.space, 0.4)
    assert hardened.facts.calibration is None and "msml-calibrate" in caplog.text
    assert hardening_support(hardened).kind is None
