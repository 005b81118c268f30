import copy
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msml.config import load_config
from msml.config.run import TrainConfig
from msml.training import MaxClipGradScaler
from msml.training.optim import lr_groups, rate_factor
from tests.training.tiny import task_and_batches


def test_the_scaler_doubles_halves_and_stops_at_its_cap():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.001), MaxClipGradScaler(4, "cpu")

    def scale_after(steps, factor=1.0):
        for _ in range(steps):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert [scale_after(99), scale_after(1), scale_after(1, math.inf)] == [4, 8, 4]
    assert weight.item() == pytest.approx(0.9, abs=1e-4)
    assert scale_after(1000) == 4 * 128


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"epochs": 25}, {0: 1, 9.99: 1, 10: 0.1, 16: 0.01, 24: 0.001}),
        ({"schedule": "cosine", "epochs": 12, "warmup_epochs": 2}, {0.5: 0.25, 2: 1, 7: 0.5}),
        ({"schedule": "polynomial", "epochs": 10}, {0: 1, 5: 0.25}),
        ({"schedule": "exponential", "gamma": 0.5}, {0: 1, 3: 0.125}),
        ({"warmup_epochs": 4, "milestones": [2]}, {1: 0.25, 2: 0.05, 5: 0.1}),
    ],
)
def test_schedules(settings, expected):
    config = TrainConfig(**settings)
    assert {at: rate_factor(config, at, at) for at in expected} == pytest.approx(expected)


def test_each_branch_has_its_rate_scaled_by_the_total_batch():
    def rates(*settings):
        return list(lr_groups(load_config("ms1m", ["train.lr=0.02", *settings]), 1024).values())

    assert rates() == pytest.approx([0.04, 0.04, 0.02, 0.04])
    assert rates("init=trained") == pytest.approx([0.04, 0.2, 0.02, 0.4])
    assert rates("init=trained", "train.head_lr=1", "train.masking_lr=0") == [0.04, 0, 0.02, 2]


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_the_update_is_pytorchs_own_after_unscaling_and_clipping(optimizer, precision):
    task, batches = task_and_batches(
        f"train.optimizer={optimizer}", f"train.precision={precision}", "train.clip_norm=0.5"
    )
    ours = [p for group in task.updater.optimizer.param_groups for p in group["params"]]
    theirs = copy.deepcopy(ours)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer]
    options = {"momentum": 0.9} if optimizer == "sgd" else {}
    reference = kind(theirs, lr=0.01, weight_decay=5e-4, **options)
    for group in task.updater.optimizer.param_groups:
        group["lr"] = 0.01
    for _ in range(2):
        loss = task.accumulate_gradients([next(batches)])["loss"]
        for mine, twin in zip(ours, theirs, strict=True):
            twin.grad = mine.grad / (4 if precision == "float16" else 1)
        norm = torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        reference.step()
        assert task.updater.update(loss).item() == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.5
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_sampling_changes_only_the_steps_centres_and_their_momentum(optimizer):
    task, batches = task_and_batches(
        "data.num_classes=100", "head.sample_rate=0.2", f"train.optimizer={optimizer}"
    )
    chosen = []
    for step in range(3):
        before, batch = copy.deepcopy(task.state().rows), next(batches)
        task.step([batch], step)
        changed = [
            set((rows != before[name]).any(1).nonzero()[:, 0].tolist())
            for name, rows in task.state().rows.items()
        ]
        assert all(rows == changed[0] for rows in changed) and len(changed) > 1
        assert len(changed[0]) == 20 and changed[0] >= set(batch.labels.tolist())
        chosen.append(changed[0])
    assert len(set.union(*chosen)) > 30


def test_a_sampled_loss_is_the_plain_loss_over_the_sampled_classes():
    task, _ = task_and_batches("data.num_classes=100", "head.sample_rate=0.2")
    head, labels, embeddings = task.head, torch.tensor([99, 3, 3, 50]), torch.randn(4, 16)
    head.select(labels)
    cosines = torch.cosine_similarity(embeddings[:, None], head.centres[None], dim=2)
    logits = 8 * (cosines - 0.2 * torch.nn.functional.one_hot(labels, 100))
    expected = (logits[:, head.selected].logsumexp(1) - logits[range(4), labels]).mean()
    torch.testing.assert_close(head(embeddings, labels), expected)


class Waits(TorchDispatchMode):
    """Counts the operations that would make a GPU's host wait for a result."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waiting = ("_local_scalar_dense", "item", "nonzero", "masked_select", "unique", "equal")
        self.count += operation.overloadpacket.__name__.strip("_2") in [
            w.strip("_") for w in waiting
        ]
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "settings",
    [(), ("train.precision=float16",), ("head.kind=cadface", "head.sample_rate=0.5")],
    ids=str,
)
def test_a_step_never_waits_for_the_device(settings):
    task, batches = task_and_batches(*settings)
    batch = next(batches)
    with Waits() as waits:
        figures = task.step([batch], 1)
        assert waits.count == 0
        figures["loss"].item()
    assert waits.count == 1


def test_the_step_compiles_without_graph_breaks():
    task, batches = task_and_batches("head.kind=cadface", "model.masking.blocks=1")
    twin, batch = copy.deepcopy(task), next(batches)
    for module in (task.objective, task.teacher, task.head):
        module.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(task.step([batch], 1)["loss"], twin.step([batch], 1)["loss"])
