import json

import numpy as np
import pytest
import torch
from PIL import Image

from msml import Recognizer
from msml.cli import snapshot
from msml.cli.snapshot import main
from msml.images import read_image, resize, write_image
from msml.models import load_model, save_weights
from tests.evaluation.fakes import PixelModel, portrait, save_tiny_model, write_people
from tests.models.helpers import tiny_network, with_repairs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model") / "model.safetensors")


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("people"), range(8), range(2))


def covered(folder, kind):
    return np.array([Image.open(path) for path in sorted(folder.glob(f"*_{kind}.png"))]) == 0


def test_reported_iou_is_that_of_the_written_masks(model, people, tmp_path, capsys):
    assert main([model, str(people), "--output", str(tmp_path), "--occ", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    predicted, truth = covered(tmp_path, "seg"), covered(tmp_path, "gt_occ")
    assert report["faces"] == len(truth) == 16
    assert truth.any(axis=(1, 2)).all()
    assert 0 < report["iou"] == pytest.approx((predicted & truth).sum() / (predicted | truth).sum())


def test_limit_spreads_over_the_input(model, people, tmp_path):
    assert main([model, str(people), "--output", str(tmp_path), "--limit", "2"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"sheet.png"} | {
        f"person{person}_0_{kind}.png" for person in (0, 4) for kind in ("face", "seg", "overlay")
    }


def test_the_sheet_by_stage_shows_each_map_and_mask_beside_its_face(model, people, tmp_path):
    arguments = [model, str(people), "--output", str(tmp_path), "--limit", "2", "--occ"]
    assert main([*arguments, "--by-stage"]) == 0
    faces = np.stack([read_image(path) for path in sorted(tmp_path.glob("*_face.png"))])
    network = load_model(model).network
    seen = np.stack([resize(face, Recognizer(network).face_size) for face in faces])
    with torch.no_grad():
        output = network(network.preprocess(torch.from_numpy(seen)), by_stage=True)
    sheet = read_image(tmp_path / "stages.png")
    assert sheet.shape[1] == 2 * 28 + 10 * 150 - 10
    for column, values in enumerate(
        [*output.segmentation_maps.values(), *output.fm_masks.values()]
    ):
        expected, left = values.abs().mean(1).numpy(), 28 + 150 * (column + 2)
        cells = ((np.arange(expected.shape[-1]) + 0.5) * 140 / expected.shape[-1]).astype(int)
        # This colour map's green rises all the way.
        green = [sheet[132 + 150 * row + cells][:, left + cells, 1] for row in (0, 1)]
        assert np.corrcoef(np.ravel(green), expected.ravel())[0, 1] > 0.95
    assert main(arguments) == 0 and not (tmp_path / "stages.png").exists()


def test_a_hardened_model_has_no_sheet_by_stage(people, tmp_path, capsys):
    save_weights(file := tmp_path / "m.safetensors", with_repairs(tiny_network(segmentation=False)))
    assert main([str(file), str(people), "--output", str(tmp_path / "out"), "--by-stage"]) == 1
    assert "hardened" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_plain_model_is_refused(people, tmp_path, capsys):
    plain = save_tiny_model(tmp_path / "plain.safetensors", segmentation=False)
    assert main([plain, str(people), "--output", str(tmp_path / "out")]) == 1
    assert "plain.safetensors has no segmentation branch" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_output_within_the_input_is_refused(model, people, capsys):
    assert main([model, str(people), "--output", str(people / "out")]) == 1
    assert "inside the input" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sheet.png", "person0_0_face.png", "person0_0_gt_occ.png"])
def test_only_earlier_snapshots_are_replaced_unasked(model, people, tmp_path, capsys, name):
    arguments = [model, str(people), "--output", str(tmp_path), "--limit", "1"]
    write_image(tmp_path / name, portrait(9, 9))
    own = (tmp_path / name).read_bytes()
    assert main(arguments) == 1 and "--overwrite" in capsys.readouterr().err
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [own]
    assert main([*arguments, "--overwrite"]) == main(arguments) == 0


def test_the_share_called_covered_is_given_for_each_subfolder(tmp_path, monkeypatch, capsys):
    # The box has 58 rows of 48 pixels, so 5 rows are under a tenth and 6 are over.
    black_rows = {"hats": [(0, 42), (0, 47)], "masks": [(94, 112), (70, 112), (95, 112), (0, 48)]}
    for folder, faces in black_rows.items():
        for number, rows in enumerate(faces):
            face = portrait(number, 0, 112)
            face[slice(*rows)] = 0
            write_image(tmp_path / "in" / folder / f"{number}.png", face)
    monkeypatch.setattr(snapshot, "load_recognizer", lambda name, args: PixelModel())
    arguments = ["model", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--by-folder"]
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    shares = {
        name: (row["faces"], row["called_covered"]) for name, row in report["folders"].items()
    }
    assert (report["called_covered"], shares) == (0.5, {"hats": (2, 0), "masks": (4, 0.75)})
    assert main(arguments) == 0
    assert "75.0%" in capsys.readouterr().out
