import tracemalloc

import numpy as np
import pytest
from PIL import Image

from msml import MSMLError
from msml.data.formats.recordio import write_records
from msml.data.packing import pack_folders
from msml.inference.photos.reader import FaceReader
from msml.metrics import similarity as core
from tests.evaluation.fakes import PixelModel, pixel_embedding, png, portrait, score, write_people


def search_gallery(*sides):
    return core.AllAgainstAll(*sides).search()


def plain_search(enrolled, probes):
    """Each probe's similarity to each enrolled person."""
    gallery = np.array([pixel_embedding(portrait(person, 0)) for person in enrolled])
    return np.array([gallery @ pixel_embedding(portrait(*probe)) for probe in probes])


def plain_ranks(enrolled, probes):
    rows = zip(plain_search(enrolled, probes), probes, strict=True)
    return np.array([list(np.argsort(-row)).index(person) + 1 for row, (person, _) in rows])


def test_people_are_ranked_by_their_best_face(monkeypatch):
    monkeypatch.setattr(core, "_SCORES_AT_ONCE", 1)
    angles = np.radians([0, 10, 20, 90, 30])
    gallery = np.column_stack([np.cos(angles), np.sin(angles)])
    people = ["cy", "cy", "al", "bo", "bo"]
    found = search_gallery(np.array([[1.0, 0]] * 3), ["al", "bo", "cy"], gallery, people)
    assert found.rank.tolist() == [2, 3, 1]
    assert (found.genuine_face.tolist(), found.impostor_face.tolist()) == ([2, 4, 0], [0, 0, 2])


def test_a_model_with_one_answer_for_all_ranks_last():
    assert search_gallery(np.ones((1, 4)), [0], np.ones((7, 4)), np.arange(7)).rank == [7]


def test_one_folder_or_record_set_enrols_each_persons_first_face(tmp_path):
    ranks = plain_ranks(range(20), [(person, take) for person in range(20) for take in (1, 2)])
    with write_records(tmp_path / "train.rec") as writer:
        for key in range(60):
            writer.write(key, key // 3, png(portrait(key // 3, key % 3)))
    for source in (tmp_path / "train.rec", write_people(tmp_path / "faces", range(20), range(3))):
        [figures] = score(identify=source)[0]["conditions"]
        assert figures["rank_1"] == np.mean(ranks == 1) < figures["rank_5"] == np.mean(ranks <= 5)
        assert figures["false_matches"] is figures["tpir_at_fpir"]["1e-01"] is None


def test_strangers_give_open_set_scores(tmp_path):
    gallery = write_people(tmp_path / "gallery", range(20), [0])
    probes = write_people(tmp_path / "probes", range(5, 40), [1, 2])
    known = [(person, take) for person in range(5, 20) for take in (1, 2)]
    scores = plain_search(range(20), known)
    right = plain_ranks(range(20), known) == 1
    strangers = [(person, take) for person in range(20, 40) for take in (1, 2)]
    matches = plain_search(range(20), strangers).max(axis=1)
    within = [limit for limit in matches if np.mean(matches > limit) <= 0.1]

    [entry] = score(identify=gallery, probes=probes, threshold=0.45)
    [figures] = entry["conditions"]
    assert (entry["count"], entry["strangers"], entry["rank_1"]) == (30, 40, right.mean())
    expected = np.mean(right & (scores.max(axis=1) > min(within)))
    assert 0 < figures["tpir_at_fpir"]["1e-01"] == expected < right.mean()
    assert figures["true_identifications"] == np.mean(right & (scores.max(axis=1) > 0.45))
    assert 0 < figures["false_matches"] == np.mean(matches > 0.45) < 1
    assert figures["unmeasurable_rates"] == ["1e-02", "1e-03"]


def test_sets_that_were_packed_apart_are_matched_by_name(tmp_path):
    gallery = write_people(tmp_path / "gallery", range(9), [0])
    probes = write_people(tmp_path / "probes", range(1, 9), [1, 2])
    (probes / "person8").rename(probes / "PERSON8")
    ranks = plain_ranks(range(9), [(person, take) for person in range(1, 9) for take in (1, 2)])
    pack_folders(gallery, tmp_path / "a")
    pack_folders(probes, tmp_path / "b")
    for enrolled in (gallery, tmp_path / "a"):
        assert score(identify=enrolled, probes=tmp_path / "b")[0]["rank_1"] == np.mean(ranks == 1)
    assert np.mean(ranks == 1) > 0.5

    (tmp_path / "b/people.json").unlink()
    with pytest.raises(MSMLError, match="numbered differently"):
        score(identify=tmp_path / "a", probes=tmp_path / "b")
    with pytest.raises(MSMLError, match="labels and no names"):
        score(identify=gallery, probes=tmp_path / "b")


def test_a_covered_gallery_does_not_share_the_probes_blocks(tmp_path):
    gallery, copies = (write_people(tmp_path / name, range(20), [0]) for name in "ab")
    [entry] = score(identify=gallery, probes=copies, blocks=[0.5], cover="both")
    assert entry["rank_1"] == 1 and entry["conditions"][1]["rank_1"] < 0.5


def test_memory_does_not_grow_with_the_number_of_large_photos(tmp_path):
    class Forgetful:
        has_segmentation = False

        def embed(self, faces, flip):
            return np.stack([face[0, :8, 0] for face in faces]).astype(np.float32)

    Image.new("RGB", (2000, 1500), "tan").save(tmp_path / "photo.jpg")
    for number in range(24):
        (tmp_path / "people" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"people/{number % 2}/{number}.jpg").hardlink_to(tmp_path / "photo.jpg")
    tracemalloc.start()
    try:
        score({"model": Forgetful()}, identify=tmp_path / "people", aligner=FaceReader(align=False))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * 2000 * 1500 * 3


def test_sets_that_cannot_be_ranked_are_refused(tmp_path):
    gallery, model = write_people(tmp_path / "gallery", range(3), [0]), PixelModel()
    for options, message in (
        ({"identify": gallery}, "leaves no probes"),
        ({"identify": gallery, "probes": write_people(tmp_path / "x", [8, 9], [0])}, "Nobody in"),
        ({"identify": gallery / "person0"}, "who is who"),
        ({"identify": gallery, "people_from_names": True}, r"0\.png does not say whose"),
        ({"all_pairs": write_people(tmp_path / "y", [1], [0, 1])}, "one person"),
    ):
        with pytest.raises(MSMLError, match=message):
            score({"model": model}, **options)
    assert not model.seen
