"""Declaring what a model is fed, and the embedding space that follows."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

from msml import MSMLError, Recognizer
from msml.cli._common import Parser
from msml.cli._flags import add_model_flags, declared_input
from msml.models import load_model
from msml.models.files.model_input import ModelInput, parse_declaration
from msml.models.weights import (
    describe_network,
    embedding_space,
    keep_space,
    rebuild_network,
    save_weights,
)
from tests.models.helpers import harden, random_faces, tiny_network, unit
from tests.models.onnx_helpers import edit, write_graph

FACES = random_faces(2, 32)


@pytest.mark.parametrize(
    ("text", "pixels"),
    [
        (" ImageNet ", "imagenet"),
        ("BGR", "insightface,bgr"),
        ("bgr + unit", "unit,bgr"),
        ("mean=0,std=255", "unit"),
        ("mean = 127.5; std = 1.28e2, bgr", "mean=127.5 std=128,bgr"),
        ("mean=[103.53, 116.28, 123.675] std=(57.375 57.12 58.395) bgr", "imagenet,bgr"),
        ("mean=0 std=1 112x96 nhwc", "raw"),
        ("mean=0,std=1,112x96", "raw"),
    ],
)
def test_declarations(text, pixels):
    fed = ModelInput().declared(parse_declaration(text))
    assert fed.pixels == pixels and fed.width == (96 if "x96" in text else 112)
    assert ModelInput().declared(parse_declaration(pixels)).has_pixels_of(fed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("imagnet", "Did you mean 'imagenet'"),
        ("", "Choose from"),
        ("raw,unit", "twice"),
        ("mean=127.5", "go together"),
        ("mean=1,2 std=3", "one number or three"),
        ("mean=0.5 std=0.5", "by 255"),
        ("unit mean=1 std=2", "either"),
        ("96x112", "HEIGHTxWIDTH"),
    ],
)
def test_bad_declarations(text, message):
    with pytest.raises(MSMLError, match=message):
        parse_declaration(text)


def test_the_flag_can_single_out_one_model(tmp_path):
    parser = Parser()
    add_model_flags(parser)
    flags = [f"--model-input={entry}" for entry in (f"{tmp_path}=mean=1 std=2", "mean=3 std=4")]
    assert declared_input(tmp_path, parser.parse_args(flags)) == "mean=1 std=2"
    assert declared_input("other.onnx", parser.parse_args(flags)) == "mean=3 std=4"
    assert declared_input("other.onnx", parser.parse_args(flags[:1])) is None
    with pytest.raises(MSMLError, match=r"no model at typo\.onnx"):
        declared_input(tmp_path, parser.parse_args(["--model-input", "typo.onnx=raw"]))


@pytest.fixture
def plain(tmp_path):
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node("Flatten", ["c"], ["y"])]
    weights = {"w": np.random.default_rng(0).normal(size=(2, 3, 5, 5))}
    return write_graph(tmp_path / "m.onnx", nodes, weights)


@pytest.mark.parametrize(
    ("metadata", "declared"),
    [
        ({"pixel_mean": "0.5", "pixel_std": "0.5"}, "unit"),
        ({"pixel_std": "255"}, "unit"),
        ({"channel_order": "YUV"}, "rgb"),
        ({"layout": "NHWC"}, "nchw"),
    ],
)
def test_doubtful_metadata_is_refused_until_overruled(plain, metadata, declared):
    edit(plain, plain, metadata=metadata)
    with pytest.raises(MSMLError, match=r"m\.onnx: its (metadata|input)"):
        Recognizer.load(plain)
    assert Recognizer.load(plain, model_input=declared).embedding_size == 2 * 12 * 12


def test_contradicting_the_file_warns_and_leaves_its_space(plain, caplog):
    unnamed = Recognizer.load(plain).space
    metadata = {"pixel_mean": "127.5", "pixel_std": "127.5"}
    assert Recognizer.load(edit(plain, plain, metadata=metadata)).space == unnamed
    edit(plain, plain, metadata=metadata | {"embedding_space": "kept"})
    caplog.clear()
    assert Recognizer.load(plain, model_input="insightface").space == "kept" and not caplog.text
    assert Recognizer.load(plain, model_input="raw").space != "kept"
    assert "indicates 'insightface'" in caplog.text


def test_sizes_and_bytes_limit_what_can_be_declared(plain):
    with pytest.raises(MSMLError, match="fixed at 16x16"):
        Recognizer.load(plain, model_input="112x96")
    edit(plain, plain, shape=["N", 3, "H", "W"])
    assert Recognizer.load(plain, model_input="20x10").embedding_size == 2 * 16 * 6

    def take_bytes(model):
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8

    edit(plain, plain, ("Cast", [], {"to": onnx.TensorProto.FLOAT}), change=take_bytes)
    with pytest.raises(MSMLError, match="uint8"):
        Recognizer.load(plain, model_input="unit")


@pytest.fixture
def saved(tmp_path):
    save_weights(tmp_path / "m.safetensors", tiny_network(segmentation=False))
    return tmp_path / "m.safetensors"


def test_a_declared_input_is_saved(saved):
    network = load_model(saved, model_input="mean=10,20,30 std=100 bgr").network
    images = (FACES[..., ::-1] - np.array([10, 20, 30])).transpose(0, 3, 1, 2) / 100
    with torch.no_grad():
        expected = unit(network(torch.tensor(images, dtype=torch.float32)).embedding)
    save_weights(saved, network)
    assert Recognizer.load(saved, device="cpu").embed(FACES) == pytest.approx(expected, abs=1e-4)


def test_a_space_is_the_same_live_and_saved(saved):
    space = Recognizer.load(saved).space
    assert Recognizer(tiny_network(segmentation=False)).space == space
    assert Recognizer(tiny_network("mobilefacenet", False)).space != space


@pytest.mark.parametrize("is_hardening", [True, False])
def test_only_hardening_keeps_a_space_through_training(saved, is_hardening):
    original = load_model(saved).network
    space = embedding_space(original)
    if is_hardening:
        keep_space(original)
    network = harden(copy.deepcopy(original))
    assert embedding_space(network) == space
    with torch.no_grad():
        next(network.backbone.parameters()).mul_(1.01)
    save_weights(saved, rebuild_network(describe_network(network), network.state_dict()))
    assert (Recognizer.load(saved).space == space) == is_hardening


def test_embeddings_at_their_own_length(saved):
    network = load_model(saved).network
    with torch.no_grad():
        expected = network(network.preprocess(torch.from_numpy(FACES))).embedding.numpy()
    assert Recognizer(network).embed(FACES, normalize=False) == pytest.approx(expected, abs=1e-4)


def test_a_path_is_no_network(saved):
    with pytest.raises(MSMLError, match=r"Recognizer\.load"):
        Recognizer(str(saved))
