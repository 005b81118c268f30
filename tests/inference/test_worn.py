"""What the ready-made re-aligner gives any model: better crops from photos, and what is worn."""

import json
import shutil

import numpy as np
import pytest

from msml import Gallery, Recognizer
from msml.cli import align, verify
from msml.image_files import find_images
from msml.images import read_image
from msml.inference import Aligner
from msml.inference.photos.alignment import align_face, place_faces


def share_called(kinds, folder, step=1):
    return np.isin(place_faces([*map(read_image, find_images(folder)[::step])]).worn, kinds).mean()


def test_real_covers_are_told_from_bare_faces(faces):
    assert share_called(["sunglasses"], faces / "rof/sunglasses", 4) > 0.85
    assert share_called(["mask"], faces / "mfr2/masked") > 0.9
    for folder in [faces / "cfp/profile", *(faces / "groups").glob("*/")]:
        assert share_called(["bare"], folder) > 0.95


def test_covered_faces_are_cut_better_and_bare_ones_as_ever(faces, models, detector):
    files = find_images(faces / "mfr2/photos")
    model, aligner = Recognizer.load(models / "mobilefacenet.onnx"), Aligner(detector)
    model.align, plain = False, Aligner(detector, realign=False)
    found = [aligner.faces(file)[0] for file in files]
    by_points = [
        align_face(read_image(f), each.points) for f, each in zip(files, found, strict=True)
    ]
    is_same = np.array([(a.image == b).all() for a, b in zip(found, by_points, strict=True)])
    is_bare = np.array([each.worn == "bare" for each in found])
    assert is_same[is_bare].mean() > 0.95 and is_same[~is_bare].mean() < 0.1
    assert (plain.face(files[is_same.argmin()]) == by_points[is_same.argmin()]).all()

    people = np.array([file.parent.name for file in files])
    before, after = model.embed(by_points), model.embed([each.image for each in found])
    same = people[~is_bare, None] == people[is_bare]
    leads = []
    for probes in (before, after):
        cosines = probes[~is_bare] @ before[is_bare].T
        leads.append(cosines[same].mean() - np.quantile(cosines[~same], 0.99))
    assert leads[1] > leads[0] + 0.02


@pytest.mark.parametrize("options", [{"size": 224}, {"size": 128, "template": "insightface"}])
def test_other_crops_are_corrected_alike(options, faces, detector):
    photo = find_images(faces / "mfr2/photos")[0]
    usual, plain, other = (
        Aligner(detector, **each).face(photo) for each in ({}, {"realign": False}, options)
    )
    inner = other[::2, ::2] if len(other) == 224 else other[:112, 8:120]
    assert np.abs(inner - usual.astype(int)).mean() < 0.3 * np.abs(inner - plain.astype(int)).mean()


def test_verdicts_names_and_crops_say_what_is_worn(faces, models, detector, tmp_path, capsys):
    photos, sface = tmp_path / "photos", models / "sface.onnx"
    photos.mkdir()
    for name, file in zip(("masked", "bare"), find_images(faces / "mfr2/photos"), strict=False):
        shutil.copyfile(file, photos / f"{name}{file.suffix}")
    files, flags = sorted(photos.iterdir()), ["--detector", str(detector)]
    assert verify.main([*map(str, [sface, *files]), *flags]) == 0
    assert [each.split(", ")[-1] for each in capsys.readouterr().out.splitlines()[-2:]] == [
        "bare",
        "in a mask",
    ]

    for folder, more in [("on", []), ("on", []), ("off", ["--no-realign"])]:
        assert align.main([str(photos), str(tmp_path / folder), "--json", *flags, *more]) == 0
        assert json.loads(capsys.readouterr().out)["worn"] == {
            "bare.jpg": "bare",
            "masked.jpg": "mask",
        }
    on, off = ([*map(read_image, sorted((tmp_path / each).iterdir()))] for each in ("on", "off"))
    assert [(a == b).all() for a, b in zip(on, off, strict=True)] == [True, False]

    with Gallery(tmp_path / "people.db", Recognizer.load(sface)) as gallery:
        gallery.add("Ann", on[:1])
        assert [each.worn for each in gallery.identify(on, threshold=0.3)] == ["bare", "mask"]
