import numpy as np
import pytest
import torch

from msml.losses import consensus_loss


def test_matches_the_published_loss_and_gradient(parity):
    vectors = np.load(parity / "consensus.npz")
    cases = {name.split(".")[0] for name in vectors}
    assert len(cases) > 1
    for case in cases:
        logits = torch.tensor(vectors[f"{case}.logits"], requires_grad=True)
        loss = consensus_loss(logits, torch.tensor(vectors[f"{case}.target"] == 0))
        loss.backward()
        assert loss.item() == pytest.approx(vectors[f"{case}.loss"], rel=1e-5), case
        np.testing.assert_allclose(logits.grad, vectors[f"{case}.grad"], atol=1e-6, rtol=1e-4)


def test_parts_of_a_batch_average_to_the_whole():
    torch.manual_seed(0)
    logits, covered = torch.randn(4, 2, 8, 8), torch.rand(4, 8, 8) < 0.3
    covered[:2] = False
    share = covered.float().mean()
    parts = [consensus_loss(logits[i : i + 2], covered[i : i + 2], 10, 5, share) for i in (0, 2)]
    torch.testing.assert_close(sum(parts) / 2, consensus_loss(logits, covered))


@pytest.mark.parametrize("all_covered", [True, False])
def test_stays_finite_when_sure_and_wrong(all_covered):
    logits = torch.tensor([300.0, -300.0]).view(1, 2, 1, 1).repeat(2, 1, 4, 4).requires_grad_()
    loss = consensus_loss(logits, torch.full((2, 4, 4), all_covered))
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()
    assert (loss < 1e-3) == all_covered
    assert (logits.grad.abs().max() > 0.1) != all_covered
