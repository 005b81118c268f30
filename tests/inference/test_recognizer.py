import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from msml import MSMLError, Recognizer
from msml.inference.examination import covered_parts, covered_share
from msml.inference.runners.folding import fold_batch_norms
from msml.models.weights import save_weights
from tests.models.helpers import eager, random_faces, tiny_network, unit

FACES = random_faces(9)


@pytest.fixture(scope="module")
def network():
    return tiny_network()


@pytest.fixture(scope="module")
def model(network, tmp_path_factory):
    file = tmp_path_factory.mktemp("run") / "model.safetensors"
    save_weights(file, network, threshold=0.9)
    return Recognizer.load(file.parent, device="cpu")


@pytest.mark.parametrize(("count", "side"), [(9, 112), (1, 112), (101, 32)])
def test_embeddings_match_the_network(model, network, count, side):
    faces = random_faces(count, side)
    found = model.embed(faces)
    assert found.dtype == np.float32
    assert found == pytest.approx(unit(eager(network, faces).embedding), abs=1e-4)


def test_flip_sums_before_normalising(model, network):
    both = eager(network, FACES).embedding + eager(network, FACES[:, :, ::-1]).embedding
    assert model.embed(FACES, flip=True) == pytest.approx(unit(both), abs=1e-4)


def test_lists_may_mix_kinds_and_sizes(model, tmp_path):
    face, small = FACES[0], random_faces(1, 32)
    Image.fromarray(face).save(tmp_path / "face.png")
    doubled = face.repeat(2, 0).repeat(2, 1)
    faces = [face, small[0], tmp_path / "face.png", Image.fromarray(face).convert("RGBA"), doubled]
    large, little = model.embed([face])[0], model.embed(small)[0]
    assert model.embed(faces) == pytest.approx(np.stack([large, little, *[large] * 3]), abs=1e-5)


def test_empty_input(model):
    assert model.embed([]).shape == model.embed(FACES[:0]).shape == (0, 16)
    assert model.segment([]).shape == (0, 32, 32)
    assert model.segment(FACES[:0]).shape == (0, 112, 112)


@pytest.mark.parametrize(
    ("faces", "message"),
    [
        (FACES[0], "single face in a list"),
        ("face.png", "single face in a list"),
        (FACES.transpose(0, 3, 1, 2), r"\(N, H, W, 3\)"),
        (FACES / 255, "uint8"),
        (["absent.png"], "absent.png"),
    ],
)
def test_bad_faces(model, faces, message):
    with pytest.raises(MSMLError, match=message):
        model.embed(faces)


def test_masks_come_at_the_size_of_the_faces(model, network):
    covered = eager(network, FACES).mask_logits.softmax(1)[:, :1]
    expected = torch.nn.functional.interpolate(covered, 112, mode="bilinear")[:, 0].numpy()
    assert np.abs(model.segment(FACES) - expected).max() < 1e-4
    assert model.segment(FACES[:2, :, :96]).shape == (2, 112, 96)
    with pytest.raises(MSMLError, match="one size"):
        model.segment([FACES[0], FACES[1, :50]])


def test_verify(model, network):
    a, b = model.embed(FACES[:2], flip=True)
    result = model.verify(FACES[0], FACES[1])
    assert result.similarity == pytest.approx(a @ b, abs=1e-6)
    assert (result.same, result.threshold) == (False, 0.9)
    shares = (eager(network, FACES[:2]).mask_logits.argmin(1)).float().mean((1, 2))
    assert result.covered == pytest.approx(shares.tolist(), abs=2e-3)
    assert model.verify(FACES[0], FACES[0]).same is True
    assert model.verify(FACES[0], FACES[1], threshold=result.similarity - 0.01).same is True


def test_a_plain_model_without_a_threshold():
    model = Recognizer(tiny_network(segmentation=False))
    result = model.verify(FACES[0], FACES[1])
    assert (result.same, result.threshold, result.covered) == (None, None, None)
    with pytest.raises(MSMLError, match="segmentation branch"):
        model.segment(FACES)


def test_a_squared_distance_is_refused_as_a_threshold(model, network):
    with pytest.raises(MSMLError, match=r"squared distance of 1\.348 is a cosine of 0\.326"):
        model.verify(FACES[0], FACES[1], threshold=1.348)
    with pytest.raises(MSMLError, match="cosine"):
        Recognizer(network, threshold=float("nan"))


def test_a_live_network_is_followed_and_left_alone():
    network = tiny_network().train()
    network.backbone.eval()
    modes = [layer.training for layer in network.modules()]
    state = copy.deepcopy(network.state_dict())
    model = Recognizer(network)
    before = model.embed(FACES)
    assert [layer.training for layer in network.modules()] == modes
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)

    network.backbone.embedding.output_norm.bias.data += 1
    after = model.embed(FACES)
    assert after != pytest.approx(before, abs=1e-2)
    assert after == pytest.approx(unit(eager(network.eval(), FACES).embedding), abs=1e-5)


def test_embeddings_that_are_not_finite_are_never_handed_out():
    network = tiny_network()
    network.backbone.stem[1].running_var[0] = -1
    with pytest.raises(MSMLError, match="NaN"):
        Recognizer(network).embed(FACES)


def test_folding_leaves_only_the_norms_in_front_of_padding():
    network = tiny_network(segmentation=False)
    fold_batch_norms(network)
    left = [name for name, layer in network.named_modules() if "BatchNorm" in type(layer).__name__]
    assert left == [f"backbone.stages.{stage}.0.body.0" for stage in range(4)]


def test_an_absent_device_is_named(tmp_path, network):
    save_weights(tmp_path / "model.safetensors", network)
    with pytest.raises(MSMLError, match=r"no device 'cuda:99'.*cpu"):
        Recognizer.load(tmp_path, device="cuda:99")


@pytest.mark.parametrize("side", [32, 112])
@pytest.mark.parametrize(
    ("top", "bottom", "right", "parts"),
    [
        (0, 0.25, 1, ()),
        (0.375, 0.5625, 1, ("eyes",)),
        (0.375, 0.5625, 0.5, ("eyes",)),
        (0.5625, 1, 1, ("nose", "mouth")),
        (0.75, 1, 1, ("mouth",)),
    ],
)
def test_covered_parts(side, top, bottom, right, parts):
    probability = np.full((side, side), 0.1)
    probability[int(top * side) : int(bottom * side), : int(right * side)] = 0.9
    assert covered_parts(probability) == parts
    assert covered_share(probability) == pytest.approx((bottom - top) * right)


def test_inference_imports_neither_training_nor_extras():
    code = (
        "import sys; from msml import Recognizer; "
        "print(*{'msml.training', 'torch', 'onnx', 'onnxruntime', 'timm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
