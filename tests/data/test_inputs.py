import numpy as np
import pytest

from msml.data.inputs import open_inputs
from msml.data.packing import write_record_set
from msml.data.pairs import write_pairs
from msml.errors import MSMLError
from tests.data.builders import decode, encode, jpeg, write_files


def test_red_is_channel_0_from_every_source(tmp_path):
    red = encode(np.full((16, 16, 3), (255, 0, 0), np.uint8))
    write_files(tmp_path, {"red.jpg": red, "people/ann/1.jpg": red})
    write_record_set(tmp_path / "set", [("ann", [red])])
    write_pairs(tmp_path / "dev.bin", [red, red], [True])
    inputs = open_inputs([tmp_path / name for name in ("red.jpg", "people", "set", "dev.bin")])
    assert list(inputs.names) == ["red.jpg", "people/ann/1.jpg", "train/1", "dev/0", "dev/1"]
    for index in range(5):
        assert (inputs.image(index) == (254, 0, 0)).all()


def test_one_folder_is_named_from_within_and_read_on_demand(tmp_path):
    inputs = open_inputs([write_files(tmp_path, {"ann/1.jpg": b"damaged", "bob/1.jpg": jpeg(1)})])
    assert inputs.names[:] == ["ann/1.jpg", "bob/1.jpg"]
    np.testing.assert_array_equal(inputs.image(1), decode(jpeg(1)))


def test_one_path_needs_no_list(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"ab/ann/1.jpg": jpeg(0), "a/2.jpg": jpeg(1)}))
    assert open_inputs("ab").names[:] == open_inputs(tmp_path / "ab").names[:] == ["ann/1.jpg"]


def test_names_never_clash_or_lead_upwards(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a/x.jpg": jpeg(0), "b/X.jpg": jpeg(1)}) / "a")
    inputs = open_inputs(["x.jpg", "../b/X.jpg", ".", "../a"])
    assert list(inputs.names) == ["x.jpg", "X-2.jpg", "a/x.jpg", "a-2/x.jpg"]


@pytest.mark.parametrize(("name", "message"), [("gone", "does not exist"), ("", "no images")])
def test_an_input_without_images_is_refused(tmp_path, name, message):
    with pytest.raises(MSMLError, match=message):
        open_inputs([tmp_path / name])
