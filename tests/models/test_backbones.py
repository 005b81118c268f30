import copy

import pytest
import torch

from msml import MSMLError, Recognizer
from msml.config import ModelConfig
from msml.models import Network
from msml.models.backbones import build_backbone
from msml.models.weights import save_weights
from tests.models.helpers import (
    eager,
    random_faces,
    tiny_config,
    tiny_network,
    training_output,
    unit,
)

PLUGIN = "tests.models.plugin_backbone:Plain"
BUILT_IN = ["iresnet18", "lightcnn29", "mobilefacenet"]
# A plain CNN, an EfficientNet, a ConvNeXt, tokens in rows and maps with channels last.
TIMM = ["test_resnet", "test_efficientnet", "test_convnext", "test_vit", "test_mambaout"]


def network_for(name, segmentation=True):
    if name.startswith("timm:"):
        return tiny_network(name, segmentation, width=1, blocks=None, input_size=64)
    return tiny_network(name, segmentation)


@pytest.mark.parametrize("segmentation", [False, True])
@pytest.mark.parametrize("name", [*BUILT_IN, PLUGIN, *(f"timm:{name}" for name in TIMM)])
def test_trains_every_parameter_and_survives_a_file(name, segmentation, tmp_path):
    network, faces = network_for(name, segmentation), random_faces(3)
    trained = copy.deepcopy(network)
    output = training_output(trained, faces)
    (output.embedding[0].sum() + (output.mask_logits.sum() if segmentation else 0)).backward()
    assert [n for n, p in trained.named_parameters() if p.requires_grad and p.grad is None] == []
    assert all(parameter.grad is None for parameter in network.parameters())
    assert [stage.shape[1] for stage in output.stages] == network.backbone.stage_channels

    save_weights(tmp_path / "m.safetensors", network)
    loaded = Recognizer.load(tmp_path / "m.safetensors", device="cpu", backbone=PLUGIN)
    assert loaded.embed(faces) == pytest.approx(unit(eager(network, faces).embedding), abs=1e-4)


@pytest.mark.parametrize("name", TIMM)
def test_a_correction_reaches_the_next_timm_stage(name):
    backbone, images = network_for(f"timm:{name}", False).backbone, torch.randn(2, 3, 64, 64)

    def outputs(changed):
        seen = []

        def after_stage(index, features):
            seen.append(features)
            return features.flip(1) if index == changed else features

        embedding = backbone(images, after_stage)
        return [*seen, embedding]

    plain = outputs(None)
    for stage in range(len(backbone.stage_channels)):
        changed = outputs(stage)
        assert torch.equal(changed[stage], plain[stage])
        assert not torch.allclose(changed[stage + 1], plain[stage + 1], atol=1e-4)


def test_pretrained_timm_features_are_timms_own(required, monkeypatch):
    import timm

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    try:
        original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        required(False, f"cannot download timm/resnet18.a1_in1k: {error}")
    config = ModelConfig(
        backbone="timm:resnet18.a1_in1k", pretrained=True, segmentation={"enabled": False}
    )
    faces = random_faces(1)
    scaled = (faces / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    expected = original.forward_features(torch.from_numpy(scaled).float().permute(0, 3, 1, 2))
    torch.testing.assert_close(
        eager(Network(config).eval(), faces).stages[-1], expected, atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "shapes", "size"),
    [
        ("lightcnn29", [(48, 64), (96, 32), (192, 16), (128, 8)], 256),
        ("mobilefacenet", [(128, 56), (128, 28), (256, 14), (256, 7)], 512),
    ],
)
def test_usual_shapes(name, shapes, size):
    network = Network(ModelConfig(backbone=name, segmentation={"enabled": False})).eval()
    output = eager(network, random_faces(1))
    assert [stage.shape[1:3] for stage in output.stages] == shapes
    assert output.embedding.shape == (1, size)


@pytest.mark.parametrize("name", ["lightcnn29", "mobilefacenet"])
def test_settings_are_honoured(name):
    network = tiny_network(name, input_size=50, embedding_size=10, dropout=0.5)
    output = eager(network, random_faces(4))
    assert [stage.shape[-1] for stage in output.stages] == [25, 13, 7, 4]
    assert output.embedding.shape == (4, 10)
    network.train()
    assert not torch.equal(*(eager(network, random_faces(4)).embedding for _ in range(2)))

    def size(**settings):
        return sum(p.numel() for p in build_backbone(tiny_config(name, **settings)).parameters())

    assert size(width=0.25) > size()
    for stage in range(4):
        assert size(blocks=[1 + (index == stage) for index in range(4)]) > size()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "lightcnn"}, "Did you mean 'lightcnn29'"),
        ({"backbone": "timm:no_such_net"}, "no_such_net.*list_models"),
        ({"backbone": "timm:resnet18", "width": 0.5}, "model.width"),
        ({"backbone": "onnx"}, "--init"),
        ({"backbone": "pathlib:Path"}, "must subclass"),
        ({"backbone": "tests.models.plugin_backbone:Incomplete"}, "stage_channels"),
    ],
)
def test_bad_backbones_are_explained(settings, message):
    with pytest.raises(MSMLError, match=message):
        build_backbone(ModelConfig(**settings))
