"""Hardened files as they are deployed: in float16, in other framings, and in the oldest OpenCV."""

import json
import re

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from msml import Gallery, MSMLError, Recognizer, harden
from msml.cli.harden import main
from msml.images import read_image, write_image
from msml.inference.exporting.export import export
from msml.models import load_model
from msml.models.weights import save_weights
from tests.conftest import ROOT
from tests.inference.test_drop_in import OPENCV, judge, ports  # noqa: F401
from tests.models.helpers import stirred, unit, with_repairs

MODELS = ["sface", "mobilefacenet", "espressif_mbf", "edgeface_xs"]
# The zoom, and the row of the eyes. Frigate has them at 35% of the height, and 30% apart.
FRIGATE = (0.3 * 112 / 35.24, 0.35 * 112)


def read(folder, step=1):
    files = sorted(folder.glob("*/*.jpg"))[::step]
    return np.stack([*map(read_image, files)]), np.array([file.parent.name for file in files])


def load(file):
    model = Recognizer.load(file, device="cpu")
    model.align = False
    return model


def framed(faces, zoom, eyes):
    matrix = np.array([[zoom, 0, 56 - 56 * zoom], [0, zoom, eyes - 51.6 * zoom]])
    return np.stack([cv2.warpAffine(face, matrix, (112, 112)) for face in faces])


def true_accepts(probes, people, gallery, enrolled):
    cosines, same = probes @ gallery.T, people[:, None] == enrolled
    impostors = np.sort(cosines[~same])[::-1]
    return 100 * (cosines[same] > impostors[len(impostors) // 1000]).mean()


@pytest.fixture(scope="module")
def instant(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("instant")

    def hardened(name):
        if not (file := folder / f"{name}.onnx").exists():
            harden(models / file.name, output=file)
        return file

    return hardened


@pytest.fixture(scope="module")
def shown(faces):
    """Bare faces, and then faces in masks."""
    return np.concatenate([read(faces / "rof/bare", 120)[0], read(faces / "rof/masks", 45)[0]])


@pytest.fixture(scope="module")
def repaired(models, tmp_path_factory):
    """SFace with the re-aligner and with repairs, which need no training to be run."""
    folder, sface = tmp_path_factory.mktemp("repaired"), models / "sface.onnx"
    network = stirred(with_repairs(load_model(sface).network))
    network.add_realigner()
    save_weights(folder / "weights.safetensors", network)
    return export(folder / "weights.safetensors", folder / "sface.onnx", like=sface).output


@pytest.mark.parametrize("name", MODELS)
def test_a_gallery_stays_valid_and_the_nodes_untouched(name, models, instant, faces, tmp_path):
    source, people = models / f"{name}.onnx", sorted((faces / "rof/gallery").iterdir())[:3]
    original, hardened = load(source), load(instant(name))
    bare = np.stack([read_image(next(each.glob("*.jpg"))) for each in people])
    assert hardened.embed(bare) == pytest.approx(original.embed(bare), abs=1e-5)
    with Gallery(tmp_path / "people.db", original) as gallery:
        for person, face in zip(people, bare, strict=True):
            gallery.add(person.name, [face])
    with Gallery(tmp_path / "people.db", hardened) as gallery:
        found = gallery.identify(bare, threshold=0.9)
    assert [each.name for each in found] == [person.name for person in people]

    assert ports(instant(name)) == ports(source)
    theirs, ours = (onnx.load(file).graph.node for file in (source, instant(name)))
    changed = [a for a, b in zip(theirs, ours[-len(theirs) :], strict=True) if a != b]
    assert all(ports(source)[0][0] in node.input for node in changed)


def test_it_gains_in_real_masks_and_loses_nothing_in_another_framing(
    models, instant, faces, tmp_path
):
    source = models / "sface.onnx"
    (gallery, enrolled), (masked, people) = read(faces / "rof/gallery"), read(faces / "rof/masks")
    for number, crop in enumerate(framed(read(faces / "cfp/frontal", 10)[0], *FRIGATE)):
        write_image(tmp_path / f"crops/{number}.png", crop)
    taught = harden(source, output=tmp_path / "taught.onnx", framing=tmp_path / "crops").output
    original = load(source)

    def gains(framing, *files):
        known, probes = original.embed(framed(gallery, *framing)), framed(masked, *framing)
        scores = [
            true_accepts(load(f).embed(probes), people, known, enrolled) for f in (source, *files)
        ]
        return np.subtract(scores[1:], scores[0])

    assert gains((1, 51.6), instant("sface")) > 3
    untaught, with_crops = gains(FRIGATE, instant("sface"), taught)
    assert untaught >= -2 and with_crops > 3


def rounded_to_float16(file):
    """With every float weight and result rounded, as GPUs and NPUs compute."""
    model = onnx.shape_inference.infer_shapes(onnx.load(file))
    graph, nodes = model.graph, []
    floats = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor).clip(-65504, 65504).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float32), tensor.name))
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in floats:
            node.output[0] = f"{name}.exact"
            nodes.append(helper.make_node("Cast", node.output[:1], [f"{name}.half"], to=10))
            nodes.append(helper.make_node("Cast", [f"{name}.half"], [name], to=1))
    assert len(nodes) > 2 * len(graph.node)
    model.graph.CopyFrom(
        helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer)
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize("with_repairs", [False, True])
def test_it_holds_in_float16_and_in_the_oldest_opencv(with_repairs, instant, shown, judge, request):  # noqa: F811
    file = request.getfixturevalue("repaired") if with_repairs else instant("sface")
    expected, session = load(file).embed(shown), rounded_to_float16(file)
    fed = shown.transpose(0, 3, 1, 2).astype(np.float32)
    found = unit(np.vstack([session.run(None, {"data": each[None]})[0] for each in fed]))
    assert 0.99 < (found * expected).sum(1).min() < 1 - 1e-7

    [oldest] = set(re.findall(r"OpenCV (\d+\.\d+) or later", (ROOT / "docs/export.md").read_text()))
    code = f"{OPENCV}\nassert cv2.__version__.startswith('{oldest}.')"
    assert judge("oldest_opencv", code, file, shown) == pytest.approx(expected, abs=2e-4)


def test_the_command_goes_from_an_onnx_file_and_faces_to_a_drop_in(models, faces, tmp_path, capsys):
    source, output = models / "mobilefacenet.onnx", tmp_path / "out.onnx"
    inputs = sorted((faces / "varied").rglob("*.jpg"))[::12]
    settings = [
        "train.steps=100",
        "train.batch_size=4",
        "train.precision=float32",
        "occlusion.mix={object: 1, block: 3}",
    ]
    assert (
        main([*map(str, [source, "--output", output, *inputs, "--json", "--set", *settings])]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["added"] == ["realigner", "repairs"] and ports(output) == ports(source)

    bare = read(faces / "cfp/frontal", 20)[0]
    covered = bare.copy()
    covered[:, 50:, 25:87] = 0
    original, hardened = load(source), load(output)
    enrolled = original.embed(bare)
    before, after = (
        (each.embed(covered) * enrolled).sum(1).mean() for each in (original, hardened)
    )
    assert after > before + 0.02 and (hardened.embed(bare) * enrolled).sum(1).mean() > 0.98
    assert hardened.space == original.space


def test_only_an_instant_result_is_replaced_unasked(models, instant, detector, tmp_path):
    source, output = models / "mobilefacenet.onnx", tmp_path / "out.onnx"
    for model, message in {
        instant("mobilefacenet"): "hardened already",
        detector: "no face rec",
    }.items():
        with pytest.raises(MSMLError, match=message):
            harden(model, output=output)
    assert not output.exists()
    harden(source, output=output), harden(source, output=output)
    output.write_bytes(source.read_bytes())
    with pytest.raises(MSMLError, match="--overwrite"):
        harden(source, output=output)
    with pytest.raises(MSMLError, match="being read"):
        harden(output, output=output, overwrite=True)
    assert output.read_bytes() == source.read_bytes()


def test_photos_teach_no_framing(models, faces, tmp_path):
    with pytest.raises(MSMLError, match="--framing needs"):
        harden(models / "sface.onnx", output=tmp_path / "o.onnx", framing=faces / "open/fairface")


def test_it_is_judged_on_real_photos_as_msml_eval_would_judge_it(models, faces, tmp_path):
    source, output = models / "mobilefacenet.onnx", tmp_path / "out.onnx"
    (tmp_path / "real").mkdir()
    for name in ("gallery", "masks"):
        (tmp_path / "real" / name).symlink_to(faces / "rof" / name)
    result = harden(source, output=output, real=tmp_path / "real", align=False)
    (gallery, enrolled), (masked, people) = read(faces / "rof/gallery"), read(faces / "rof/masks")
    known = load(source).embed(gallery)
    for file, scores in {source: result.original_scores, output: result.scores}.items():
        expected = true_accepts(load(file).embed(masked), people, known, enrolled)
        row = scores["real photos/mask"]
        assert 100 * row["true_accepts_refitted"] == pytest.approx(expected, abs=0.5)
        assert row["photos"] == len(masked)


@pytest.mark.parametrize("flag", ["--align", "--no-align"])
def test_the_flags_for_aligning_reach_the_real_photos(
    flag, models, faces, detector, tmp_path, capsys
):
    for person in sorted((faces / "rof/gallery").iterdir())[:3]:
        for file in person.iterdir():
            write_image(tmp_path / "real" / person.name / file.name, read_image(file))
    write_image(tmp_path / "real" / person.name / "wall.png", np.zeros((112, 112, 3), np.uint8))
    flags = [flag, *["--detector", detector] * (flag == "--align"), "--real", tmp_path / "real"]
    main([*map(str, [models / "mobilefacenet.onnx", "--output", tmp_path / "o.onnx", *flags])])
    printed = capsys.readouterr().err
    assert "Your real photos" in printed and ("wall.png" in printed) == (flag == "--align")
