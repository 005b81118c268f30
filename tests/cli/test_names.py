"""msml-calibrate, msml-enroll and msml-identify."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from msml import Gallery, Recognizer
from msml.cli import calibrate, embed, enroll, identify, verify
from msml.images import encode_jpeg, read_image, write_image
from msml.inference import Aligner
from msml.inference.examination import Examination
from msml.matching import save_calibrated
from tests.matching.test_search import STRANGERS
from tests.matching.toys import blurred, face, toy_model, write_people


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    models = {"toy": toy_model(), "plain": toy_model(None), "other": toy_model(space="other")}
    for command in (embed, enroll, identify, verify):
        monkeypatch.setattr(command, "load_recognizer", lambda name, *_, **__: models[str(name)])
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
    assert text.startswith("4 new faces of 2 people.\n") and "up to 1 in 250 strangers" in text
    again = run(enroll, "toy", "g.db", "people", "--json")
    assert (again["added"], again["already_there"], again["people"]) == (0, 4, 2)
    found = run(identify, "toy", "g.db", "probes", "--json")
    assert [(each["file"], each["name"], each["too_covered"]) for each in found] == [
        ("probes/bo.png", "Bo", False),
        ("probes/hidden.png", None, True),
        ("probes/new.png", None, False),
    ]
    assert "up to 1 in 250 strangers" in run.err
    assert "covered: eyes, nose, mouth; too covered" in run(identify, "toy", "g.db", "probes")
    assert run(enroll, "g.db", "--remove", "Bo", "--json") == {"removed_faces": 2}
    run(enroll, "toy", "g.db", "probes/new.png", "--name", "AC/DC")
    assert run(enroll, "toy", "g.db", "--list", "--json") == [
        {"name": "AC/DC", "faces": 1},
        {"name": "Ana d'Ávila", "faces": 2},
    ]
    assert run(enroll, "g.db", "--export", "out.npz", "--json")["faces"] == 3
    assert run(enroll, "toy", "copy.db", "out.npz", "--json")["added"] == 3


def test_score_counts_what_identify_names(toy, run):
    run(enroll, "toy", "g.db", "people")
    visits = {"bo/1": face(1, 5), "bo/2": face(8), "bo/3": face(0, 5), "bo/4": face(1, 6)}
    for name, image in (visits | {"Cy/1": face(9), "Cy/2": face(1, 7)}).items():
        write_image(f"visits/{name}.png", image)
    rows = run(identify, "toy", "g.db", "visits", "--score", "--stranger-rate", 0.02, "--json")
    [row] = [each for each in rows if (each["worn"], each["stranger_rate"]) == ("all", 0.02)]
    shares = [row[key]["value"] for key in ("named", "misnamed", "strangers_named")]
    assert (row["visits"], row["strangers"], shares) == (4, 2, [0.5, 0.25, 0.5])
    text = run(identify, "toy", "g.db", "visits", "--score", "--output", "out")
    assert "0.003" in text and "Strangers named" in Path("out/visitors.svg").read_text("utf-8")
    assert "Too few visits for a row of their own: bare" in text and text.count("bare") == 1
    for number in range(20):
        write_image(f"visits/Di/{number}.png", face(1, 5))
    text = run(identify, "toy", "g.db", "visits", "--score")
    rates = [line.split()[1] for line in text.splitlines() if line.startswith(("bare", "mask"))]
    assert rates == ["0.01"]
    [fixed, *_] = run(identify, "toy", "g.db", "visits", "--score", "--threshold", 0.99, "--json")
    assert (fixed["stranger_rate"], fixed["named"]["value"]) == (None, 0)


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
        (identify, "toy g.db probes --output probes/named", "inside the input"),
        (identify, "toy g.db probes/bo.png --output probes", "one of the inputs"),
        (identify, "toy g.db probes --stranger-rate 5", "give 0.01"),
        (identify, "toy g.db probes --stranger-rate 0.1 --threshold 0.3", "msml-calibrate"),
        (enroll, "toy g.db people --keep blurred", "poor"),
        (enroll, "g.db --rename Bob Rob", "Did you mean 'Bo'"),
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
    assert verdict.startswith("Too covered to tell") and "(calibrated)" in verdict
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
    covers = "glasses scarf hand object shapes block worn_mask sunglasses worn"
    few = [f"--without={name}" for name in covers.split()]
    text = run(calibrate, original, "people", "out.onnx", "--far", 0.1, *few)
    assert all(words in text for words in ("masks", "poor pictures", "True accepts", "harden"))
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
    model, flags = models / "sface.onnx", ["--detector", detector, "--threshold", 0.33]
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
    rng = np.random.default_rng(0)
    a, b, mean = (each / np.linalg.norm(each) for each in rng.random((3, 128)))
    strangers = STRANGERS.model_copy(update={"mean": tuple((mean / 3).tolist())})
    save_calibrated(models / "mobilefacenet.onnx", "m.onnx", strangers.as_calibration(0, 1e-3, 99))
    page = (Path(__file__).parents[2] / "docs/matching.md").read_text("utf-8")
    lines = page.split("## In your own runtime")[1].split("```python")[1].split("```")[0]
    names = {"session": onnxruntime.InferenceSession("m.onnx"), "a": a, "b": b, "json": json}
    exec(lines, names)
    verdict = Recognizer.load("m.onnx").rule().compare(Examination(a[None]), Examination(b[None]))
    assert names["threshold"] == pytest.approx(verdict.threshold.item(), abs=1e-6)


def test_poor_faces_are_listed_refused_and_can_be_kept(toy, run):
    write_image("people/Bo/blurred.png", blurred(face(1, 7)))
    Path("people/Bo/film.mp4").write_bytes(b"\0" * 99)
    write_image("people/#recycle/1.png", face(7))
    write_image("people/old/1.png", face(8))
    enrol = ("toy", "g.db", "people", "--ignore", "old")
    report = run(enroll, *enrol, "--json")
    assert [(each["source"], each["kind"]) for each in report["left_out"]] == [
        ("people/Bo/blurred.png", "poor"),
        ("people/Bo/film.mp4", "video"),
    ]
    assert report["people"] == 2 and "--keep poor" in run(enroll, *enrol)
    found = run(identify, "toy", "g.db", "people/Bo", "--json")[-1]
    assert (found["name"], found["too_poor"]) == (None, True) and "blurred" in found["reason"]
    assert "film.mp4 is a video" in run.err
    assert run(verify, "toy", *["people/Bo/blurred.png"] * 2).startswith("Too poor to tell")
    assert run(enroll, *enrol, "--keep", "poor", "--json")["added"] == 1
    [doubt] = run(enroll, "toy", "g.db", "--doubtful", "--json")
    assert str(doubt["id"]) in run(enroll, "g.db", "--photos", "bo").splitlines()[3]
    assert "Removed 1 face" in run(enroll, "g.db", "--remove-photo", doubt["source"])
    run(enroll, "g.db", "--rename", "Bo", "Bob")
    run(enroll, "g.db", "--merge", "Ana d'Ávila", "Bob")
    assert run(enroll, "g.db", "--list", "--json") == [{"name": "Bob", "faces": 4}]


def test_frames_together_get_one_answer(toy, run):
    run(enroll, "toy", "g.db", "people")
    write_image("probes/bo2.png", face(1, 6))
    [answer] = run(identify, "toy", "g.db", "probes", "--together", "--json", "--output", "out")
    assert answer["name"] == "Bo" and answer["files"] == ["probes/bo.png", "probes/bo2.png"]
    assert answer["left_out"] == [
        {"file": "probes/hidden.png", "reason": "too covered to tell"},
        {"file": "probes/new.png", "reason": "unlike the other frames"},
    ]
    text = run(identify, "toy", "g.db", "probes", "--together")
    assert "2 images together: Bo" in text and "probes/new.png: unknown" in text
    run(identify, "toy", "g.db", "probes/new.png", "--output", "alone")
    assert (read_image("out/new.png") == read_image("alone/new.png")).all()


def test_copies_replace_only_copies_and_every_name_can_be_read(toy, run):
    run(enroll, "toy", "g.db", "people")
    run(enroll, "g.db", "--rename", "Bo", "李雷")
    photos = ["a/1.png", "b/1.png", "x" * 250 + ".bmp", "c/\x1b[2J.png"]
    for name in (*photos, "album/1.png"):
        write_image(name, face(1, 5))
    mine = Path("album/1.png").read_bytes()
    run(identify, "toy", "g.db", *photos, "--output", "album", code=1)
    assert Path("album/1.png").read_bytes() == mine and len(list(Path("album").iterdir())) == 1
    for _ in range(2):
        assert "\x1b" not in run(identify, "toy", "g.db", *photos, "--output", "out")
    assert len(list(Path("out").glob("*.*g"))) == 4
    assert "#1 李雷" in Path("out/names.txt").read_text("utf-8")


def test_photos_need_no_flag_and_a_group_photo_enrols_nobody_on_a_guess(
    models, faces, detector, run
):
    model, flags = models / "sface.onnx", ["--detector", detector, "--threshold", 0.363, "--json"]
    strangers = faces / "mfr2/photos/0010/003.jpg", faces / "mfr2/photos/0017/000.jpg"
    assert run(verify, model, *strangers, *flags)["similarity"] < 0.3
    ann, other = (sorted((faces / "cfp/frontal").iterdir())[each] for each in (0, 1))
    first, second = sorted(ann.iterdir())[:2]
    party = np.full((300, 620, 3), 128, np.uint8)
    party[90:202, 250:362] = read_image(first)
    party[40:264, 390:614] = cv2.resize(read_image(min(other.iterdir())), (224, 224))
    write_image("people/Ann/party.png", party)
    [left_out] = run(enroll, model, "g.db", "people", *flags, code=1)["left_out"]
    assert (left_out["source"], left_out["kind"]) == ("people/Ann/party.png", "several_faces")
    assert run(enroll, model, "chosen.db", "people", "--face", "central", *flags)["added"] == 1
    shutil.copy(second, "people/Ann")
    assert run(enroll, model, "g.db", "people", *flags)["added"] == 2
    found = run(identify, model, "g.db", "people/Ann/party.png", *flags)
    assert [each["name"] for each in found] == [None, "Ann"] and found[1]["similarity"] > 0.99

    party[40:264, 390:614] = cv2.resize(read_image(sorted(ann.iterdir())[2]), (224, 224))
    with Gallery("g.db", Recognizer.load(model)) as gallery:
        jpeg = encode_jpeg(party)
        twin, better = gallery.identify_photo(jpeg, Aligner(detector), threshold=0.363)
    assert (twin.name, better.name) == (None, "Ann") and "better" in twin.reason
