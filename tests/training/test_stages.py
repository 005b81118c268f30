"""The runs that come before a run: its teacher's, and its segmentation branch's."""

import itertools
import re
import signal

import pytest
import torch
import yaml
from safetensors.torch import load_file

from msml.cli.train import main
from msml.losses import LossTerm
from msml.training.tasks.base import Task
from tests.training.tiny import arguments, assert_identical, metrics, run, saved_tensors, torchrun

PRETRAINED = ("pretraining.length=0.3", "model.segmentation.design=separable")
STAGED = (*PRETRAINED, "distillation.teacher=clean")


def weights(folder, branch):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if name.startswith(branch)}


def assert_same_branch(first, second, branch="segmentation"):
    assert weights(first, branch)
    torch.testing.assert_close(weights(first, branch), weights(second, branch), rtol=0, atol=0)


def test_a_clean_teacher_is_the_plain_model(tmp_path):
    whole, plain = tmp_path / "whole", tmp_path / "plain"
    assert run(whole, "distillation.teacher=clean") == 0
    assert run(plain, flags=["--no-occ"]) == 0
    assert_same_branch(whole / "teacher", plain, "backbone")
    assert run(tmp_path / "by hand", f"distillation.teacher={plain}") == 0
    assert_identical(whole, tmp_path / "by hand")


def test_pretraining_moves_only_the_branch_which_then_stays_as_it_is(tmp_path):
    start, whole = tmp_path / "start", tmp_path / "whole"
    settings = (*PRETRAINED, "head.ring_weight=1", "head.projection=8")
    assert run(start, *settings, "train.max_steps=0") == run(whole, *settings) == 0
    for branch in ("backbone", "masking"):
        assert_same_branch(start, whole / "segmentation", branch)
    assert_same_branch(whole, whole / "segmentation")
    for branch in ("segmentation.encoder.0", "masking", "backbone.stem"):
        before, after = weights(start, branch), weights(whole, branch)
        assert not any(tensor.equal(after[name]) for name, tensor in before.items())
    assert "consensus" not in metrics(whole)[-1]
    assert "cross_entropy" not in metrics(whole / "segmentation")[-1]


def test_pretraining_keeps_the_users_occluders_in_their_proportions(tmp_path):
    own = ("occlusion.mix={block: 3, scarf: 1}", "occlusion.options={block: {fill: noise}}")
    assert run(tmp_path, *PRETRAINED, *own, "train.max_steps=1") == 0
    used = yaml.safe_load((tmp_path / "segmentation/config.yaml").read_text())["occlusion"]
    assert used["mix"]["block"] == pytest.approx(3 * used["mix"]["scarf"])
    assert used["mix"]["textured"] > 0 and used["options"] == {"block": {"fill": "noise"}}


def test_a_run_resumes_from_any_stage(tmp_path, monkeypatch, capsys):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(whole, *STAGED) == 0
    real, calls = Task.step, itertools.count(1)

    def step(*arguments):
        if next(calls) in (15, 40, 60):  # The stages have 30, 21 and 30 steps.
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(Task, "step", step)
    assert run(broken, *STAGED) == run(broken, *STAGED) == 1
    assert f"{broken} already holds a run" in capsys.readouterr().err
    assert [main(["--resume", str(broken)]) for _ in range(3)] == [1, 1, 0]
    assert_identical(whole, broken)


def test_after_a_trial_the_earlier_stages_are_finished_first(tmp_path):
    assert run(tmp_path, *STAGED, "train.max_steps=2") == 0
    assert main(["--resume", str(tmp_path)]) == 0
    assert len(metrics(tmp_path / "teacher")) == len(metrics(tmp_path)) == 30
    assert metrics(tmp_path / "segmentation")[-1]["epoch"] == 1
    assert_same_branch(tmp_path, tmp_path / "segmentation")
    used = saved_tensors(tmp_path)
    for name, tensor in load_file(tmp_path / "teacher/model.safetensors").items():
        assert used[f"teacher.network.{name}"].equal(tensor)


def test_a_checkpoint_goes_on_elsewhere_without_its_stages(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert run(first, *STAGED) == 0
    assert run(second, *STAGED, flags=["--resume", first / "checkpoints/step-00000020"]) == 0
    assert_identical(first, second)


def test_a_branch_is_pretrained_around_an_init_model(tmp_path):
    plain, tuned = tmp_path / "plain", tmp_path / "tuned"
    assert run(plain, "train.max_steps=2", flags=["--no-occ"]) == 0
    assert run(tuned, *STAGED, "train.max_steps=2", flags=["--init", plain]) == 0
    assert main(["--resume", str(tuned)]) == 0
    assert_same_branch(plain, tuned / "segmentation", "backbone")
    assert_same_branch(tuned, tuned / "segmentation")


class OnCovers(LossTerm):
    name = "on_covers"

    def forward(self, inputs):
        wrong = inputs.mask_logits[:, 0].sigmoid() - inputs.covered.float()
        return inputs.covered_share + 0 * (wrong.mean() + inputs.teacher_embedding.mean())


class Never(LossTerm):
    name = "never"

    def forward(self, inputs):
        return None


class Sometimes(LossTerm):
    name, calls = "sometimes", 0

    def forward(self, inputs):
        self.calls += 1
        return inputs.embedding.square().mean() if self.calls == 2 else None


def test_own_terms_get_the_masks_beside_a_frozen_branch_and_an_idle_one_is_named(tmp_path, capsys):
    terms = ", ".join(f"{__name__}:{name}: {{}}" for name in ("OnCovers", "Never", "Sometimes"))
    settings = (f"losses={{{terms}}}", "train.max_steps=3", "train.log_every=3")
    assert run(tmp_path, *STAGED, *settings, "occlusion.mix={block: 1}") == 0
    [line] = metrics(tmp_path)
    assert 0.05 < line["on_covers"] < 0.95 and line["sometimes"] > 0 and "consensus" not in line
    assert re.findall(r"term (\w+) has given no value", capsys.readouterr().err) == ["never"]


def test_two_processes_go_through_all_stages(tmp_path):
    settings = (*STAGED, "head.partial_fc=true", "train.max_steps=3")
    torchrun(2, "-m", "msml.cli.train", *arguments(tmp_path, *settings))
    assert_same_branch(tmp_path, tmp_path / "segmentation")


def test_without_occlusion_there_is_no_branch_to_train(tmp_path, capsys):
    assert run(tmp_path / "plain", *STAGED, "train.max_steps=1", flags=["--no-occ"]) == 0
    assert not (tmp_path / "plain/segmentation").exists()
    assert run(tmp_path / "alone", "train.segmentation_only=true", flags=["--no-occ"]) == 1
    assert "needs model.segmentation.enabled, occlusion" in capsys.readouterr().err
