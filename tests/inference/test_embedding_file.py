import os

import numpy as np
import pytest

from msml.errors import MSMLError
from msml.inference import Embeddings

ROWS = np.eye(3, 4, dtype=np.float32)
NAMES = ["ann/1.jpg", "train/7", "café.png"]


def test_every_field_comes_back(tmp_path):
    saved = Embeddings(ROWS, NAMES, ["a", "b\udcff", ""], ["ann", "", "7"], "x", False, ROWS, ROWS)
    saved.save(tmp_path / "e.npz")
    np.testing.assert_equal(vars(Embeddings.load(tmp_path / "e.npz")), vars(saved))


def test_version_1_opens_and_claims_nothing_that_it_does_not_know(tmp_path):
    np.savez(tmp_path / "e.npz", embeddings=ROWS, names=np.array(NAMES))
    old = Embeddings.load(tmp_path / "e.npz")
    assert (old.names, old.people, old.space, old.mirrored) == (NAMES, ["ann", "", ""], None, None)
    np.testing.assert_array_equal(old.embeddings, ROWS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, "Upgrade"),
        ({"format_version": 2}, "paths"),
        ({"names": np.array(NAMES, object)}, "pickle"),
        ({"names": NAMES[:2]}, "3 embeddings, but 2 names"),
        ({"embeddings": ROWS[0]}, "shape"),
        ({"embeddings": ROWS * np.nan}, "NaN"),
        ({"embeddings": ROWS.astype(float) * 1e200}, "too large"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, changes, message):
    np.savez(tmp_path / "e.npz", **{"embeddings": ROWS, "names": NAMES} | changes)
    with pytest.raises(MSMLError, match=rf"e\.npz.*{message}"):
        Embeddings.load(tmp_path / "e.npz")


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "e.npz").write_text("text")
    with pytest.raises(MSMLError, match="no file of msml-embed"):
        Embeddings.load(tmp_path / "e.npz")


def test_a_program_needs_only_its_embeddings_and_gets_a_private_file(tmp_path):
    Embeddings([[1.0, 0], [0, 1]], people=["ann", "bob"]).save(tmp_path / "e.npz")
    assert Embeddings.load(tmp_path / "e.npz").people == ["ann", "bob"]
    assert os.name != "posix" or (tmp_path / "e.npz").stat().st_mode & 0o777 == 0o600
