"""What a run shows and keeps: its curves, each epoch's weights, its kernels and its people."""

import os
import textwrap

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from msml import Recognizer
from msml.cli.train import main
from msml.config import load_config
from msml.data.pairs import load_pairs, write_pairs
from msml.errors import MSMLError
from msml.images import decode_image, read_image
from msml.losses import LossTerm, heads
from msml.training import train
from msml.training.runtime.acceleration import chosen_kernels
from msml.training.runtime.processes import Processes
from msml.training.sources import open_sources
from tests.data.builders import jpeg
from tests.training.tiny import TINY, metrics, people, run, task_and_batches

# Nine people with gaps between their labels. A key tells whose face it is.
LABELS = [3 * (key % 9) for key in range(27)]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Two epochs of three steps, on four of the people, with a stop between the epochs."""
    folder = tmp_path_factory.mktemp("watched")
    people(folder / "set", LABELS)
    write_pairs(folder / "set/p.bin", map(jpeg, range(100, 124)), [True, False] * 6)
    settings = [f"data.root={folder / 'set'}", "data.check_alignment=false", "data.people=4"]
    settings += ["train.epochs=2", "train.keep_epochs=true", "train.log_every=2"]
    assert run(folder / "run", *settings, "train.max_steps=3") == 0
    first = load_file(folder / "run/model.safetensors")
    own_sheet = read_image(folder / "run/snapshots/step-00000003/sheet.png")
    assert main(["--resume", str(folder / "run")]) == 0
    events = EventAccumulator(str(folder / "run/tensorboard")).Reload()
    return folder, events, first, own_sheet


def test_tensorboard_has_the_curves_of_the_metrics_file(watched):
    folder, events, *_ = watched
    lines = metrics(folder / "run")
    assert [line["step"] for line in lines] == [2, 3, 4, 6]
    branches = ("recognition", "masking", "segmentation", "head")
    for name in ("accuracy", *(f"gradient_norm/{branch}" for branch in branches)):
        curve = {each.step: each.value for each in events.Scalars(f"train/{name}")}
        assert curve == pytest.approx({line["step"]: line[name] for line in lines})
    text = events.Tensors("settings")[-1].tensor_proto.string_val[0].decode()
    shown = yaml.safe_load(textwrap.dedent(text))
    assert shown.pop("versions")[0]["torch"] == torch.__version__
    assert shown == yaml.safe_load((folder / "run/config.yaml").read_text())


def test_the_validation_loss_is_the_cosine_embedding_loss_of_the_pairs(watched):
    folder, events, *_ = watched
    pairs = load_pairs(folder / "set/p.bin")
    model = Recognizer.load(folder / "run/model.safetensors", device="cpu").for_crops()
    rows = torch.tensor(model.embed([pairs.image(at) for at in range(24)], flip=True))
    expected = F.cosine_embedding_loss(rows[::2], rows[1::2], torch.tensor([1, -1] * 6))
    assert events.Scalars("validation/p/clean/loss")[-1].value == pytest.approx(
        expected.item(), abs=1e-5
    )
    assert metrics(folder / "run", "validation")[-1]["p/covered/loss"] > 0


def test_tensorboard_has_a_sheet_that_shows_none_of_the_users_faces(watched, tmp_path):
    _, events, _, own_sheet = watched
    sheets = events.Images("snapshots/sheet")
    assert [each.step for each in sheets] == [3, 6]
    assert not np.array_equal(decode_image(sheets[0].encoded_image_string), own_sheet)
    assert run(tmp_path, "train.steps=1", "data.people=0.5") == 0
    [sheet] = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Images("snapshots/sheet")
    drawn = read_image(tmp_path / "snapshots/step-00000001/sheet.png")
    assert np.array_equal(decode_image(sheet.encoded_image_string), drawn)


def test_each_epochs_weights_are_kept(watched):
    folder, _, first, _ = watched
    kept = sorted((folder / "run/epochs").iterdir())
    assert [path.stem for path in kept] == ["epoch-001", "epoch-002"]
    for path, expected in zip(
        kept, [first, load_file(folder / "run/model.safetensors")], strict=True
    ):
        torch.testing.assert_close(load_file(path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [("head.kind=softmax",), ("head.options={s: 8, m: 2}",), ("head.sample_rate=0.3",)],
    ids=str,
)
def test_accuracy_has_no_margin_and_norms_are_not_clipped(settings, monkeypatch):
    monkeypatch.setattr(heads, "_CENTRES_AT_ONCE", 7)
    common = ("train.clip_norm=1e-3", "train.accumulate=2", "data.num_classes=40")
    task, batches = task_and_batches(*settings, *common, "distillation.teacher=none")
    seen, squares = [], {}
    task.step([next(batches)], 0)
    assert task.diagnostics is None
    centres = getattr(task.head, "centres", task.head.weight).detach().clone()
    bias = getattr(task.head, "bias", torch.zeros(40)).detach().clone()
    if "head.kind=softmax" not in settings:
        centres = F.normalize(centres)

    def with_half_near_their_centres(_, inputs, outputs):
        labels, (features, terms) = inputs[2], outputs
        features = features + 1e3 * centres[labels] * (torch.arange(4) % 2)[:, None]
        seen.append((features @ centres.T + bias).argmax(1) == labels)
        return features, terms

    task.objective.register_forward_hook(with_half_near_their_centres)
    for name, parameters in task.parameter_groups().items():
        for at, parameter in enumerate(p for p in parameters if p.requires_grad):
            parameter.register_post_accumulate_grad_hook(
                lambda p, key=(name, at): squares.update({key: p.grad.square().sum().item()})
            )
    task.diagnostics = {}
    task.step([next(batches), next(batches)], 1)
    expected = {"accuracy": torch.cat(seen).float().mean().item()}
    assert 0 < expected["accuracy"] < 1
    for branch in task.parameter_groups():
        total = sum(square for (name, _), square in squares.items() if name == branch)
        expected[f"gradient_norm/{branch}"] = total**0.5
    assert {key: value.item() for key, value in task.diagnostics.items()} == pytest.approx(
        expected, 1e-4
    )


def test_some_people_are_chosen_whole_whatever_the_runs_seed(watched):
    root = watched[0] / "set"
    keys = {decode_image(jpeg(key)).tobytes(): key for key in range(len(LABELS))}

    def chosen(*settings):
        config = load_config(TINY, [f"data.root={root}", "data.check_alignment=false", *settings])
        sources = open_sources(config, Processes(torch.device("cpu")), {}, None, 16)
        faces = map(sources.faces.face, range(len(sources.faces)))
        pairs = [(LABELS[keys[face.tobytes()]], label) for face, label in faces]
        stored = sorted({person for person, _ in pairs})
        assert sorted(pairs) == sorted(3 * [(person, at) for at, person in enumerate(stored)])
        assert sources.num_classes == len(stored)
        return set(stored)

    four = chosen("data.people=4")
    assert len(four) == 4 and four == chosen("data.people=4", "seed=1", "data.num_classes=99")
    assert four != chosen("data.people=4", "data.people_seed=1")
    assert four < (six := chosen("data.people=0.67")) and len(six) == 6
    for wrong in ("10", "0.1", "1", "2.5", "true"):
        with pytest.raises(MSMLError, match=r"data\.people"):
            chosen(f"data.people={wrong}")


def switches():
    cudnn, workspace = torch.backends.cudnn, os.environ.get("CUBLAS_WORKSPACE_CONFIG")
    return (
        torch.are_deterministic_algorithms_enabled(),
        cudnn.deterministic,
        cudnn.benchmark,
        workspace,
    )


class Witness(LossTerm):
    name, seen = "witness", []

    def forward(self, inputs):
        self.seen.append(switches())


def test_deterministic_kernels_last_as_long_as_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    settings = [
        "train.deterministic=true",
        "train.steps=1",
        f"losses={{'{__name__}:Witness': {{}}}}",
    ]
    train(load_config(TINY, settings), tmp_path)
    assert Witness.seen == [(True, True, False, ":4096:8")]
    with pytest.raises(MSMLError, match="no deterministic put_"), chosen_kernels(True):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    assert switches() == (False, False, True, None)
