import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from msml import MSMLError
from msml.config import load_config
from msml.data import Loader, open_faces
from msml.data.loader import Position, Sampler
from msml.images import resize
from msml.training.runtime.processes import Processes
from msml.training.tasks.objective import apply_spots
from tests.data.builders import decode, encode, jpeg, noise, record_set

UNCHANGED = ("augmentation.mirror=0", "augmentation.lighting=false")


def loader(root, *settings, side=112, **place):
    config = load_config("ms1m", ["train.batch_size=4", *settings])
    return Loader(open_faces(root), config, side=side, **place)


def joined(loader, epoch=0):
    batches = list(loader.numpy(epoch))
    names = ("faces", "labels", "clean", "covered")
    return {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names}


@pytest.fixture
def numbered(tmp_path):
    """Twelve pictures, each labelled with its own number."""
    return record_set(tmp_path, {key: (key, encode(noise(key), "PNG")) for key in range(12)})


@pytest.mark.parametrize(("processes", "accumulate"), [(1, 1), (2, 1), (3, 2)])
def test_an_epoch_uses_no_sample_twice_and_leaves_out_less_than_a_batch(processes, accumulate):
    used = [
        index
        for rank in range(processes)
        for _, indices in Sampler(103, 4, 0, accumulate, rank, processes).batches(Position(), 1)
        for index in indices
    ]
    assert len(set(used)) == len(used) > 103 - 4 * processes * accumulate


def test_a_sample_depends_only_on_seed_epoch_and_index(numbered):
    def by_label(*settings, epoch=0, **place):
        every = ["augmentation.jitter=0.05", "augmentation.transforms=[GaussNoise]"]
        arrays = joined(
            loader(numbered, *every, "occlusion.mix.patch=2", *settings, **place), epoch
        )
        return dict(zip(arrays["labels"], map(bytes, arrays["faces"]), strict=True))

    usual = by_label()
    assert by_label("data.workers=2", "train.batch_size=3") == usual
    halves = [by_label("train.batch_size=2", rank=rank, processes=2) for rank in (0, 1)]
    assert halves[0] | halves[1] == usual
    for other in (by_label("seed=1"), by_label(epoch=1)):
        assert not set(other.values()) & set(usual.values())


def test_ranks_draw_different_occluders(numbered):
    settings = ("occlusion.mix={rectangle: 1}", "train.batch_size=2")
    masks = [joined(loader(numbered, *settings, rank=r, processes=2))["covered"] for r in (0, 1)]
    assert len({bytes(mask) for part in masks for mask in part}) == 12


def test_numpy_batches_hold_the_face_its_original_and_its_mask_mirrored_alike(numbered):
    settings = ("augmentation.lighting=false", "occlusion.mix={polygon: 1}")
    arrays = joined(loader(numbered, *settings, side=32))
    assert (arrays["faces"].shape, arrays["faces"].dtype) == ((12, 32, 32, 3), np.uint8)
    mirrored = 0
    for face, label, clean, covered in zip(*arrays.values(), strict=True):
        mirrored += np.array_equal(clean, noise(label)[:, ::-1])
        assert any(np.array_equal(clean, noise(label)[:, ::step]) for step in (1, -1))
        assert np.array_equal((face != clean).any(2), covered)
    assert 0 < mirrored < 12


def test_without_occlusion_faces_come_as_they_are_stored(numbered):
    for batch in loader(numbered, "occlusion.enabled=false", *UNCHANGED, side=32).numpy(0):
        assert batch.covered is None
        assert np.array_equal(batch.faces, [noise(label) for label in batch.labels])


def test_light_is_the_same_on_the_device_and_stays_in_its_range(tmp_path):
    grey = encode(np.full((32, 32, 3), 100, np.uint8), "PNG")
    root = record_set(tmp_path, {key: (key, grey) for key in range(40)})
    source = loader(root, "occlusion.enabled=false", "train.batch_size=40", side=32)
    [lit], [deferred] = source.numpy(0), source.tensors(Position(), 1, torch.device("cpu"))
    np.testing.assert_allclose(apply_spots(deferred.faces, deferred.spots), lit.faces, atol=0.51)
    assert 70 <= lit.faces.min() < 80 and 130 < lit.faces.max() <= 140


def test_a_geometric_transform_moves_face_original_and_mask_alike(numbered):
    plain = joined(loader(numbered, *UNCHANGED))
    flipped = joined(loader(numbered, *UNCHANGED, "augmentation.transforms=[VerticalFlip: {p: 1}]"))
    for name in ("faces", "clean", "covered"):
        assert np.array_equal(flipped[name], plain[name][:, ::-1])


def test_rendered_masks_come_from_the_set_or_else_are_drawn(formats):
    faces = open_faces(formats / "masked")
    stored = {bytes(part) for index in range(8) for part in faces.rendered(index)}
    arrays = joined(loader(formats / "masked", "occlusion.mix={rendered: 1}", *UNCHANGED))
    assert {bytes(part) for name in ("faces", "covered") for part in arrays[name]} == stored
    drawn = joined(loader(formats / "insightface", "occlusion.mix={rendered: 1}"))["covered"]
    assert drawn[:, 90, 56].all() and not drawn[:, 30].any()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("occlusion.mix={scraf: 1}", "Did you mean 'scarf'"),
        ("occlusion.mix={scarf: 0}", "weight above 0"),
        ("occlusion.mix={cutouts: 1}", "needs the option 'folder'"),
        ("augmentation.transforms=[Blurr]", "no transform 'Blurr'"),
        ("augmentation.transforms=[Blur: {limit: 3}]", "Blur refuses"),
        ("augmentation.transforms=[Normalize]", "uint8"),
        ("train.batch_size=13", "12 faces .* Lower train.batch_size"),
    ],
)
def test_bad_settings_are_named(numbered, setting, message):
    with pytest.raises(MSMLError, match=message):
        joined(loader(numbered, setting))


def test_a_damaged_record_is_replaced_by_another_face_with_its_own_label(tmp_path):
    records = {key: (key, jpeg(key)) for key in range(8)} | {5: (5, jpeg(5)[:400])}
    settings = ("data.skip_damaged=true", "occlusion.enabled=false", "train.batch_size=8")
    [batch] = loader(record_set(tmp_path, records), *settings, *UNCHANGED, side=32).numpy(0)
    assert len(batch.skipped) == 1 and "key 5" in batch.skipped[0] and 5 not in batch.labels
    np.testing.assert_allclose(batch.faces, [decode(jpeg(n)) for n in batch.labels], atol=2)


def test_the_short_way_of_decoding_gives_what_the_long_way_does(tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    pictures = [jpeg(0), encode(noise(1)[..., 0]), encode(noise(2), exif=sideways)]
    pictures += [encode(noise(3, 16, 64)), encode(noise(4, 64, 64)), encode(noise(5, 8, 8))]
    faces = open_faces(
        record_set(tmp_path, {key: (key, data) for key, data in enumerate(pictures)})
    )
    for index in range(len(pictures)):
        target = np.zeros((32, 32, 3), np.uint8)
        assert faces.face_into(index, target) == index
        np.testing.assert_allclose(target, resize(faces.face(index)[0], 32), atol=1)


def test_reframing_changes_only_margins_and_keeps_face_original_and_mask_together(numbered):
    settings = (*UNCHANGED, "augmentation.reframe=1", "occlusion.mix={ellipse: 1}")
    arrays = joined(loader(numbered, *settings, side=32))
    for face, label, clean, covered in zip(*arrays.values(), strict=True):
        assert np.array_equal((face != clean).any(2), covered)
        assert np.array_equal(clean[8:30, 3:29], noise(label)[8:30, 3:29])
    originals = np.stack([noise(label) for label in arrays["labels"]])
    assert (arrays["clean"] != originals)[:, 0].any((1, 2)).mean() > 0.7


SCRIPT = """
import multiprocessing
import numpy as np
from msml import MSMLError
from msml.data.loader import starting_workers

class Mine: ...

print("started", flush=True)
multiprocessing.set_start_method("spawn", force=True)
for job in (np.zeros(100_000), [np.zeros(100_000), Mine()]):
    try:
        with starting_workers(job):
            worker = multiprocessing.Process(target=id, args=[job])
            worker.start()
        worker.join()
        print("worker ended with", worker.exitcode, flush=True)
    except MSMLError as error:
        print(error)
"""


def test_a_script_without_a_guard_spawns_workers_or_is_told_of_the_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py"], timeout=120)
    _, plain, _, own = printed.decode().splitlines()
    assert plain == "worker ended with 0" and 'if __name__ == "__main__":' in own


def test_workers_are_counted_from_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {4, 5, 6}, raising=False)
    assert Processes(torch.device("cuda")).usual_workers == 3
