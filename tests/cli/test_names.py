"""msml-calibrate, msml-enroll and msml-identify."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from msml import Recognizer
from msml.cli import calibrate, embed, enroll, identify, verify
from msml.images import read_image, write_image
from msml.matching import save_calibrated
from msml.models.loading import read_calibration
from tests.matching.toys import CALIBRATION, face, toy_model, write_people


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    models = {"toy": toy_model(), "plain": toy_model(None), "other": toy_model(space="other")}
    monkeypatch.setattr(Recognizer, "load", lambda name, **_: models[str(name)])
    write_people(tmp_path / "people", ["Ana d'Ávila", "Bo"])
    for name, image in {"bo": face(1, 5), "new": face(9), "hidden": face(0, 5, 26)}.items():
        write_image(f"probes/{name}.png", image)


@pytest.fixture
def run(capsys):
    def call(command, *arguments, code=0):
        assert command.main([str(each) for each in arguments]) == code
        out, call.err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments and out else out

    return call


def test_from_folders_to_names_and_out_again(toy, run):
    text = run(enroll, "toy", "g.db", "--device", "cpu", "people")
    assert "Added Ana d'Ávila: 2 faces" in text and "0.004 false matches per search" in text
    again = run(enroll, "toy", "g.db", "people", "--json")
    assert (again["added"], again["already_there"], again["people"]) == (0, 4, 2)
    found = run(identify, "toy", "g.db", "probes", "--json")
    assert [(each["file"], each["name"], each["too_covered"]) for each in found] == [
        ("probes/bo.png", "Bo", False),
        ("probes/hidden.png", None, True),
        ("probes/new.png", None, False),
    ]
    assert "0.004 false matches per search" in run.err
    assert "covered: eyes, nose, mouth; too covered" in run(identify, "toy", "g.db", "probes")
    assert run(enroll, "g.db", "--remove", "Bo", "--json") == {"removed_faces": 2}
    run(enroll, "toy", "g.db", "probes/new.png", "--name", "AC/DC")
    assert run(enroll, "toy", "g.db", "--list", "--json") == [
        {"name": "AC/DC", "faces": 1},
        {"name": "Ana d'Ávila", "faces": 2},
    ]
    assert run(enroll, "g.db", "--export", "out.npz", "--json")["faces"] == 3
    assert run(enroll, "toy", "copy.db", "out.npz", "--json")["added"] == 3


def test_an_embedding_file_enrols_like_its_faces(toy, run):
    write_image("people/Bo/masked.png", face(1, 3, hidden_rows=12))
    run(embed, "toy", "people", "--output", "e.npz", "--flip")
    run(enroll, "toy", "a.db", "e.npz")
    run(enroll, "toy", "b.db", "people")
    first, second = (run(identify, "toy", db, "probes", "people") for db in ("a.db", "b.db"))
    assert first == second


@pytest.mark.parametrize(
    ("command", "arguments", "cause"),
    [
        (identify, "other g.db probes", "--same-space"),
        (identify, "plain g.db probes", "--threshold"),
        (identify, "toy typo.db probes", "no gallery at typo.db"),
        (identify, "toy g.db probes --output probes/named", "overlaps"),
        (identify, "toy g.db probes/bo.png --output probes", "would replace"),
        (enroll, "toy g.db probes", "--name"),
        (enroll, "toy g.db probes/bo.png", "--name"),
        (enroll, "toy people g.db", "is a folder"),
        (enroll, "toy g.db", "MODEL, GALLERY and PEOPLE"),
        (enroll, "toy g.db people --remove Bo", "only GALLERY"),
        (enroll, "g.db --export g.db", ".npz"),
    ],
)
def test_mistakes_get_a_way_out(toy, run, command, arguments, cause):
    run(enroll, "toy", "g.db", "people")
    run(command, *arguments.split(), code=1)
    assert cause in run.err


def test_an_unreadable_image_is_named_and_the_rest_are_handled(toy, run, tmp_path):
    for folder in ("people/Bo", "probes"):
        (tmp_path / folder / "bad.jpg").write_bytes(b"no image")
    report = run(enroll, "toy", "g.db", "people", "--json")
    assert report["added"] == 4 and "bad.jpg" in report["skipped"][0]
    assert len(run(identify, "toy", "g.db", "probes", "--json", code=1)) == 3
    assert "bad.jpg" in run.err


def test_verify_says_which_threshold_applied_and_what_is_too_covered(toy, run):
    verdict, hidden, _ = run(verify, "toy", "probes/hidden.png", "probes/bo.png").splitlines()
    assert verdict.startswith("Too covered to tell") and "calibrated for what is covered" in verdict
    assert "(eyes, nose, mouth). Too covered" in hidden
    result = run(verify, "toy", "probes/bo.png", "probes/bo.png", "--threshold", 0.2, "--json")
    assert (result["threshold"], result["threshold_source"], result["same"]) == (0.2, "given", True)


def test_calibrating_onnx_changes_only_its_metadata(models, faces, run, tmp_path):
    for person in sorted((faces / "cfp/frontal").iterdir())[:9]:
        shutil.copytree(person, tmp_path / "people" / person.name)
        min((tmp_path / "people" / person.name).iterdir()).unlink()
    original = models / "mobilefacenet.onnx"
    run(calibrate, original, "people", "out.onnx", code=1)
    assert "at least 78 people" in run.err
    run(calibrate, original, "people", "out.safetensors", "--far", 0.1, code=1)
    assert "gives a .onnx file" in run.err
    few = [
        f"--without={name}" for name in ("glasses", "scarf", "hand", "object", "shapes", "block")
    ]
    text = run(calibrate, original, "people", "out.onnx", "--far", 0.1, *few)
    assert "surgical_mask" in text and "one threshold" in run.err
    before, after = onnx.load(original), onnx.load("out.onnx")
    for model in (before, after):
        model.ClearField("metadata_props")
    assert before == after
    calibrated = Recognizer.load("out.onnx")
    assert calibrated.space == Recognizer.load(original).space
    assert f"{calibrated.calibration.threshold:.3f}" in text


def test_every_face_in_a_real_photo_is_named_and_drawn(models, faces, detector, run, tmp_path):
    folders = sorted((faces / "mfr2/photos").iterdir())[:3]
    for folder in folders[:2]:
        (tmp_path / "people" / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[1:]:
            shutil.copy(file, tmp_path / "people" / folder.name)
    tiles = [read_image(min(folder.iterdir())) for folder in folders]
    photo = np.hstack([np.pad(tile, [(40, 40), (40, 40), (0, 0)]) for tile in tiles])
    write_image("group.png", photo)
    write_image("wall.png", np.full((200, 200, 3), 90, np.uint8))
    model, flags = models / "sface.onnx", ["--align", "--detector", detector, "--threshold", 0.33]
    run(enroll, model, "g.db", "people", *flags)
    found = run(
        identify, model, "g.db", "group.png", "wall.png", *flags, "--output", "out", "--json"
    )
    found.sort(key=lambda each: each["box"][0])
    assert [each["name"] for each in found] == [folders[0].name, folders[1].name, None]
    assert [int(each["box"][0]) // 240 for each in found] == [0, 1, 2]
    assert "No face found in wall.png" in run.err
    drawn = (read_image("out/group.png") != photo).any(2)
    for left, top, width, height in (map(round, each["box"]) for each in found):
        assert drawn[top + height // 2, left] and not drawn[top + height // 2, left + width // 2]


def test_the_manuals_lines_apply_an_onnx_files_calibration(models):
    save_calibrated(models / "mobilefacenet.onnx", "m.onnx", CALIBRATION)
    assert read_calibration("m.onnx") == CALIBRATION
    pair = face(0, hidden_rows=20), face(1, hidden_rows=9)
    covered_a, covered_b = toy_model().segment(pair)
    page = (Path(__file__).parents[2] / "docs/matching.md").read_text("utf-8")
    lines = page.split("### In your own runtime")[1].split("```python")[1].split("```")[0]
    session = onnxruntime.InferenceSession("m.onnx")
    names = {"session": session, "covered_a": covered_a, "covered_b": covered_b}
    exec(lines, names := names | {"json": json, "np": np, "cv2": cv2})
    verdict = toy_model().verify(*pair)
    assert names["threshold"] == pytest.approx(verdict.threshold, abs=1e-6)
    assert names["too_covered"] == verdict.too_covered
