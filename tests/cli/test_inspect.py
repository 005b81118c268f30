import json
import pickle

import pytest

from msml.cli.inspect import main
from tests.data.builders import jpeg, read_files, record_set, write_files


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return code, out and json.loads(out), err

    return run


def test_a_record_set(run, formats):
    code, report, _ = run(formats / "masked")
    assert (code, report["images"], report["classes"], report["rendered_masks"]) == (0, 8, 3, 8)
    assert report["images_per_person"] == {"min": 2, "median": 3, "max": 3}
    assert (report["sizes"], report["damaged"]) == ({"112x112": 8}, [])


def test_damage_and_labels_out_of_range_are_listed_by_key(tmp_path, capsys):
    records = {4: (0, jpeg(4)), 5: (0, jpeg(5)[:800]), 6: (10, jpeg(6)), 7: (-1, jpeg(7))}
    (record_set(tmp_path, records) / "property").write_text("10,32,32")
    assert main([str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert "key 5: the image is damaged" in out
    assert "key 7: the label -1 is outside 0-1" in out
    assert "2 of the 4 images" in err and "states 10 classes" in err


def test_a_folder_of_people(run, tmp_path):
    _, report, _ = run(write_files(tmp_path, {"a/1.jpg": jpeg(0), "b/1.jpg": jpeg(1)}))
    assert (report["kind"], report["images"], report["classes"]) == ("image folder", 2, 2)


def test_a_pair_file_is_described_and_unpacked(run, tmp_path):
    a, b, c = map(jpeg, range(3))
    (tmp_path / "dev.bin").write_bytes(pickle.dumps(([a, b, a, c], [True, False])))
    _, report, _ = run(tmp_path / "dev.bin", "--unpack", tmp_path / "out")
    assert (report["pairs"], report["same"], report["distinct_images"]) == (2, 1, 3)
    assert read_files(tmp_path / "out") == {
        "same/0_a.jpg": a,
        "same/0_b.jpg": b,
        "different/1_a.jpg": a,
        "different/1_b.jpg": c,
    }


def test_unpacking_stays_in_its_folder_and_overwrites_nothing(run, tmp_path):
    folder = record_set(tmp_path / "set", {9: (0, jpeg(0)), 10: (1, jpeg(1))})
    (folder / "people.json").write_text('{"format_version": 1, "people": ["../up", "bob"]}')
    run(folder, "--unpack", tmp_path / "out")
    assert read_files(tmp_path / "out") == {"0/09.jpg": jpeg(0), "bob/10.jpg": jpeg(1)}
    code, _, err = run(folder, "--unpack", tmp_path / "out")
    assert code == 1 and "already exists" in err


def test_a_missing_path_is_named(run, tmp_path):
    code, _, err = run(tmp_path / "gone")
    assert code == 1 and "gone does not exist" in err


def test_a_run_folder_is_a_model_despite_its_snapshots(run, tmp_path):
    from msml.config.model import ModelConfig
    from msml.models import Network
    from msml.models.weights import save_weights

    write_files(tmp_path, {"snapshots/1_face.jpg": jpeg(0)})
    network = Network(ModelConfig(input_size=32, width=0.125, segmentation={"width": 0.125}))
    save_weights(tmp_path / "model.safetensors", network, threshold=0.25)
    code, report, _ = run(tmp_path)
    assert (code, report["input_size"], report["cosine_threshold"]) == (0, 32, 0.25)
