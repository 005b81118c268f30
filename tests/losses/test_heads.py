import math

import numpy as np
import pytest
import torch

from msml import MSMLError
from msml.losses import MARGINS, MarginHead, PartialFC, RingLoss, SoftmaxHead
from msml.losses.heads import cosines_to


def test_matches_the_published_heads(parity):
    vectors = np.load(parity / "heads.npz")
    cases = [name.split(".")[0] for name in vectors if name.endswith(".s_m_a_k")]
    assert len(cases) > 1
    labels = torch.tensor(vectors["label"]).long()
    for case in cases:
        margin = MARGINS["arcface" if "arc" in case.lower() else "cosface"]
        head = MarginHead(*vectors["weight"].shape[::-1], margin(*vectors[f"{case}.s_m_a_k"]))
        head.weight.data = torch.tensor(vectors["weight"])
        embeddings = torch.tensor(vectors["embedding"], requires_grad=True)
        loss = head(embeddings, labels)
        loss.backward()
        logits = head.logits(embeddings, labels).detach()
        np.testing.assert_allclose(logits, vectors[f"{case}.logits"], atol=1e-4)
        assert loss.item() == pytest.approx(vectors[f"{case}.loss"], rel=1e-5)
        np.testing.assert_allclose(embeddings.grad, vectors[f"{case}.grad_embedding"], atol=1e-4)


@pytest.mark.parametrize("onednn", [False, True][: 1 + torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize(("faces", "classes"), [(5, 7), (1, 1), (5, 20_000)])
def test_cosines_have_the_gradients_of_normalised_centres(faces, classes, onednn, monkeypatch):
    monkeypatch.setattr("msml.losses.heads._HAS_ONEDNN", onednn)
    torch.manual_seed(0)
    embeddings = torch.randn(faces, 8, requires_grad=True)
    lengths = torch.logspace(-2, 2, 7).repeat(classes)[:classes, None]
    centres = (torch.randn(classes, 8) * lengths).requires_grad_()
    plain = torch.cosine_similarity(embeddings[:, None], centres[None], dim=2)
    with torch.autocast("cpu", torch.bfloat16, enabled=onednn):  # Which must not reach oneDNN.
        ours = cosines_to(embeddings, centres)
    weights = torch.randn(faces, classes) * min(1, 7 / classes) ** 0.5
    torch.testing.assert_close(ours, plain)
    found, wanted = (torch.autograd.grad(x, (embeddings, centres), weights) for x in (ours, plain))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def falling(angle):
    return math.cos(angle) if angle <= math.pi else -2 - math.cos(angle)


OWN_LOGIT = {
    "arcface": lambda angle: falling(angle + 0.48),
    "cosface": lambda angle: math.cos(angle) - 0.4,
    "sphereface": lambda angle: falling(1.35 * angle),
    "combined": lambda angle: falling(angle + 0.3) - 0.2,
    "curricularface": lambda angle: falling(angle + 0.5),
    "adacos": math.cos,
    "cadface": lambda angle: falling(angle + 0.5),
}


@pytest.mark.parametrize("kind", OWN_LOGIT)
def test_follows_its_formula_over_several_batches(kind):
    torch.manual_seed(1)
    head = MarginHead(3, 11, MARGINS[kind]())
    centres = head.weight.detach().double().numpy()
    t, s = 0.0, {"sphereface": 30}.get(kind, 64)
    if kind in ("adacos", "cadface"):
        s = math.sqrt(2) * math.log(10)
    for _ in range(3):
        embeddings, labels = torch.randn(9, 3), torch.randint(11, (9,))
        embeddings[0] = 0.01 * embeddings[0] - head.weight[labels[0]].detach()  # Past π.
        cosines = [
            [row @ c / np.linalg.norm(row) / np.linalg.norm(c) for c in centres]
            for row in embeddings.double().numpy()
        ]
        own = [row[label] for row, label in zip(cosines, labels, strict=True)]
        t += 0.01 * (np.mean(own) - t)
        if kind in ("adacos", "cadface"):
            rivals = (np.exp(s * np.array(cosines)).sum() - np.exp(s * np.array(own)).sum()) / 9
            s = math.log(rivals) / math.cos(min(math.pi / 4, np.median(np.arccos(own))))
        expected = []
        for row, label in zip(cosines, labels, strict=True):
            target = OWN_LOGIT[kind](math.acos(row[label]))
            if kind in ("curricularface", "cadface"):
                row = [c * (t + c) if c > target else c for c in row]
            expected.append([s * (target if j == label else c) for j, c in enumerate(row)])
        np.testing.assert_allclose(head.logits(embeddings, labels).detach(), expected, atol=2e-3)


def test_softmax_is_a_linear_layer_with_bias():
    head = SoftmaxHead(2, 3)
    head.weight.data = torch.tensor([[1.0, 0], [0, 2], [0, 0]])
    head.bias.data = torch.tensor([0.0, 0, 1])
    expected = math.log(math.exp(3) + math.exp(2) + math.exp(1)) - 2
    assert head(torch.tensor([[3.0, 1]]), torch.tensor([1])).item() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_class", [MarginHead, PartialFC])
@pytest.mark.parametrize("kind", MARGINS)
def test_cosines_of_one_and_minus_one_stay_finite(kind, head_class, dtype):
    head = head_class(4, 4, MARGINS[kind]())
    head.weight.data = torch.eye(4)
    embeddings = torch.diag(torch.tensor([1.0, -1, 1, -1])).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = head(embeddings, torch.arange(4))
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite()
    assert embeddings.grad.isfinite().all() and head.weight.grad.isfinite().all()


def test_an_overflowing_batch_leaves_the_adaptive_state_alone():
    head = MarginHead(4, 5, MARGINS["cadface"]())
    head(torch.full((2, 4), torch.inf), torch.tensor([0, 1]))
    assert head.margin.t == 0
    assert head.margin.s.item() == pytest.approx(math.sqrt(2) * math.log(4))


def test_an_adaptive_scale_needs_three_classes():
    with pytest.raises(MSMLError, match="3 classes"):
        MarginHead(4, 2, MARGINS["adacos"]())


def test_ring_loss_pulls_lengths_and_radius_together():
    ring = RingLoss(2.0)
    loss = ring(torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
    loss.backward()
    assert loss.item() == pytest.approx((3**2 + 1**2) / 2 / 2)
    assert ring.radius.grad.item() == pytest.approx(-(3 - 1) / 2)


@pytest.mark.parametrize("kind", MARGINS)
def test_partial_fc_at_rate_one_is_the_plain_head(kind):
    results = []
    for head_class in (MarginHead, PartialFC):
        torch.manual_seed(0)
        head = head_class(8, 13, MARGINS[kind]())
        embeddings = torch.randn(6, 8, requires_grad=True)
        loss = head(embeddings, torch.randint(13, (6,)))
        loss.backward()
        results.append((loss, embeddings.grad, head.weight.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
