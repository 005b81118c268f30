"""The AdaFace head gives the numbers of its authors' code, however the work is split."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from msml.losses import MARGINS, MarginHead, PartialFC


def two_steps(vectors, head_class, group=None):
    """What one process computes from its share of each batch."""
    rank, size = (0, 1) if group is None else (group.rank(), group.size())
    centres = torch.tensor(vectors["weight"])
    head = head_class(centres.shape[1], len(centres), MARGINS["adaface"](), group)
    head.weight.data = centres[list(getattr(head, "classes", range(len(centres))))]
    head.margin.length_mean.fill_(vectors["start_mean_std"][0])
    head.margin.length_std.fill_(vectors["start_mean_std"][1])
    found = {}
    for step in sorted({name.partition(".")[0] for name in vectors if "." in name}):
        embeddings = torch.tensor(vectors[f"{step}.embedding"]).chunk(size)[rank].requires_grad_()
        labels = torch.tensor(vectors[f"{step}.label"]).long().chunk(size)[rank]
        loss = head(embeddings, labels)
        loss.backward()
        found[f"{step}.loss"] = loss.item()
        # Data-parallel training averages the processes' gradients.
        found[f"{step}.grad_embedding"] = embeddings.grad.numpy() / size
        found[f"{step}.mean_std"] = [head.margin.length_mean.item(), head.margin.length_std.item()]
        if head_class is MarginHead:
            found[f"{step}.logits"] = head.eval().logits(embeddings, labels).detach().numpy()
            head.train()
    return found


def assert_matches(vectors, ranks):
    assert sum(name.endswith(".loss") for name in ranks[0]) == 2
    for name in ranks[0]:
        values = [found[name] for found in ranks]
        if name.endswith(".loss"):
            assert np.mean(values) == pytest.approx(vectors[name], rel=1e-5)
        elif name.endswith(".mean_std"):
            np.testing.assert_allclose(values, [vectors[name]] * len(ranks), rtol=1e-6)
        else:
            error = np.abs(np.concatenate(values) - vectors[name]).max()
            assert error <= 1e-5 * np.abs(vectors[name]).max()


@pytest.fixture
def vectors(parity):
    return dict(np.load(parity / "adaface_head.npz"))


@pytest.mark.parametrize("head_class", [MarginHead, PartialFC])
def test_matches_on_one_process(vectors, head_class):
    assert_matches(vectors, [two_steps(vectors, head_class)])


@pytest.mark.parametrize("head_class", [MarginHead, PartialFC])
def test_matches_on_two_ranks(vectors, head_class):
    """Real gloo ranks, in threads so that torch is imported only once."""
    store = dist.HashStore()

    def rank(number):
        group = dist.ProcessGroupGloo(store, number, 2, datetime.timedelta(seconds=60))
        return two_steps(vectors, head_class, group)

    with ThreadPoolExecutor(2) as pool:
        assert_matches(vectors, list(pool.map(rank, range(2))))


def test_the_running_lengths_are_saved_and_survive_an_overflow():
    head = MarginHead(2, 3, MARGINS["adaface"]())
    head(torch.tensor([[3.0, 4], [0, 500]]), torch.tensor([0, 1]))
    head(torch.tensor([[3.0, 4], [0, torch.inf]]), torch.tensor([0, 1]))
    state = head.state_dict()
    assert state["margin.length_mean"].item() == pytest.approx(0.99 * 20 + 0.01 * 52.5)
    assert state["margin.length_std"].item() == pytest.approx(0.99 * 100 + 0.01 * 95 / 2**0.5)
