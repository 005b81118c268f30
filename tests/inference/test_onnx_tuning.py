"""The faster form of an ONNX graph computes what the file does, and is really the one that runs."""

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

from msml import Recognizer
from msml.images import read_image
from msml.inference.embedding import examine_faces
from msml.inference.photos.reader import Face
from msml.models.files.opened import open_model
from msml.models.onnx import runtime as onnx_tuning
from msml.models.onnx import session as onnx_file
from msml.models.onnx.runtime import has_cuda
from msml.models.onnx.session import OnnxFile, noise_faces
from tests.models.helpers import unit
from tests.models.onnx_helpers import edit, write_graph

SLOPES = {
    "below one": np.linspace(-0.8, 0.999, 8),
    "one and above": np.array([0, 1, 1.5, -2, 0.25, 0.5, 3, 0.1]),
    "all alike": np.full(8, 0.25),
}
FACES = noise_faces(5, 16)


@pytest.fixture(autouse=True)
def x86(monkeypatch):
    monkeypatch.setattr(onnx_tuning.platform, "machine", lambda: "AMD64")


@pytest.fixture
def opened(monkeypatch):
    """The operators of each graph that is handed to onnxruntime."""
    graphs, open_session = [], onnx_file.open_session

    def record(model, **options):
        bodies = [each.g for node in model.graph.node for each in node.attribute]
        graphs.append({node.op_type for graph in (model.graph, *bodies) for node in graph.node})
        return open_session(model, **options)

    monkeypatch.setattr(onnx_file, "open_session", record)
    return graphs


def recogniser(file, slopes, batch, last="Identity"):
    rng = np.random.default_rng(0)
    nodes = [
        make_node("Conv", ["x", "kernel"], ["convolved"], strides=[4, 4]),
        make_node("PRelu", ["convolved", "slopes"], ["maps"]),
        make_node("Conv", ["maps", "finder"], ["logit"]),
        make_node("Sigmoid", ["logit"], ["mask"]),
        make_node("Flatten", ["maps"], ["row"]),
        make_node("Gemm", ["row", "matrix"], ["embedding"], transB=1),
        make_node(last, ["embedding"], ["y"]),
    ]
    shapes = {"kernel": (8, 3, 4, 4), "finder": (1, 8, 1, 1), "matrix": (16, 128)}
    constants = {name: rng.normal(size=shape) / 4 for name, shape in shapes.items()}
    write_graph(file, nodes, constants | {"slopes": slopes[:, None, None]}, (batch, 3, 16, 16))
    return edit(file, file, metadata={onnx_file.INNER_MASK_KEY: "mask"})


def as_written(file, faces):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    images = (faces.transpose(0, 3, 1, 2).astype(np.float32) - 127.5) / 127.5
    return np.concatenate([session.run(None, {"x": image[None]})[0] for image in images])


@pytest.mark.parametrize(
    ("batch", "last"), [(1, "Identity"), (1, "Tanh"), ("N", "Identity"), (3, "Identity")]
)
@pytest.mark.parametrize("slopes", SLOPES)
def test_embeddings_and_masks_stay_the_same(tmp_path, opened, caplog, slopes, batch, last):
    caplog.set_level("DEBUG", onnx_file.__name__)
    file = recogniser(tmp_path / "m.onnx", SLOPES[slopes], batch, last)
    model = OnnxFile(file)
    before = model.run(FACES, with_mask=True)
    model = model.tuned()
    assert "PRelu" not in opened[-1] and not caplog.records
    assert model.loops_over_faces == (batch == 1)
    for found, expected in zip(model.run(FACES, with_mask=True), before, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("slopes", SLOPES)
def test_for_a_few_faces_one_session_is_enough(tmp_path, opened, slopes):
    file = recogniser(tmp_path / "m.onnx", SLOPES[slopes], 1)
    model = OnnxFile(file, images=2).tuned()
    [operators] = opened
    assert "PRelu" not in operators and model.space == OnnxFile(file).space
    np.testing.assert_allclose(model.run(FACES)[0], as_written(file, FACES), atol=2e-5)


@pytest.mark.parametrize("images", [70, 1000])
def test_threads_side_by_side_give_the_rows_in_order(tmp_path, monkeypatch, images):
    monkeypatch.setattr("msml.models.onnx.runtime._thread_count", lambda: 3)
    monkeypatch.setattr("msml.inference.embedding._FACES_PER_STEP", 16)
    file = recogniser(tmp_path / "m.onnx", SLOPES["below one"], 1)
    model = Recognizer.load(open_model(file, model_input="insightface", images=images))
    pixels = np.random.default_rng(0).integers(256, size=(70, 16, 16, 3), dtype=np.uint8)
    faces = [Face(image, number // 3, "", "", "") for number, image in enumerate(pixels)]
    steps = list(examine_faces(model, faces))
    assert model.callers == 3 and len(steps) > 2
    assert all(len(step) % 3 == 0 for step, _ in steps[:-1]), "a photo's faces were parted"
    np.testing.assert_array_equal([face.image for step, _ in steps for face in step], pixels)
    expected = as_written(file, pixels) + as_written(file, pixels[:, :, ::-1].copy())
    found = np.concatenate([seen.embeddings for _, seen in steps])
    np.testing.assert_allclose(found, unit(expected), atol=2e-5)


@pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu")
def test_gpu_gives_what_the_file_does(tmp_path):
    file = recogniser(tmp_path / "m.onnx", SLOPES["below one"], "N")
    model = Recognizer.load(file, device="cuda", exact=True, model_input="insightface")
    expected = as_written(file, FACES)
    np.testing.assert_allclose(model.embed(FACES, normalize=False), expected, atol=1e-4)


@pytest.mark.parametrize("operator", ["Relu", "NoSuchOperator"])
def test_a_faulty_rewrite_is_not_used(tmp_path, monkeypatch, operator):
    monkeypatch.setattr(onnx_tuning, "_write_prelu", lambda w, maps, _: w.add(operator, maps))
    file = recogniser(tmp_path / "m.onnx", SLOPES["below one"], 1)
    found = Recognizer.load(file, model_input="insightface").embed(FACES, normalize=False)
    np.testing.assert_allclose(found, as_written(file, FACES), atol=2e-5)


def test_other_processors_keep_their_prelu(tmp_path, monkeypatch, opened):
    monkeypatch.setattr(onnx_tuning.platform, "machine", lambda: "aarch64")
    OnnxFile(recogniser(tmp_path / "m.onnx", SLOPES["below one"], 1)).tuned()
    assert {"PRelu", "Scan"} <= opened[-1]


@pytest.mark.parametrize("name", ["sface.onnx", "face_recognition_sface_2021dec_int8bq.onnx"])
def test_sface_is_tuned_and_embeds_as_before(models, faces, opened, name):
    images = np.stack([read_image(file) for file in sorted(faces.glob("cfp/gallery/*/*.jpg"))[:3]])
    model = OnnxFile(models / name)
    [expected] = model.run(images)
    model = model.tuned()
    assert model.loops_over_faces and "PRelu" not in opened[-1]
    np.testing.assert_allclose(model.run(images)[0], expected, atol=2e-5 * np.abs(expected).max())
