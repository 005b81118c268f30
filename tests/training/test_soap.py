import torch

from msml.training.soap import Soap


def fitted(build, steps=150):
    """The loss left on a linear problem whose inputs are strongly correlated."""
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(24, 24)).Q * torch.logspace(0, -2, 24)
    inputs, truth = torch.randn(256, 24) @ mixing.T, torch.randn(16, 24) / 4
    weight = torch.nn.Parameter(torch.zeros(16, 24))
    optimizer = build([{"params": [weight], "lr": 0.02}])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.04 * (1 - step / steps)
        optimizer.zero_grad()
        loss = (inputs @ (weight - truth).T).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def test_soap_beats_adam_where_inputs_are_correlated():
    assert fitted(lambda groups: Soap(groups, 0.9, 0)) < fitted(torch.optim.Adam) / 2


def test_a_thin_tensor_gets_adams_update():
    ours, theirs = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    optimizers = [
        Soap([{"params": [ours], "lr": 0.1}], 0.9, 0.01),
        torch.optim.AdamW([theirs], 0.1, (0.9, 0.99), weight_decay=0.01),
    ]
    for step in range(5):
        ours.grad = theirs.grad = torch.linspace(-1, 2, 5) * (step + 1)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
