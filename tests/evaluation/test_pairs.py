import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import masks
from msml import MSMLError
from msml.data.pairs import load_pairs, write_pairs
from msml.evaluation import PairEvaluator, evaluate_pairs
from msml.images import encode_jpeg, write_image
from tests.evaluation.fakes import (
    PixelModel,
    make_pairs,
    pair_images,
    pixel_embedding,
    portrait,
    score,
    write_people,
)

BLOCK = masks.occluder("block", share=0.3)


def left_half(face, rng):
    covered = np.zeros(face.shape[:2], bool)
    covered[:, : face.shape[1] // 2] = True
    return face * ~covered[..., None], covered


@pytest.mark.parametrize("cover", ["first", "both"])
def test_faces_are_covered_then_embedded_with_their_mirror_image(cover):
    pairs = make_pairs()
    result = evaluate_pairs(PixelModel(), pairs, occluder=left_half, cover=cover)
    for pair, similarity in enumerate(result.similarity[0]):
        first, second = left_half(pairs.image(2 * pair), None)[0], pairs.image(2 * pair + 1)
        second = left_half(second, None)[0] if cover == "both" else second
        assert similarity == pytest.approx(pixel_embedding(first) @ pixel_embedding(second), 1e-4)


def test_identical_images_and_clean_embeddings_are_computed_once():
    model = PixelModel()
    evaluator = PairEvaluator(model, make_pairs(40))
    evaluator.evaluate(repeats=3)
    assert len(model.seen) == 20 + 40
    evaluator.evaluate(BLOCK, repeats=2)
    assert len(model.seen) == 20 + 40 + 2 * 20


def test_occlusions_follow_the_seed_and_the_repeat_but_not_what_ran_before():
    pairs = make_pairs()
    used = PairEvaluator(PixelModel(has_segmentation=False), pairs)
    used.evaluate(masks.occluder("scarf"), cover="both")
    twice = used.evaluate(BLOCK, repeats=2, seed=5)
    once = evaluate_pairs(PixelModel(), pairs, occluder=BLOCK, seed=5)
    np.testing.assert_array_equal(twice.similarity[0], once.similarity[0])
    assert not np.allclose(twice.similarity[1], once.similarity[0])
    assert not np.allclose(used.evaluate(BLOCK, seed=6).similarity, once.similarity)
    assert twice.accuracy == pytest.approx(twice.correct.mean())


def test_iou_of_the_covered_class():
    class TopHalf(PixelModel):
        def segment(self, faces):
            return np.stack([left_half(face, None)[1].T for face in faces]) * 0.6

    pairs = make_pairs()
    assert evaluate_pairs(TopHalf(), pairs, occluder=left_half).iou == pytest.approx(1 / 3)
    assert evaluate_pairs(TopHalf(), pairs).iou is None
    assert evaluate_pairs(TopHalf(), pairs, occluder=masks.occluder("none")).iou is None
    assert evaluate_pairs(PixelModel(False), pairs, occluder=left_half).iou is None


def test_the_gallery_model_sees_only_clean_second_images():
    pairs, probe, gallery = make_pairs(), PixelModel(), PixelModel()
    evaluate_pairs(probe, pairs, occluder=left_half, gallery=gallery, repeats=2)
    np.testing.assert_array_equal(gallery.seen, [pairs.image(i) for i in range(1, 80, 2)])
    assert all((face[:, 0] == 0).all() for face in probe.seen)


def test_collapse_is_flagged():
    class Collapsed(PixelModel):
        def embed(self, faces, flip):
            return 1 + super().embed(faces, flip)

    assert evaluate_pairs(Collapsed(), make_pairs()).collapsed
    assert not evaluate_pairs(PixelModel(), make_pairs()).collapsed


def in_processes(size, work):
    """Each rank's result or error. Threads stand in for processes."""
    barrier, slots = threading.Barrier(size, timeout=30), [None] * size

    def run(rank):
        def gather(value):
            slots[rank] = value
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

        return work(SimpleNamespace(rank=rank, size=size, gather=gather))

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]


@pytest.mark.parametrize("size", [3, 7])
def test_processes_split_the_images_and_agree(size):
    pairs, alone, models = make_pairs(10), PixelModel(), [PixelModel() for _ in range(size)]
    expected = evaluate_pairs(alone, pairs, occluder=BLOCK)
    for result in in_processes(
        size,
        lambda share: evaluate_pairs(models[share.rank], pairs, occluder=BLOCK, processes=share),
    ):
        np.testing.assert_array_equal(result.similarity, expected.similarity)
        assert result.iou == expected.iou
    assert sum(len(model.seen) for model in models) == len(alone.seen)
    assert max(len(model.seen) for model in models) <= len(alone.seen) / size + 1


def test_a_damaged_image_stops_every_process():
    pairs = make_pairs()
    pairs.images[79] = b"no picture"
    for error in in_processes(
        2, lambda share: evaluate_pairs(PixelModel(), pairs, processes=share)
    ):
        assert isinstance(error, MSMLError)
        assert "image 79" in str(error)


def test_images_stored_as_arrays_score_as_bytes_do(formats):
    def similarity(name):
        pairs = load_pairs(formats / "bins" / name)
        pairs.images, pairs.same = list(pairs.images) * 10, np.tile(pairs.same, 10)
        return evaluate_pairs(PixelModel(), pairs).similarity

    for name in ("numpy-column.bin", "numpy-flat-npbool.bin", "py2-str.bin"):
        np.testing.assert_array_equal(similarity(name), similarity("py3-bytes.bin"))


def test_memory_for_12000_images_is_the_file_a_batch_and_the_embeddings(tmp_path):
    class Forgetful:
        has_segmentation = False

        def embed(self, faces, flip):
            return np.stack([face[0, :8, 0] for face in faces]).astype(np.float32)

    jpeg, path = encode_jpeg(portrait(0, 0, side=112), quality=50), tmp_path / "large.bin"
    # A JPEG comment makes each image distinct.
    images = [jpeg[:2] + b"\xff\xfe\x00\x07%05d" % i + jpeg[2:] for i in range(12_000)]
    write_pairs(path, images, [True, False] * 3000)
    tracemalloc.start()
    try:
        evaluate_pairs(Forgetful(), load_pairs(path))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size + 30e6  # Decoded, the images are 450 MB.


def test_labels_that_the_scores_contradict_are_reported(caplog):
    pairs = make_pairs(40)
    evaluate_pairs(PixelModel(), pairs)
    assert "inverted" not in caplog.text
    pairs.same = ~pairs.same
    evaluate_pairs(PixelModel(), pairs)
    assert "look inverted" in caplog.text


def test_the_published_sweep_covers_both_faces_and_each_mirror_image_anew(tmp_path):
    pairs = make_pairs()
    result = evaluate_pairs(PixelModel(), pairs, occluder=left_half, cover="published")
    for pair, similarity in enumerate(result.similarity[0]):
        first, second = (
            sum(pixel_embedding(left_half(view, None)[0], False, False) for view in (x, x[:, ::-1]))
            for x in (pairs.image(2 * pair), pairs.image(2 * pair + 1))
        )
        lengths = np.linalg.norm(first) * np.linalg.norm(second)
        assert similarity == pytest.approx(first @ second / lengths, 1e-4)

    model = PixelModel()
    evaluate_pairs(model, pairs, occluder=BLOCK, cover="published")
    blocks, again = np.split(model.segment(model.seen), 2)
    for same_place in (blocks, blocks[:, :, ::-1]):
        assert again.any((1, 2)).all() and (again == same_place).all((1, 2)).mean() < 0.2
    with pytest.raises(MSMLError, match="is for --pairs"):
        score(identify=write_people(tmp_path, range(2), range(2)), cover="published")


def test_validation_and_the_command_deal_an_ordered_file_over_the_folds(tmp_path):
    images, same = pair_images(200)
    order = np.argsort(~same, kind="stable")
    sides = [images[2 * pair + side] for pair in order for side in (0, 1)]
    write_pairs(tmp_path / "ordered.bin", sides, same[order])
    pairs = load_pairs(tmp_path / "ordered.bin")
    assert np.bincount(pairs.folds, pairs.same).tolist() == [10] * 10
    result = PairEvaluator(PixelModel(), pairs).evaluate()
    by_fold = [result.correct[pairs.folds == fold].mean() for fold in range(10)]
    [clean] = score(pairs=pairs.path)[0]["conditions"]
    assert result.fold_accuracy.tolist() == by_fold
    assert (clean["accuracy"], clean["spread"]) == pytest.approx(
        (np.mean(by_fold), np.std(by_fold))
    )


def test_a_list_that_numbers_its_folds_keeps_them(tmp_path):
    write_image(tmp_path / "a.png", portrait(0, 0))
    labels = [1 + pair // 2 for pair in range(20)] + [0] * 20  # As CALFW's.
    (tmp_path / "pairs.txt").write_text("".join(f"a.png {label}\n" * 2 for label in labels))
    assert load_pairs(tmp_path).folds.tolist() == [pair // 2 for pair in range(20)] * 2
