import numpy as np
import pytest

from msml import MSMLError
from msml.evaluation import evaluate_models, paired_interval, score_all_pairs
from msml.images import write_image
from msml.metrics import similarity as core
from tests.evaluation.fakes import PixelModel, pixel_embedding, portrait, score, write_people

PEOPLE = 50


class SeesOnlyBlocks(PixelModel):
    """Gives all covered faces one embedding."""

    def embed(self, faces, flip=False):
        embeddings = super().embed(faces, flip)
        embeddings[[(face == 0).any() for face in faces]] = 1
        return embeddings


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    return {
        "all_pairs": write_people(root / "gallery", range(PEOPLE), [0]),
        "probes": write_people(root / "probes", range(PEOPLE), [1, 2]),
    }


def best_within(rate, similarity, same):
    """By trying every threshold."""
    threshold = min(t for t in similarity[~same] if np.mean(similarity[~same] > t) <= rate)
    return threshold, np.mean(similarity[same] > threshold)


@pytest.fixture(scope="module")
def plain():
    probes = [(person, take) for person in range(PEOPLE) for take in (1, 2)]
    gallery = np.array([pixel_embedding(portrait(person, 0), False) for person in range(PEOPLE)])
    similarity = np.array([gallery @ pixel_embedding(portrait(*each), False) for each in probes])
    return similarity, np.array(probes)[:, :1] == np.arange(PEOPLE)


def test_scores_in_blocks_equal_a_search_over_all_thresholds(monkeypatch):
    monkeypatch.setattr(core, "_SCORES_AT_ONCE", 200)
    rng = np.random.default_rng(0)
    people, centres = rng.integers(0, 30, 130), rng.normal(size=(30, 16))
    faces = centres[people] + rng.normal(size=(130, 16))
    scores = score_all_pairs(faces[:80], people[:80], faces[80:], people[80:])
    faces /= np.linalg.norm(faces, axis=1, keepdims=True)
    similarity, same = faces[:80] @ faces[80:].T, people[:80, None] == people[80:]
    assert (scores.threshold, scores.tar) == pytest.approx(best_within(1e-3, similarity, same))
    assert scores.tar_at_far[1e-2] == best_within(1e-2, similarity, same)[1] > scores.tar > 0
    wins = np.mean(similarity[same][:, None] > similarity[~same])
    assert scores.roc.auc == pytest.approx(wins, abs=1e-4)
    assert scores.roc.true_accepts_at(0.1) == best_within(0.1, similarity, same)[1]


def test_one_answer_for_all_accepts_nobody():
    assert score_all_pairs(np.ones((9, 4)), range(9), np.ones((9, 4)), range(9)).tar == 0
    with pytest.raises(MSMLError, match="one person"):
        score_all_pairs(np.ones((9, 4)), range(8), np.ones((9, 4)), range(9))


def test_folders_are_scored_without_mirrors_at_the_bare_faces_threshold(sets, plain):
    threshold, tar = best_within(1e-3, *plain)
    models = {"original": PixelModel(), "other": SeesOnlyBlocks()}
    evaluation = evaluate_models(models, **sets, gallery="original", blocks=[0.3])
    original, other = evaluation.results
    assert "accepts more impostors with both faces occluded under block 30%" in str(evaluation)
    worst = "other accepts 1000.0 in 1,000 impostors under block 30%, with both faces occluded."
    assert worst in str(evaluation)
    assert (original["tar"], original["threshold"]) == pytest.approx((tar, threshold), abs=1e-5)
    clean, covered = other["conditions"]
    assert clean["false_accepts"] == pytest.approx(4 / 4900)
    assert clean["unmeasurable_rates"] == ["1e-04"]
    assert covered["fixed_threshold"] == original["threshold"]
    assert covered["false_accepts"] < 0.05 and covered["false_accepts_both_covered"] == 1
    assert covered["versus_first"]["false_accepts_both_covered"]["low"] > 0.5
    assert clean["false_accepts_both_covered"] is None


def test_the_gallery_goes_through_the_gallery_model(sets):
    class Mirrored(PixelModel):
        def embed(self, faces, flip=False):
            return super().embed([face[:, ::-1] for face in faces], flip)

    [alone] = score({"mirrored": Mirrored()}, **sets)
    [mixed] = score(
        {"mirrored": Mirrored()}, **sets, gallery=("original", PixelModel()), same_space=True
    )
    assert mixed["tar"] < 0.05 < alone["tar"]


def test_people_may_be_in_the_file_names(tmp_path, plain):
    for person in range(PEOPLE):
        for take, folder in enumerate(["bare", "masked", "masked"]):
            write_image(tmp_path / folder / f"a_{person}_{take}.png", portrait(person, take))
    folders = {"all_pairs": tmp_path / "bare", "probes": tmp_path / "masked"}
    assert score(**folders, people_from_names=True)[0]["tar"] == best_within(1e-3, *plain)[1]
    with pytest.raises(MSMLError, match="--people-from-names"):
        score(**folders)


def test_groups_split_the_probes_and_keep_the_whole_sets_threshold(sets, plain, tmp_path):
    table = tmp_path / "groups.csv"
    table.write_text("".join(f"person{n},{'young' if n < 20 else 'old'}\n" for n in range(PEOPLE)))
    [clean] = score(**sets, groups=table, threshold=0.3)[0]["conditions"]
    for group, rows in {"young": slice(40), "old": slice(40, 100)}.items():
        similarity, same, figures = plain[0][rows], plain[1][rows], clean["groups"][group]
        assert figures["count"] == len(same)
        assert figures["tar"] == best_within(1e-3, similarity, same)[1]
        assert figures["false_accepts"] == pytest.approx(np.mean(similarity[~same] > 0.3))
        assert figures["true_accepts"] == np.mean(similarity[same] > 0.3)


def test_copies_of_a_persons_pairs_do_not_narrow_an_interval():
    a, b = np.random.default_rng(0).random((2, 40)) < 0.7
    copied = paired_interval(a.repeat(5), b.repeat(5), people=np.arange(40).repeat(5))
    assert copied == pytest.approx(paired_interval(a, b))
