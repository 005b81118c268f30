import shutil

import numpy as np
import pytest

from msml import MSMLError
from msml.evaluation import embedding
from msml.evaluation.conditions import AS_GIVEN, build_conditions
from msml.evaluation.study import Study
from msml.evaluation.tasks import ijb
from msml.evaluation.tasks.ijb import read_ijb_lists
from msml.inference import embedding as input_embedding
from tests.evaluation.fakes import PixelModel, pixel_embedding, score, write_ijb

FACES, POINTS, PAIRS = "face_tid_mid", "name_5pts_score", "template_pair_label"


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    root = tmp_path_factory.mktemp("ijb")
    return root, *write_ijb(root)


def edited(root, folder, name, change):
    shutil.copytree(root / "meta", folder / "meta")
    path = folder / "meta" / f"ijbc_{name}.txt"
    path.write_bytes(change(path.read_text()).encode())
    return folder


def plain_scores(rows, pairs, normalize):
    templates = {}
    for face, template, medium, weight in rows:
        media = templates.setdefault(template, {})
        media.setdefault(medium, []).append(weight * pixel_embedding(face, True, normalize))
    for template, media in templates.items():
        total = sum(np.mean(images, axis=0) for images in media.values())
        templates[template] = total / np.linalg.norm(total)
    return np.array([templates[a] @ templates[b] for a, b, _ in pairs])


@pytest.mark.parametrize("weights", ["length", "unit"])
def test_scores_match_a_plain_calculation(made_up, monkeypatch, weights):
    root, rows, pairs = made_up
    monkeypatch.setattr(input_embedding, "_FACES_PER_STEP", 5)
    monkeypatch.setattr(ijb, "_PAIRS_AT_ONCE", 5)
    normalize = weights == "unit"
    expected, same = (
        plain_scores(rows, pairs, normalize),
        np.array([pair[2] for pair in pairs], bool),
    )
    lists = read_ijb_lists(root)
    embedded = embedding.run_model(
        PixelModel(), enumerate(row[0] for row in rows), normalize=normalize
    )
    templates = ijb.pool_templates(lists, embedded).embeddings
    similarity = ijb.template_similarity(lists, templates, templates)
    np.testing.assert_allclose(similarity, expected, atol=1e-5)

    task = ijb.Ijb(lists, Study(["m"], {"m": PixelModel()}), weights)
    outcome = task.outcome("m", AS_GIVEN)
    accepted = expected[same] > expected[~same].max()
    assert 0 < outcome.figures["tar"] == accepted.mean() < 1
    np.testing.assert_array_equal(outcome.trials["tar"], accepted)
    assert outcome.figures["auc"] == pytest.approx(np.mean(expected[same, None] > expected[~same]))


def test_a_long_embedding_outweighs_a_short_one_unless_told_otherwise(made_up):
    class Doubtful(PixelModel):
        """Every other embedding is nonsense, and short."""

        def embed(self, faces, flip=False, normalize=True):
            embeddings = np.tile(np.eye(4), (12, 1))
            doubtful = np.arange(48) // 8 % 2 == 0
            embeddings[doubtful] = np.random.default_rng(0).normal(0, 1e-3, (24, 4))
            lengths = np.linalg.norm(embeddings, axis=1, keepdims=True)
            return embeddings / lengths if normalize else embeddings

    [default] = score({"m": Doubtful()}, ijb=made_up[0])
    [unit] = score({"m": Doubtful()}, ijb=made_up[0], ijb_weights="unit")
    assert (default["ijb_weights"], unit["ijb_weights"]) == ("length", "unit")
    assert unit["tar"] < default["tar"] == 1


def test_groups_go_by_the_first_template(made_up, tmp_path):
    root, rows, pairs = made_up
    (tmp_path / "g.csv").write_text("".join(f"{100 + 7 * n},{'ab'[n % 2]}\n" for n in range(8)))
    group = score(ijb=root, groups=tmp_path / "g.csv")[0]["conditions"][0]["groups"]["b"]
    first, _, same = np.transpose(pairs)
    scores, same = plain_scores(rows, pairs, False)[first % 2 == 1], same[first % 2 == 1] == 1
    assert group["count"] == len(scores) == 16
    assert group["auc"] == pytest.approx(np.mean(scores[same, None] > scores[~same]))


def test_covered_templates_meet_the_gallery_models_clean_ones(made_up):
    models = {"probe": PixelModel(), "gallery": PixelModel()}
    task = ijb.Ijb(read_ijb_lists(made_up[0]), Study(["probe"], models, gallery_model="gallery"))
    task.outcome("probe", build_conditions([0.4], ["white"], [], None)[1])
    white = {name: [(f == 255).mean() > 0.3 for f in m.seen] for name, m in models.items()}
    assert white == {"probe": [True] * 48, "gallery": [False] * 48}


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(" ", "\t").rstrip(),
        lambda text: "\n".join(reversed(text.splitlines())),
    ],
)
def test_lists_may_be_saved_in_other_ways(made_up, tmp_path, change):
    lists = read_ijb_lists(edited(made_up[0], tmp_path, POINTS, change))
    original = read_ijb_lists(made_up[0])
    np.testing.assert_array_equal(lists.points, original.points)
    np.testing.assert_array_equal(lists.weights, original.weights)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (PAIRS, lambda text: text + "\n107 100\n", "line 30: cannot read '107 100'"),
        (PAIRS, lambda text: text + "107 101 0\n", "template 101"),
        (PAIRS, lambda text: text + "107 100 -1\n", "label -1"),
        (PAIRS, lambda text: text.replace(" 1\n", " 0\n"), "both kinds"),
        (FACES, lambda text: "file template medium\n" + text, "line 1"),
        (FACES, lambda text: text + "99.png 100 1\n", "no line for 99.png"),
        (FACES, lambda text: "\n", "empty"),
        (POINTS, lambda text: text + text, "0.png more than once"),
        (POINTS, lambda text: text.rstrip().rpartition(" ")[0] + " nan", "47.png"),
    ],
)
def test_faulty_lists_are_named(made_up, tmp_path, name, change, message):
    with pytest.raises(MSMLError, match=message) as error:
        read_ijb_lists(edited(made_up[0], tmp_path, name, change))
    assert name in str(error.value)


def test_missing_files_are_named_before_any_work(made_up, tmp_path):
    with pytest.raises(MSMLError, match=r"ijbc_face_tid_mid\.txt does not exist"):
        read_ijb_lists(tmp_path)
    with pytest.raises(MSMLError, match=r"0\.png does not exist. 48 of the 48"):
        ijb.check_images(read_ijb_lists(edited(made_up[0], tmp_path, FACES, str)))
