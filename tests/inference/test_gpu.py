from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from msml import Recognizer
from msml.models.weights import save_weights
from tests.models.helpers import eager, random_faces, tiny_network, unit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def load_on_gpu(network, folder, **options):
    save_weights(folder / "model.safetensors", network)
    return Recognizer.load(folder, device="cuda", **options)


def least_cosine(found, network, faces):
    return (found * unit(eager(network, faces).embedding)).sum(1).min()


@pytest.mark.parametrize("backbone", ["iresnet18", "lightcnn29", "mobilefacenet"])
def test_gpu_half_precision_and_replays_follow_their_input(backbone, tmp_path, caplog):
    network = tiny_network(backbone)
    model = load_on_gpu(network, tmp_path)
    for seed, count in enumerate([1, 1, 1, 7, 5, 8, 1, 300, 6]):
        faces = random_faces(count, seed=seed)
        assert least_cosine(model.embed(faces), network, faces) >= 0.999
        assert abs(model.segment(faces) - Recognizer(network).segment(faces)).mean() < 0.01
    assert not caplog.records, "a fast path was given up"


def test_gpu_exact_is_float32(tmp_path):
    network = tiny_network()
    model = load_on_gpu(network, tmp_path, exact=True)
    for seed in range(3):
        faces = random_faces(4, seed=seed)
        assert model.embed(faces) == pytest.approx(unit(eager(network, faces).embedding), abs=1e-4)


def test_gpu_overflow_falls_back_to_float32(tmp_path, caplog):
    network, faces = tiny_network(segmentation=False), random_faces(3)
    network.backbone.stem[1].weight.data *= 1e6
    assert least_cosine(load_on_gpu(network, tmp_path).embed(faces), network, faces) >= 0.999
    assert "Running in float32" in caplog.text


def test_gpu_calls_from_several_threads_stay_apart(tmp_path):
    network = tiny_network()
    batches = [random_faces(2, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(load_on_gpu(network, tmp_path).embed, batches))
    for found, faces in zip(results, batches, strict=True):
        assert least_cosine(found, network, faces) >= 0.999


def test_gpu_networks_are_run_live_and_saved(tmp_path):
    network, faces = tiny_network(), random_faces(3)
    save_weights(tmp_path / "cpu", network)
    network.to("cuda", memory_format=torch.channels_last)
    save_weights(tmp_path / "gpu", network)
    found = Recognizer(network).embed(faces)
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "gpu").read_bytes()
    assert least_cosine(found, network.cpu(), faces) >= 0.999
