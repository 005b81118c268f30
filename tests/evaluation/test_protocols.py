"""The field's protocols, on faces that are angles, so that each answer is worked out by hand."""

import itertools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from msml import MSMLError
from msml.evaluation import evaluate_models
from msml.images import write_image
from msml.inference import Embeddings
from msml.metrics.roc import rank_1_by_distractors


class Compass:
    """A face is one shade of grey, and its embedding points at that many degrees."""

    has_segmentation, space, embedding_size = False, "compass", 2

    def embed(self, faces, flip):
        return pointing([face[0, 0, 0] for face in faces])


def pointing(degrees):
    angles = np.radians(np.array(degrees, float))
    return np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def write(degrees_by_path):
    for path, degrees in degrees_by_path.items():
        write_image(f"{path}.png", np.full((112, 112, 3), degrees, np.uint8))


def score(**options):
    [entry] = evaluate_models({"compass": Compass()}, **options).results
    return entry | entry["conditions"][0]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pku():
    """Nine pairs of one person lie 10° apart and one 90°. Ten of strangers lie 60° apart."""
    write({f"masked/p{n}_0/a": 60 * (n % 2) for n in range(10)})
    write({f"masked/p{n}_1/b": 60 * (n % 2) + (90 if n == 0 else 10) for n in range(10)})
    own = [f"masked/p{n}_{k}/{'ab'[k]}.png" for n in range(10) for k in (0, 1)]
    return own + [f"masked/p{m % 10}_0/a.png" for n in range(10) for m in (n, n + 1)]


def test_a_pku_list_is_one_person_in_its_first_half(pku):
    Path("ver20.list").write_text("\r\n".join(pku))
    found = score(pairs="ver20.list", threshold=0.7)
    assert (found["count"], found["accuracy"]) == (20, 19 / 20)
    assert (found["true_accepts"], found["false_accepts"]) == (0.9, 0)


@pytest.mark.parametrize(
    ("lines", "message"),
    [(slice(36), "line 19 is of p9 and p9"), (slice(39), "lines are missing")],
)
def test_a_pku_list_whose_names_deny_its_halves_is_refused(pku, lines, message):
    Path("ver.list").write_text("\n".join(pku[lines]))
    with pytest.raises(MSMLError, match=message):
        score(pairs="ver.list")


@pytest.fixture
def crowd():
    """Ann's probes have 0 and 2 distractors nearer than her gallery face, and Bob's has 1."""
    write({"gallery/ann/0": 0, "gallery/bob/0": 100})
    write({"probes/ann/1": 5, "probes/ann/2": 30, "probes/bob/1": 110})
    write({"crowd/a": 20, "crowd/b": 45, "crowd/deep/c": 112, "crowd/d": 200})
    return {"identify": "gallery", "probes": "probes"}


@pytest.mark.parametrize("source", ["crowd", "crowd.npz"])
def test_each_distractor_takes_a_rank_and_none_is_a_person(crowd, source):
    Embeddings(3 * pointing([20, 45, 112, 200]), space="compass", mirrored=True).save("crowd.npz")
    assert score(**crowd)["rank_1"] == 1
    found = score(**crowd, distractors=source)
    assert (found["distractors"], found["gallery_people"], found["count"]) == (4, 2, 3)
    assert found["cmc"] == pytest.approx({"1": 1 / 3, "2": 2 / 3, "3": 1, "4": 1, "5": 1, "6": 1})
    # One distractor of the four spares the probes with a chance of 1, 1/2 and 3/4.
    assert found["rank_1_by_distractors"] == pytest.approx({"1": 0.75, "4": 1 / 3})


@pytest.mark.parametrize("source", ["crowd", "crowd.npz"])
def test_known_duplicates_are_left_out(crowd, source):
    names = ["a.png", "b.png", "deep/c.png", "d.png"]
    Embeddings(pointing([20, 45, 112, 200]), names, space="compass").save("crowd.npz")
    Path("noises.txt").write_text("\ufeffDeep\\c.jpg\r\n\r\nelsewhere/a.png\r\n", "utf-8")
    found = score(**crowd, distractors=source, exclude="noises.txt")
    assert (found["distractors"], found["distractors_left_out"]) == (3, 1)
    assert found["rank_1"] == pytest.approx(2 / 3)
    Path("noises.txt").write_text("elsewhere/a.png\n")
    with pytest.raises(MSMLError, match="names none of the images"):
        score(**crowd, distractors=source, exclude="noises.txt")


def test_a_probe_or_gallery_face_is_no_distractor(crowd):
    assert score(**crowd, distractors=".")["cmc"] == score(**crowd, distractors="crowd")["cmc"]


def test_in_megaface_each_face_of_a_person_stands_alone_in_turn():
    write({"scrub/ann/0": 0, "scrub/ann/1": 10, "scrub/ann/2": 40, "crowd/a": 25})
    write({"scrub/bob/0": 3, "scrub/bob/1": 12})
    found = score(identify="scrub", distractors="crowd", each_in_turn=True)
    # Of Ann's six searches only 0→10 and 10→0 succeed. Both of Bob's do, as Ann is not there.
    assert found["cmc"] == {"1": 4 / 8, "2": 1}


def test_rank_1_among_fewer_distractors_is_the_mean_over_all_subsets():
    subsets = list(itertools.combinations(range(12), 10))
    spared = [
        np.mean([not set(range(ahead)) & set(each) for each in subsets]) for ahead in range(4)
    ]
    curve = rank_1_by_distractors(np.array([True] * 4 + [False]), np.array([0, 1, 2, 3, 0]), 12)
    assert curve["10"] == pytest.approx(sum(spared) / 5)


def test_embeddings_of_another_model_are_no_distractors(crowd):
    Embeddings(pointing([20]), space="another").save("crowd.npz")
    with pytest.raises(MSMLError, match="--same-space"):
        score(**crowd, distractors="crowd.npz")
    assert score(**crowd, distractors="crowd.npz", same_space=True)["distractors"] == 1
    Path("crowd.npz").write_bytes(Path("crowd.npz").read_bytes()[:200])
    with pytest.raises(MSMLError, match="damaged"):
        score(**crowd, distractors="crowd.npz")


def test_an_embedding_file_is_never_all_in_memory(crowd):
    class Wide(Compass):
        embedding_size = 256

        def embed(self, faces, flip):
            return np.tile(super().embed(faces, flip), 128)

    np.savez("crowd.npz", embeddings=np.tile(pointing([250]), (100_000, 128)), space="compass")
    tracemalloc.start()
    try:
        [entry] = evaluate_models({"wide": Wide()}, **crowd, distractors="crowd.npz").results
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (entry["distractors"], entry["rank_1"]) == (100_000, 1)
    assert peak < Path("crowd.npz").stat().st_size / 2


@pytest.mark.parametrize(
    "probes", ["ar/*-08.png", "sunglasses.txt", [["ar/ann-08.png", "ar/bob-08.png"]]]
)
def test_probes_are_chosen_from_the_gallerys_folder_and_leave_the_gallery(probes):
    write({"ar/ann-01": 0, "ar/ann-08": 10, "ar/bob-01": 100, "ar/bob-08": 40})
    Path("sunglasses.txt").write_text("ar/ann-08.png\nar/bob-08.png\n")
    found = score(identify="ar", probes=probes, people_from_names=True)
    assert (found["count"], found["rank_1"]) == (2, 0.5)


def test_sessions_may_be_folders_within_each_persons():
    write({"ar/ann/one/a": 0, "ar/ann/two/a": 10, "ar/bob/one/a": 100, "ar/bob/two/a": 40})
    assert score(identify="ar/*/one", probes="ar/*/two")["rank_1"] == 0.5


def test_in_one_folder_as_gallery_and_probes_no_image_meets_itself():
    write({"all/ann/0": 0, "all/ann/1": 50, "all/bob/0": 60, "all/bob/1": 65, "all/cy/0": 150})
    Path("link").symlink_to("all")
    found = score(identify="all", probes="link")
    assert (found["count"], found["strangers"], found["rank_1"]) == (4, 1, 3 / 4)
    found = score(all_pairs="all", probes="link", threshold=0.9)
    assert (found["true_accepts"], found["false_accepts"]) == (1 / 2, 2 / 8)


def test_the_first_chosen_rate_is_the_headline():
    write({"gallery/ann/0": 0, "gallery/bob/0": 100, "probes/ann/1": 10, "probes/ann/2": 60})
    write({"probes/bob/1": 90, "probes/bob/2": 170})
    # One person's pairs lie 10°, 60°, 10° and 70° apart, and strangers' 90°, 40°, 90° and 170°.
    evaluation = evaluate_models(
        {"m": Compass()}, all_pairs="gallery", probes="probes", far=[0.25, 0.2]
    )
    [entry] = evaluation.results
    assert entry["conditions"][0]["tar_at_far"] == {"2.5e-01": 1, "2e-01": 0.5}
    assert (entry["far"], entry["tar"], entry["conditions"][0]["auc"]) == (0.25, 1, 14 / 16)
    assert "m reaches 100.0% TAR at FAR 2.5e-1 " in str(evaluation)
