import numpy as np
from PIL import Image

from msml.evaluation import write_snapshots
from tests.evaluation.fakes import PixelModel, portrait


def read(path):
    return np.array(Image.open(path))


def test_masks_are_black_where_covered(tmp_path):
    face, truth = portrait(0, 0), np.zeros((32, 32), bool)
    face[:10], truth[:12] = 0, True
    sheet = write_snapshots(PixelModel(), face[None], ["ann"], tmp_path, truth[None])
    np.testing.assert_array_equal(read(tmp_path / "ann_face.png"), face)
    assert read(tmp_path / "ann_seg.png")[:, 0].tolist() == [0] * 10 + [255] * 22
    assert read(tmp_path / "ann_gt_occ.png")[:, 0].tolist() == [0] * 12 + [255] * 20
    tinted = (read(tmp_path / "ann_overlay.png") != face).any(axis=2)
    assert tinted[:, 0].tolist() == [True] * 10 + [False] * 22
    np.testing.assert_array_equal(read(tmp_path / "sheet.png"), sheet)

    write_snapshots(PixelModel(), [face], ["ann"], tmp_path)
    assert not (tmp_path / "ann_gt_occ.png").exists()


def test_every_face_gets_files_of_its_own_inside_the_folder(tmp_path):
    names = ["a/b.jpg", "a/b.png", "A_B", "../up.jpg", "数据/café.jpg", "é" * 300]
    faces = [portrait(person, 0, side=32 + person // 2) for person in range(len(names))]
    write_snapshots(PixelModel(), faces, names, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    stems = ["a_b", "a_b-2", "A_B-3", "up", "数据_café", "é" * 90]
    for stem, face in zip(stems, faces, strict=True):
        np.testing.assert_array_equal(read(tmp_path / "out" / f"{stem}_face.png"), face)
