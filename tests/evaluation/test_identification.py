import numpy as np
import pytest

from msml import MSMLError
from msml.data.recordio import write_records
from msml.evaluation import identification
from msml.evaluation.comparison import Study
from msml.evaluation.conditions import CLEAN, build_conditions
from msml.evaluation.identification import Identification, load_people, rank_probes
from tests.evaluation.fakes import PixelModel, pixel_embedding, png, portrait, write_people


def outcome(gallery, probes=None, condition=CLEAN, **settings):
    study = Study(["model"], {"model": PixelModel()}, **settings)
    return Identification(*load_people(gallery, probes), study).outcome("model", condition)


def plain_ranks(enrolled, probes):
    ranks = []
    for person, take in probes:
        probe = pixel_embedding(portrait(person, take))
        ranking = sorted(enrolled, key=lambda other: -probe @ pixel_embedding(portrait(other, 0)))
        ranks.append(ranking.index(person) + 1)
    return np.array(ranks)


def test_people_are_ranked_by_their_best_face(monkeypatch):
    monkeypatch.setattr(identification, "_SCORES_AT_ONCE", 1)
    angles = np.radians([0, 10, 20, 90, 30])
    gallery = np.column_stack([np.cos(angles), np.sin(angles)])
    people = np.array(["cy", "cy", "al", "bo", "bo"])
    ranks = rank_probes(np.array([[1.0, 0]] * 3), np.array(["al", "bo", "cy"]), gallery, people)
    assert ranks.tolist() == [2, 3, 1]


def test_a_model_with_one_answer_for_all_ranks_last():
    assert rank_probes(np.ones((1, 4)), np.array([0]), np.ones((7, 4)), np.arange(7)) == [7]


def test_one_folder_or_record_set_enrols_each_persons_first_face(tmp_path):
    ranks = plain_ranks(range(20), [(person, take) for person in range(20) for take in (1, 2)])
    with write_records(tmp_path / "train.rec") as writer:
        for key in range(60):
            writer.write(key, key // 3, png(portrait(key // 3, key % 3)))
    for source in (tmp_path / "train.rec", write_people(tmp_path / "faces", range(20), range(3))):
        figures = outcome(source).figures
        assert figures["rank_1"] == np.mean(ranks == 1) < figures["rank_5"] == np.mean(ranks <= 5)


def test_probes_are_matched_by_name_and_strangers_are_counted(tmp_path, caplog):
    gallery = write_people(tmp_path / "gallery", range(9), [0])
    probes = write_people(tmp_path / "probes", [3, 5, 8, 77], [1, 2])
    ranks = plain_ranks(range(9), [(person, take) for person in (3, 5, 8) for take in (1, 2)])
    np.testing.assert_array_equal(outcome(gallery, probes).trials["rank_1"], ranks == 1)
    assert "2 probe(s)" in caplog.text


def test_a_covered_gallery_does_not_share_the_probes_blocks(tmp_path):
    faces = write_people(tmp_path, range(20), [0])
    block = build_conditions([0.5], "black", [], None)[1]
    assert outcome(faces, faces).figures["rank_1"] == 1
    assert outcome(faces, faces, block, cover="both").figures["rank_1"] < 0.5


def test_sets_that_cannot_be_ranked_are_refused(tmp_path):
    gallery = write_people(tmp_path / "gallery", range(3), [0])
    with pytest.raises(MSMLError, match="leaves no probes"):
        load_people(gallery, None)
    with pytest.raises(MSMLError, match="Nobody in"):
        load_people(gallery, write_people(tmp_path / "others", [8, 9], [0]))
    with pytest.raises(MSMLError, match="who is who"):
        load_people(gallery / "person0", None)
