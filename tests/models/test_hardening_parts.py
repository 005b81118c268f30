import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from msml import MSMLError
from msml.inference.runners.folding import fold_batch_norms
from msml.models import load_model
from msml.models.weights import save_weights
from tests.models.helpers import eager, random_faces, stirred, tiny_network, unit, with_repairs
from tests.models.onnx_helpers import write_like_insightface

BACKBONES = ["iresnet18", "ir18", "mobilefacenet", "lightcnn29", "timm:resnet10t", "onnx"]


@pytest.fixture(scope="module", params=BACKBONES)
def original(request, tmp_path_factory):
    if request.param == "onnx":
        file = tmp_path_factory.mktemp("theirs") / "theirs.onnx"
        return load_model(write_like_insightface(file, tiny_network(segmentation=False))).network
    usual = {"width": 1, "blocks": None} if request.param.startswith("timm") else {}
    return tiny_network(request.param, segmentation=False, input_size=56, **usual)


def test_new_parts_change_no_embedding(original):
    faces = random_faces(2)
    network = with_repairs(original)
    output = eager(network, faces)
    assert unit(output.embedding) == pytest.approx(unit(eager(original, faces).embedding), abs=1e-6)
    side = network.backbone.input.size
    assert output.mask_logits.shape == (2, 2, side, side)


@pytest.mark.parametrize(("log_odds", "changes"), [(-9, False), (9, True)])
def test_trained_repairs_act_only_where_cover_is_found(original, log_odds, changes):
    faces, network = random_faces(2), stirred(with_repairs(original), log_odds)
    found, before = (unit(eager(each, faces).embedding) for each in (network, original))
    assert (abs(found - before).max() > 1e-5) == changes


def test_saving_and_folding_keep_the_results(original, tmp_path):
    faces, network = random_faces(2), stirred(with_repairs(original))
    save_weights(tmp_path / "m.safetensors", network)
    loaded = load_model(tmp_path / "m.safetensors").network
    fold_batch_norms(loaded)
    found, expected = eager(loaded, faces), eager(network, faces)
    assert unit(found.embedding) == pytest.approx(unit(expected.embedding), abs=1e-4)
    assert found.mask_logits.numpy() == pytest.approx(expected.mask_logits.numpy(), abs=1e-3)


def test_places_that_the_backbone_lacks_are_refused():
    with pytest.raises(MSMLError, match=r"places is \[1, 99\].*\[0, 1, 2, 3\]"):
        with_repairs(tiny_network(segmentation=False), places=[1, 99])


@pytest.mark.parametrize(("name", "share"), [("sface", 0.2), ("mobilefacenet", 0.3)])
def test_the_parts_fill_their_share_of_a_real_models_compute(models, name, share):
    def macs(network):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            network(torch.zeros(1, 3, 112, 112))
        return counter.get_total_flops()

    declared = "imagenet" if name == "mobilefacenet" else None
    original = load_model(models / f"{name}.onnx", model_input=declared).network
    added = macs(with_repairs(copy.deepcopy(original))) / macs(original) - 1
    assert 0.8 * share < added <= share
