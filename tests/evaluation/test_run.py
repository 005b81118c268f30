"""`evaluate_models` on pair files: its verdict, odd lists, groups, photos and spaces."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import masks
from msml import MSMLError, Recognizer
from msml.data.pairs import write_pairs
from msml.evaluation import evaluate_models, evaluate_pairs
from msml.evaluation.groups import GroupTable
from msml.images import write_image
from msml.inference.photos.aligner import Aligner
from tests.evaluation.fakes import (
    PixelModel,
    make_pairs,
    pair_images,
    pixel_embedding,
    portrait,
    score,
    write_people,
)

PEOPLE = 12
PAIRS = [(a, b) for a in range(PEOPLE) for b in (a, (a + 1) % PEOPLE)]


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    root = write_people(tmp_path_factory.mktemp("listed"), range(PEOPLE), range(2))
    lines = [f"person{a}/0.png person{b}/1.png {int(a == b)}\n" for a, b in PAIRS]
    (root / "pairs.txt").write_text("".join(lines))
    return root / "pairs.txt"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "dev.bin"
    write_pairs(path, *pair_images(200))
    return path


class Robust(PixelModel):
    def embed(self, faces, flip):
        return super().embed([np.where(face == 0, 128, face) for face in faces], flip)


def test_the_text_opens_with_which_model_is_better_and_where(packed):
    plain, robust = PixelModel(), Robust()
    evaluation = evaluate_models({"old": plain, "new": robust}, pairs=packed, blocks=[0.3])
    old, new = (entry["conditions"][1]["accuracy"] for entry in evaluation.results)
    assert str(evaluation).splitlines()[2] == (
        f"By accuracy, new is better than old under block 30%, by {100 * (new - old):.1f} points. "
        "That is beyond noise. The other differences are within it."
    )
    options = {"pairs": packed, "occluders": {"my box": masks.occluder("block", share=0.3)}}
    turned = str(evaluate_models({"new": robust, "old": plain}, **options))
    assert f"old is worse than new under my box, by {100 * (new - old):.1f} points" in turned
    assert "neither b nor a is better" in str(evaluate_models({"a": plain, "b": plain}, **options))


def test_a_sweep_prints_one_table_and_those_that_were_asked_for(packed):
    def captions(**options):
        models = {"old": PixelModel(), "new": Robust()}
        text = str(evaluate_models(models, pairs=packed, blocks=[0.3], **options))
        return [block.partition("\n")[0] for block in text.split("\n\n")[2:]]

    assert captions() == ["Accuracy, with 95% intervals"]
    assert captions(far=0.1, threshold=0.3)[1:] == ["Further scores", "At a fixed threshold"]


def test_a_rate_that_needs_more_strangers_is_marked(packed):
    evaluation = evaluate_models({"model": PixelModel()}, pairs=packed)
    [clean] = evaluation.results[0]["conditions"]
    assert clean["unmeasurable_rates"] == ["1e-02", "1e-03"]
    rates, text = clean["tar_at_far"], str(evaluation)
    assert f"{rates['1e-03']:.2%}*" in text and "* Too few impostors" in text
    assert f"{rates['1e-01']:.2%}*" not in text


@pytest.mark.parametrize("same", [False, True])
def test_pairs_of_one_kind_give_no_accuracy_and_no_threshold(tmp_path, same, caplog):
    pairs = make_pairs(20)
    pairs.same[:] = same
    result = evaluate_pairs(PixelModel(), pairs)
    assert result.accuracy is result.threshold is None

    write_pairs(tmp_path / "a.bin", pairs.images, pairs.same)
    models = {"a": PixelModel(), "b": PixelModel(threshold=0.3)}
    evaluation = evaluate_models(models, pairs=tmp_path / "a.bin", output=tmp_path)
    bare, deployed = (entry["conditions"][0] for entry in evaluation.results)
    rate = "true_accepts" if same else "false_accepts"
    assert bare["accuracy"] is bare["threshold"] is bare[rate] is deployed["accuracy"] is None
    assert deployed[rate] == np.mean(result.similarity > 0.3)
    assert "no accuracy and no threshold" in caplog.text
    assert "all of one kind" in str(evaluation)
    assert "all of one kind" in (tmp_path / "report.html").read_text("utf-8")


def test_format_1_keeps_its_keys_and_values(packed):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/results-format-1.json").read_text())

    def check(old, new):
        if isinstance(old, dict | list):
            for key in old.keys() - {"pairs"} if isinstance(old, dict) else range(len(old)):
                check(old[key], new[key])
        else:
            assert new == (pytest.approx(old, abs=1e-6) if isinstance(old, float) else old)

    models = {"old": PixelModel(), "new": Robust()}
    check(stored, score(models, pairs=packed, blocks=[0.3], cover="both"))


@pytest.mark.parametrize(
    ("header", "line", "column"),
    [
        ("", "person{n} {group}", None),
        ("\ufeffBy age\r\nName;Age\r\n", "PERSON{n};{group};\r", None),
        ("group,file\n", "{group},person{n}\\0.png", None),
        ("id,sex,who,Age\n", "{n},f,person{n},{group}", "age"),
    ],
)
def test_groups_split_the_pairs_by_their_first_face(listed, tmp_path, header, line, column):
    groups = ["=young"] * 5 + ["old"] * 3 + ["Old"] * 3
    lines = [line.format(n=n, group=group) + "\n" for n, group in enumerate(groups)]
    (tmp_path / "g.csv").write_text(header + "".join(lines), "utf-8")
    [entry] = score(pairs=listed, groups=tmp_path / "g.csv", group_by=column, threshold=0.1)
    groups = entry["conditions"][0]["groups"]
    counts = {name: group["count"] for name, group in groups.items()}
    assert counts == {"=young": 10, "old": 12, "(not listed)": 2}
    faces = [[pixel_embedding(portrait(each, take)) for take, each in enumerate(p)] for p in PAIRS]
    accepted = np.array([first @ second > 0.1 for first, second in faces])
    assert groups["old"]["true_accepts"] == accepted[10:22:2].mean()
    assert groups["old"]["false_accepts"] == accepted[11:22:2].mean()


def test_groups_add_up_and_reach_the_files(packed, tmp_path):
    (tmp_path / "g.csv").write_text("".join(f"{n},{'=a' if n < 50 else 'b'}\n" for n in range(200)))
    [entry] = score(pairs=packed, groups=tmp_path / "g.csv", blocks=[0.3], output=tmp_path)
    covered = entry["conditions"][1]
    a, b = covered["groups"].values()
    assert (a["accuracy"] + 3 * b["accuracy"]) / 4 == pytest.approx(covered["accuracy"])
    assert a["iou"] == b["iou"] == 1
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines()))
    assert [row["group"] for row in rows] == ["", "'=a", "b"] * 2
    assert float(rows[4]["accuracy"]) == a["accuracy"]


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("person0\nperson1\n", None, "two columns"),
        ("ann,old\nbob,young\n", None, "names nothing in .* such as 'person0'"),
        ("who,sex,age\nperson0,f,old\n", None, "--group-by"),
        ("who,sex,age\nperson0,f,old\n", "aeg", "no column 'aeg'.*age"),
        ("person0,old\nperson0,young\n", None, "line 2, puts 'person0' in 'young'"),
    ],
)
def test_an_unclear_table_of_groups_is_refused(listed, tmp_path, text, column, message):
    (tmp_path / "g.csv").write_text(text)
    with pytest.raises(MSMLError, match=message):
        score(pairs=listed, groups=tmp_path / "g.csv", group_by=column)


def test_a_row_number_is_not_taken_for_a_person(tmp_path):
    (tmp_path / "g.csv").write_text(",who,age\n0,1,old\n1,0,young\n")
    with pytest.raises(MSMLError, match="Columns 1 and 2"):
        GroupTable(tmp_path / "g.csv", "age").split([["0000"], ["0001"]], "the probes")


@pytest.mark.parametrize(
    ("text", "people", "expected"),
    [
        ("007,a\n7,b\n", ["7", "007"], ["b", "a"]),
        ("007,a\n7,b\n", ["007", "8"], ["a", "(not listed)"]),
        ("7,a\n", ["7", "007"], ["a", "(not listed)"]),
        ("7.0,a\n8,b\n", ["007", "008"], ["a", "b"]),
        ("Ann,a\nann,b\n", ["ann", "Ann"], ["b", "a"]),
        ('"Lee; Ann","a"\n"Roy; Bo", "b, c"\n', ["Lee; Ann", "Roy; Bo"], ["a", "b, c"]),
        ('"Lee, Ann" a\n"Roy, Bo" "b c"\n', ["Lee, Ann", "Roy, Bo"], ["a", "b c"]),
    ],
)
def test_each_row_of_groups_goes_to_its_own_person(tmp_path, text, people, expected):
    (tmp_path / "g.csv").write_text(text)
    groups = GroupTable(tmp_path / "g.csv").split([[person] for person in people], "the probes")
    assert [group for at in (0, 1) for group in groups if groups[group][at]] == expected


def test_a_row_that_could_be_two_people_is_refused(tmp_path):
    (tmp_path / "g.csv").write_text("ANN,a\n")
    with pytest.raises(MSMLError, match="'ANN', which could be 'Ann' or 'ann'"):
        GroupTable(tmp_path / "g.csv").split([["Ann"], ["ann"]], "the probes")


def test_a_gallery_model_of_another_space_must_be_related(listed, caplog):
    class Unrelated(PixelModel):
        space = "unrelated"

        def embed(self, faces, flip):
            return np.random.default_rng(0).normal(size=(len(faces), 192))

    original, hardened = PixelModel(), Robust()
    original.space = hardened.space = "original"
    options = {"pairs": listed, "gallery": ("original", original)}
    expected = score({"hardened": hardened}, **options)
    assert "space" not in caplog.text
    hardened.space = "a hash of its weights"
    assert score({"hardened": hardened}, **options) == expected
    assert "does not name the embedding space" in caplog.text
    with pytest.raises(MSMLError, match=r"unrelated.*--same-space"):
        score({"other": Unrelated()}, **options)
    assert score({"other": Unrelated()}, **options, same_space=True)[0]["accuracy"] < 0.8
    original.space = Unrelated.space = None
    with pytest.raises(MSMLError, match="unrelated"):
        score({"other": Unrelated()}, **options)


def test_photos_are_aligned_and_pairs_without_a_face_are_listed(faces, models, detector, tmp_path):
    people = sorted((faces / "mfr2/photos").iterdir())[:5]
    photos = [sorted(person.iterdir())[:2] for person in people]
    wall = tmp_path / "wall.png"
    write_image(wall, np.full((160, 160, 3), 200, np.uint8))
    pairs = [(*own, 1) for own in photos] + [(photos[n][0], photos[n - 1][1], 0) for n in range(5)]
    pairs.insert(1, (photos[0][0], wall, 1))
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(pairs)
    sface = {"sface": Recognizer.load(models / "sface.onnx", device="cpu")}
    aligner = Aligner(detector)

    evaluation = evaluate_models(sface, pairs=tmp_path, aligner=aligner)
    [entry] = evaluation.results
    assert entry["left_out"] == [{"pair": 1, "same": True, "files": [str(wall)]}]
    crops = [aligner.face(photo) for own in photos for photo in own]
    first, second = sface["sface"].embed(crops, flip=True).reshape(5, 2, -1).swapaxes(0, 1)
    own, other = (first * second).sum(1), (first * np.roll(second, 1, axis=0)).sum(1)
    assert entry["count"] == 10
    assert 0.9 < entry["conditions"][0]["auc"] == pytest.approx(np.mean(own[:, None] > other))
    assert "1 pair(s) are left out" in str(evaluation) and f"pair 1: {wall}" in str(evaluation)
    assert score(sface, pairs=tmp_path, detector=detector) == evaluation.results


def test_a_gallery_of_photos_is_aligned(faces, detector, tmp_path):
    for person in sorted((faces / "mfr2/photos").iterdir())[:2]:
        (tmp_path / person.name).mkdir()
        for photo in sorted(person.iterdir())[:2]:
            (tmp_path / person.name / photo.name).write_bytes(photo.read_bytes())
    write_image(wall := tmp_path / person.name / "0.png", np.full((90, 160, 3), 200, np.uint8))
    model = PixelModel()
    [entry] = score({"model": model}, identify=tmp_path, aligner=Aligner(detector))
    assert (entry["count"], entry["left_out"]) == (2, [{"files": [str(wall)]}])
    assert [face.shape for face in model.seen] == [(112, 112, 3)] * 4
