"""What each kind of training starts from and hands back, and how a new kind plugs in."""

from pathlib import Path

import pytest
import torch

from msml import MSMLError, Recognizer
from msml.config import load_config
from msml.data import FaceSet
from msml.data.pairs import write_pairs
from msml.models import Network, load_model
from msml.models.files.opened import OpenedGraph, open_model
from msml.models.onnx.rebuild import CannotRebuildError
from msml.models.weights import save_weights
from msml.training import distillation as teacher
from msml.training import train
from msml.training.tasks.base import Task
from tests.data.builders import jpeg, noise
from tests.training.tiny import TINY, metrics, resume, run, saved_tensors, task_and_batches

BRIEF = ("data.synthetic.images=10", "train.epochs=1")


class InMemory(FaceSet):
    num_classes = 4

    def __init__(self, first=0):
        self.first = first

    def __len__(self):
        return 8

    def face(self, index):
        return noise(self.first + index), index % 4


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    network = Network(load_config(TINY, ["model.segmentation.enabled=false"]).model)
    save_weights(folder / "model.safetensors", network, threshold=0.25)
    write_pairs(folder / "both.bin", map(jpeg, range(20)), [True, False] * 5)
    write_pairs(folder / "strangers.bin", map(jpeg, range(20)), [False] * 10)
    return folder


def test_train_takes_ones_own_faces_and_returns_what_it_made(tmp_path, files):
    config = load_config(TINY, ["data.root=nowhere", f"data.validation={files / 'both.bin'}"])
    trial = train(config.changed({"train.max_steps": 1}), tmp_path, faces=InMemory())
    assert (trial.steps, trial.finished) == (1, False)
    with pytest.raises(MSMLError, match="The data changed"):
        train(config, tmp_path, resume=tmp_path, faces=InMemory(first=1))
    result = train(config, tmp_path, resume=tmp_path, faces=InMemory())
    assert (result.steps, result.finished) == (6, True) and result.weights.exists()
    threshold = Recognizer.load(result.best_weights).threshold
    assert threshold == result.scores["both/clean"]["threshold"]


def test_distilling_a_new_model_from_a_teacher_file_gives_it_a_threshold(tmp_path, files):
    settings = ("head.kind=none", f"distillation.teacher={files / 'model.safetensors'}")
    assert run(tmp_path, *BRIEF, *settings, f"data.validation={files / 'both.bin'}") == 0
    fitted = metrics(tmp_path, "validation")[-1]["both/clean/threshold"]
    assert Recognizer.load(tmp_path).threshold == pytest.approx(fitted)


def test_a_list_of_one_kind_of_pair_gives_no_threshold_and_no_best_model(tmp_path, files):
    alone, beside = tmp_path / "alone", tmp_path / "beside"
    assert run(alone, *BRIEF, f"data.validation={files / 'strangers.bin'}") == 0
    assert Recognizer.load(alone).threshold is None and not (alone / "best.safetensors").exists()
    assert run(beside, *BRIEF, f"data.validation=[{files}/strangers.bin, {files}/both.bin]") == 0
    fitted = metrics(beside, "validation")[-1]["both/clean/threshold"]
    assert Recognizer.load(beside).threshold == pytest.approx(fitted)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        (("head.kind=none", "distillation.teacher=init"), True),
        (("train.freeze_backbone=true", "train.freeze_batch_norm=true"), False),
    ],
)
def test_only_a_stand_in_keeps_the_originals_space(tmp_path, files, settings, kept):
    original = files / "model.safetensors"
    assert run(tmp_path, *BRIEF, *settings, "train.max_steps=1", flags=["--init", original]) == 0
    assert resume(tmp_path, *BRIEF, *settings) == 0
    model = Recognizer.load(tmp_path / "model.safetensors")
    assert (model.space == Recognizer.load(original).space) == kept
    assert (model.threshold == 0.25) == kept


def test_the_input_of_the_starting_model_and_of_the_teacher_can_be_declared(tmp_path, models):
    file = models / "mobilefacenet.onnx"
    settings = (*BRIEF, "train.max_steps=0", f"distillation.teacher={file}")
    flags = ["--no-occ", "--init", file, "--model-input", "imagenet"]
    assert run(tmp_path, *settings, flags=flags) == 0
    assert load_model(tmp_path).network.backbone.input.mean[0] == pytest.approx(0.485 * 255)
    assert load_config(tmp_path / "config.yaml").distillation.teacher_input == "imagenet"


def test_the_faces_settle_what_an_undeclared_starting_model_is_fed(tmp_path, models, faces):
    settings = (f"data.root={faces / 'lfw'}", "data.validation=[]", "train.max_steps=0")
    flags = ["--no-occ", "--init", models / "mobilefacenet.onnx"]
    assert run(tmp_path, *settings, flags=flags) == 0
    assert open_model(tmp_path).facts.model_input.pixels.startswith("imagenet")


def test_a_teacher_is_built_as_the_backbone_that_it_needs_or_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "examples")
    own, file = "own_parts:PlainConvNet", tmp_path / "teacher.safetensors"
    config = load_config(TINY, [f"model.backbone={own}", "model.options={channels: 4}"])
    save_weights(file, Network(config.model))
    student = ("model.backbone=timm:test_resnet", "model.width=1", "model.blocks=null")
    settings = (*student, "model.input_size=32", f"distillation.teacher={file}")
    with pytest.raises(MSMLError, match=rf"trusted_backbones=\[{own}\]"):
        task_and_batches(*settings)
    task, _ = task_and_batches(*settings, f"trusted_backbones=[{own}]")
    assert type(task.teacher.network.backbone).__name__ == "PlainConvNet"


def test_a_teacher_that_cannot_be_rebuilt_says_why_and_runs_on_its_own_device(
    monkeypatch, models, caplog
):
    def refuse(_):
        raise fault

    def load(*settings):
        opened, config = open_model(models / "mobilefacenet.onnx"), load_config(TINY, settings)
        return teacher._build(opened, config, torch.device("cuda", 3))

    asked, real, fault = [], Recognizer.load, CannotRebuildError("it has a Loop")
    monkeypatch.setattr(OpenedGraph, "network", refuse)
    monkeypatch.setattr(Recognizer, "load", lambda m, device: asked.append(device) or real(m))
    with caplog.at_level("INFO", "msml"):
        load()
    assert asked == [torch.device("cuda", 3)] and "it has a Loop" in caplog.text
    with pytest.raises(MSMLError, match="it has a Loop"):
        load("distillation.embedding_weight=0")
    fault = MSMLError("some weights are NaN")
    with pytest.raises(MSMLError, match="some weights are NaN"):
        load()


def test_a_teacher_that_fails_to_load_shows_its_own_error(tmp_path, files, capsys):
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes((files / "model.safetensors").read_bytes()[:-9])
    assert run(tmp_path / "run", f"distillation.teacher={cut}") == 1
    assert f"{cut}: it is cut short" in capsys.readouterr().err


def test_a_fitted_threshold_is_not_stated_and_stays_with_the_weights_it_fits(tmp_path, files):
    settings = (*BRIEF, f"data.validation={files / 'both.bin'}", "train.validate_every=1")
    assert run(tmp_path, *settings, "train.max_steps=1") == 0
    facts = open_model(tmp_path).facts
    assert facts.threshold is not None and not facts.threshold_is_stated
    assert resume(tmp_path, *BRIEF, "data.validation=[]") == 0
    assert open_model(tmp_path / "model.safetensors").facts.threshold is None


def test_a_stand_in_keeps_a_stated_threshold_stated(tmp_path, files):
    original, stated = open_model(files / "model.safetensors"), tmp_path / "stated.safetensors"
    original.save(stated, original.facts.with_threshold(0.4))
    settings = (*BRIEF, "head.kind=none", "distillation.teacher=init")
    assert run(tmp_path / "run", *settings, "train.max_steps=1", flags=["--init", stated]) == 0
    assert resume(tmp_path / "run", *settings) == 0
    facts = open_model(tmp_path / "run/model.safetensors").facts
    assert (facts.threshold, facts.threshold_is_stated) == (0.4, True)


class CountingDescent(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})
        for parameter in groups[0]["params"]:
            self.state[parameter] = {"count": torch.zeros(())}

    @torch.no_grad()
    def step(self):
        for parameter, state in self.state.items():
            parameter -= self.param_groups[0]["lr"] * parameter.grad
            state["count"] += 1


class NeverGoodEnough(Task):
    name = purpose = "never"

    def __init__(self, setup):
        super().__init__(setup)
        self.network, self.weights = Network(setup.config.model), {"size": 1.0}
        objective = torch.nn.ModuleDict({"network": self.network})
        objective.scale = torch.nn.Parameter(torch.ones(()))
        objective.register_buffer("measured", torch.tensor(7.0 if setup.checkpoint is None else 0))
        self.objective = self.add("objective", objective)

    def parameter_groups(self):
        return {"head": [self.objective.scale]}

    def terms(self, batch):
        return {"size": self.objective.scale * self.objective.measured}

    def validate(self, progress):
        return {"faces/clean": {"cosine": 0.5}}

    def conclude(self, progress, finished):
        if finished and not progress.best_scores:
            raise MSMLError("The original is better.")


def test_a_new_task_resumes_with_its_state_and_may_refuse_its_result(tmp_path, monkeypatch, capsys):
    for module in ("plan", "run"):
        monkeypatch.setattr(f"msml.training.{module}.choose_task", lambda _: NeverGoodEnough)
    monkeypatch.setattr("msml.training.tasks.base.build_optimizer", lambda g, _: CountingDescent(g))
    assert run(tmp_path, *BRIEF, "train.max_steps=1") == 0
    assert resume(tmp_path, *BRIEF) == 1
    assert "error: The original is better." in capsys.readouterr().err
    saved = saved_tensors(tmp_path)
    assert saved["objective.scale:count"] == 2 and saved["objective.measured"] == 7
    assert saved["objective.scale"] < 1 and not (tmp_path / "best.safetensors").exists()
