"""The opened model: its facts, how they are stored, and the files that are refused or mended."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors
import torch
from onnx.helper import make_node

from msml import MSMLError, Recognizer
from msml.cli import inspect
from msml.inference.runners import onnx as onnx_runner
from msml.inference.runners.cuda import without_tf32
from msml.models import describe_model, load_model, save_weights
from msml.models.files.calibration import Calibration
from msml.models.files.opened import open_model, written_by
from tests.models.helpers import random_faces, tiny_network
from tests.models.onnx_helpers import edit, linear_recogniser, write_graph

FACES = random_faces(3, 16)
IMAGES = (FACES.transpose(0, 3, 1, 2).astype(np.float32) - 127.5) / 127.5


@pytest.fixture
def graph(tmp_path):
    return linear_recogniser(tmp_path / "m.onnx", 64)


@pytest.fixture(params=["onnx", "safetensors"])
def either(request, graph):
    if request.param == "onnx":
        return graph
    save_weights(graph.with_suffix(".safetensors"), tiny_network(segmentation=False))
    return graph.with_suffix(".safetensors")


def calibration_for(model):
    rates = {"far": 0.001, "far_under_cover": 0.1, "threshold_under_cover": 0.6}
    return Calibration(people=9, space=model.facts.space, threshold=0.4, **rates)


def own_length(file, **options):
    return Recognizer.load(file, device="cpu", **options).embed(FACES, normalize=False)


@pytest.mark.parametrize("fitted", ["threshold", "calibration"])
def test_a_copy_keeps_its_facts_until_it_is_fed_otherwise(either, fitted, caplog):
    model, copy = open_model(either, model_input="unit"), either.with_stem("copy")
    facts = model.facts.with_threshold(0.3)
    if fitted == "calibration":
        facts = facts.with_calibration(calibration_for(model))
    model.save(copy, facts)
    for declared in (None, "unit"):
        found = open_model(copy, model_input=declared).facts
        assert found.model_input.pixels == "unit" and found.space == facts.space
        assert found.as_header() == facts.as_header()
    assert "dropped" not in caplog.text
    other = open_model(copy, model_input="raw").facts
    assert (other.threshold, other.calibration) == (None, None) and other.space != facts.space
    assert f"its {fitted} was fitted to" in caplog.text
    with pytest.raises(MSMLError, match="another model"):
        other.with_calibration(calibration_for(model))


def test_a_file_names_only_its_last_writer(either):
    first, second = either.with_stem("first"), either.with_stem("second")
    model = open_model(either)
    model.save(first, model.facts, "msml-export")
    open_model(first).save(second, model.facts)
    assert list(map(written_by, (either, first, second))) == [None, "msml-export", None]
    first.write_bytes(first.read_bytes()[:40])
    assert written_by(first) is None


def test_only_a_makers_or_a_users_threshold_is_stated(graph, tmp_path):
    edit(graph, graph, metadata={"cosine_threshold": "0.363"})
    makers = open_model(graph, model_input="unit").facts
    assert (makers.threshold, makers.threshold_is_stated) == (0.363, True)
    edit(graph, graph, metadata={"cosine_threshold": "0.363", "msml_format": "1"})
    save_weights(tmp_path / "m.safetensors", tiny_network(segmentation=False), threshold=0.363)
    for trained in map(open_model, (graph, tmp_path / "m.safetensors")):
        trained.save(copy := tmp_path / f"copy{trained.copy_suffix}", trained.facts)
        facts = open_model(copy).facts
        assert (facts.threshold, facts.threshold_is_stated) == (0.363, False)


def test_what_is_made_of_an_assumed_input_still_says_assumed(tmp_path):
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node("Flatten", ["c"], ["y"])]
    graph = write_graph(tmp_path / "m.onnx", nodes, {"w": np.ones((2, 3, 5, 5))})
    model = open_model(graph)
    model.save(tmp_path / "copy.onnx", model.facts.with_calibration(calibration_for(model)))
    save_weights(tmp_path / "copy.safetensors", load_model(graph).network)
    for name in ("copy.onnx", "copy.safetensors"):
        described = describe_model(tmp_path / name)
        assert (described["scaling_source"], described["channel_order_source"]) == ("assumed",) * 2
    assert onnx.load(tmp_path / "copy.onnx").graph == onnx.load(graph).graph
    with safetensors.safe_open(tmp_path / "copy.safetensors", "np") as file:
        assert json.loads(file.metadata()["msml"])["format_version"] == 4


def test_files_whose_weights_lie_in_a_branch_have_spaces_of_their_own(tmp_path):
    spaces = set()
    for seed in range(2):
        weights = np.random.default_rng(seed).normal(size=(768, 64)).astype(np.float32)
        branch = onnx.helper.make_graph(
            [make_node("Flatten", ["x"], ["row"]), make_node("MatMul", ["row", "w"], ["out"])],
            "branch",
            [],
            [onnx.helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, None)],
            [onnx.numpy_helper.from_array(weights, "w")],
        )
        nodes = [make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)]
        file = write_graph(tmp_path / "m.onnx", nodes, {"yes": np.array(True)})
        spaces.add(open_model(file).facts.space)
    assert len(spaces) == 2


def test_an_opened_model_needs_its_file_no_more(either):
    expected, model = own_length(either), open_model(either)
    either.unlink()
    for _ in range(2):  # A runner takes over its network, and must not spoil the record's.
        assert own_length(model) == pytest.approx(expected, abs=1e-6)
    assert describe_model(model)["embedding_size"] == expected.shape[1]


def test_each_image_can_be_scaled_by_its_own_mean_and_spread(graph, tmp_path):
    images = np.stack([(face - face.mean()) / face.std() for face in IMAGES])
    expected = onnxruntime.InferenceSession(graph).run(None, {"x": images})[0]
    model = open_model(graph, model_input="per-image")
    model.save(tmp_path / "copy.onnx", model.facts)
    assert own_length(tmp_path / "copy.onnx") == pytest.approx(expected, abs=1e-4)
    assert model.facts.space != open_model(graph, model_input="raw").facts.space
    flat = np.full((1, 16, 16, 3), 9, np.uint8)
    assert not model.facts.model_input.feed(flat).any()


@pytest.mark.parametrize(
    ("lengths", "after", "output"),
    [
        ((64, 978), [], "y"),
        ((128, 40), [], "y"),
        ((128, 1024), [], "y"),
        ((64, 64), ["Softmax"], "embedding"),
        ((100,), [], "logits"),
    ],
)
def test_scores_for_the_training_people_are_no_embedding(tmp_path, lengths, after, output):
    file = linear_recogniser(tmp_path / "m.onnx", *lengths, after=after, output=output)
    inner = f"v{len(lengths) - 1}"
    with pytest.raises(MSMLError, match=rf"scores for the people.*\['x'\], \['{inner}'\]"):
        open_model(file)


@pytest.mark.parametrize(
    ("lengths", "output"), [((115, 512), "y"), ((128, 512), "y"), ((64, 978), "embedding")]
)
def test_an_embedding_may_come_from_two_linear_layers(tmp_path, lengths, output):
    file = linear_recogniser(tmp_path / "m.onnx", *lengths, output=output)
    assert open_model(file).embedding_size == lengths[-1]


def test_an_embedding_beside_the_scores_is_used(tmp_path):
    file = linear_recogniser(tmp_path / "m.onnx", 64, 978)
    edit(file, file, change=lambda model: model.graph.output.add(name="v1"))
    assert open_model(file).embedding_size == 64


@pytest.mark.parametrize(("last", "way"), [("Relu", "inside"), ("Sinh", "around")])
def test_inspect_says_how_a_model_can_be_hardened(tmp_path, capsys, last, way):
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], strides=[2, 2]),
        make_node(last, ["c"], ["maps"]),
        make_node("Conv", ["maps", "v"], ["d"], strides=[2, 2]),
        make_node("Relu", ["d"], ["small"]),
        make_node("Flatten", ["small"], ["y"]),
    ]
    weights = {"w": np.ones((4, 3, 2, 2)) / 12, "v": np.ones((8, 4, 2, 2)) / 16}
    file = write_graph(tmp_path / "m.onnx", nodes, weights)
    assert inspect.main([str(file), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["hardening"] == way
    if way == "inside":
        assert report["macs"]["total"] == 4 * 8 * 8 * 12 + 8 * 4 * 4 * 16
    assert inspect.main([str(file)]) == 0
    assert ("operator Sinh" in capsys.readouterr().out) == (way == "around")


def test_nodes_that_are_out_of_order(graph):
    expected = own_length(graph)

    def reverse(model):
        nodes = list(model.graph.node)[::-1]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)

    edit(graph, graph, change=reverse)
    assert [node.op_type for node in open_model(graph).onnx.graph.graph.node][-1] == "MatMul"
    assert own_length(graph) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("channels", [4, 12])  # As wide as the map, onnxruntime would not fail.
def test_old_slopes_are_one_for_each_channel(tmp_path, channels):
    rng = np.random.default_rng(0)
    kernel, slopes = rng.normal(size=(channels, 3, 5, 5)), rng.normal(size=channels)
    nodes = [
        make_node("Conv", ["x", "kernel"], ["c"]),
        make_node("PRelu", ["c", "slopes"], ["p"]),
        make_node("Flatten", ["p"], ["y"]),
    ]
    file = write_graph(tmp_path / "m.onnx", nodes, {"kernel": kernel, "slopes": slopes})
    maps = torch.conv2d(torch.from_numpy(IMAGES).double(), torch.from_numpy(kernel))
    expected = torch.prelu(maps, torch.from_numpy(slopes)).flatten(1).numpy()
    assert own_length(file) == pytest.approx(expected, abs=1e-4)


def test_weights_beside_the_graph(graph, tmp_path):
    expected, split = own_length(graph), tmp_path / "store/split.onnx"
    split.parent.mkdir()
    onnx.save(onnx.load(graph), split, save_as_external_data=True, location="weights")
    (tmp_path / "link.onnx").symlink_to(split)
    model = open_model(tmp_path / "link.onnx")
    model.save(tmp_path / "copy.onnx", model.facts)
    (split.parent / "weights").rename(tmp_path / "weights")
    assert np.array_equal(own_length(tmp_path / "copy.onnx"), expected)
    with pytest.raises(MSMLError, match="weights, which has to lie beside it"):
        open_model(split)
    outside = onnx.load(split, load_external_data=False)
    outside.graph.initializer[0].external_data[0].value = "../weights"
    split.write_bytes(outside.SerializeToString())
    with pytest.raises(MSMLError, match="outside its folder"):
        open_model(split)


@pytest.mark.parametrize("exact", [False, True])
def test_exact_turns_off_tf32_in_onnxruntime(graph, monkeypatch, exact):
    real, asked = onnxruntime.InferenceSession, []

    def session(content, options, providers, **rest):
        asked.append(providers[0])
        return real(content, options, providers[-1:], **rest)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnx_runner, "has_cuda", lambda: True)
    with pytest.raises(MSMLError, match="cannot use 'cuda:3'"):
        Recognizer.load(graph, device="cuda:3", exact=exact)
    assert asked[-1] == ("CUDAExecutionProvider", {"device_id": 3, "use_tf32": int(not exact)})
    with pytest.raises(MSMLError, match="no device 'mps'"):
        Recognizer.load(graph, device="mps")


def test_tf32_is_turned_off_under_a_hosts_own_precision():
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("this PyTorch has no fp32_precision")
    owners = (torch.backends.cudnn.conv, torch.backends.cuda.matmul, torch.backends.cudnn.rnn)
    before, hosts = [owner.fp32_precision for owner in owners], ["tf32", "tf32", "ieee"]

    def choose(precisions):
        for owner, precision in zip(owners, precisions, strict=True):
            owner.fp32_precision = precision

    choose(hosts)
    try:
        with without_tf32():
            assert [owner.fp32_precision for owner in owners] == ["ieee"] * 3
        assert [owner.fp32_precision for owner in owners] == hosts
    finally:
        choose(before)


def test_onnxruntime_keeps_no_telemetry_unless_the_user_wants_it(graph, tmp_path):
    home = tmp_path / "home"
    kept = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    kept.pop("CI", None)  # Which onnxruntime takes for a refusal.
    kept |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    code = f"import msml; msml.Recognizer.load({str(graph)!r}, model_input='unit')"
    subprocess.run([sys.executable, "-c", code], env=kept, check=True)
    assert not list(home.rglob("*"))
    code = "import os, msml; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    own = kept | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=own).strip() == b"0"
