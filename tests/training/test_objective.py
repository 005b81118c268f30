import copy

import pytest
import torch

from msml import MSMLError
from msml.config import load_config
from msml.losses import LossTerm
from msml.models import Network
from msml.training import plan_training
from tests.training.tiny import task_and_batches

RECOGNITION = {"recognition", "masking"}


class Centred(LossTerm):
    name = "centred"

    def __init__(self, size):
        super().__init__()
        self.centre = torch.nn.Parameter(torch.ones(size))

    def forward(self, inputs):
        return (inputs.embedding[0] - self.centre).square().mean()


class MapSize(LossTerm):
    name = "map_size"

    def forward(self, inputs):
        return inputs.segmentation_maps[2].abs().mean()


class Nameless(LossTerm):
    pass


CENTRED = f"losses={{{__name__}:Centred: {{weight: 3, options: {{size: 16}}}}}}"


def moved_by_a_step(task, batch, parts):
    before = copy.deepcopy(parts)
    task.step([batch], 0)
    return {
        name
        for name, part in parts.items()
        for old, new in zip(before[name].parameters(), part.parameters(), strict=True)
        if (old - new).abs().max() > 1e-7
    }


@pytest.mark.parametrize(
    ("term", "moved"),
    [
        ("cross_entropy", {*RECOGNITION, "head", "projection"}),
        ("consensus", {"segmentation"}),
        ("pixel_cross_entropy", {"segmentation"}),
        ("embedding_distillation", RECOGNITION),
        ("stage_distillation", RECOGNITION),
        ("ring", {*RECOGNITION, "ring"}),
        ("centred", {*RECOGNITION, "centred"}),
    ],
)
@pytest.mark.parametrize("design", ["published", "lite", "separable"])
def test_each_term_moves_the_weights_it_should_and_only_those(term, moved, design):
    task, batches = task_and_batches(
        f"consensus.kind={'cross_entropy' if term == 'pixel_cross_entropy' else 'consensus'}",
        *("head.ring_weight=1", "head.projection=8", "train.weight_decay=0"),
        *(f"model.segmentation.design={design}", "distillation.decay=0.5", CENTRED),
    )
    objective, network = task.objective, task.network
    task.weights = dict.fromkeys(task.weights, 0.0) | {term: 1.0}
    parts = {
        "recognition": network.backbone,
        "masking": network.masking,
        "segmentation": network.segmentation,
        "head": task.head,
        "projection": objective.projection,
        "ring": objective.ring,
        "centred": objective.centred,
    }
    assert moved_by_a_step(task, next(batches), parts) == moved


@pytest.mark.parametrize("operator", ["published", "examples.own_parts:Gate"])
@pytest.mark.parametrize(
    ("term", "moved"),
    [
        # The last operator is after stage 3, and no operator's map carries a gradient.
        ("mask_sparsity", {"stem", "stage 1", "stage 2", "stage 3", "masking"}),
        ("map_size", {"segmentation"}),
    ],
)
def test_a_term_on_the_masks_or_maps_moves_only_what_makes_them(term, moved, operator):
    task, batches = task_and_batches(
        f"losses={{examples.own_parts:MaskSparsity: {{}}, {__name__}:MapSize: {{}}}}",
        *(f"model.masking.operator={operator}", "model.masking.stages=[1,3]"),
        *("train.weight_decay=0", "model.dropout=0"),
    )
    network, batch = task.network, next(batches)
    task.weights = dict.fromkeys(task.weights, 0.0) | {term: 1.0}
    parts = {f"stage {at}": stage for at, stage in enumerate(network.backbone.stages, 1)}
    parts |= {"stem": network.backbone.stem, "embedding": network.backbone.embedding}
    parts |= {"masking": network.masking, "segmentation": network.segmentation}
    assert moved_by_a_step(task, batch, parts | {"head": task.head}) == moved
    first, second = (task.step([batch], step)[term] for step in (1, 2))
    assert second < first


def test_cross_entropy_by_pixel_takes_the_place_of_the_consensus_loss():
    task, batches = task_and_batches(
        "consensus.kind=cross_entropy", "augmentation.lighting=false", "model.input_size=32"
    )
    network, batch = task.network, next(batches)
    batch = batch._replace(faces=batch.faces[:, :32, :32], covered=torch.rand(4, 32, 32) < 0.3)
    logits = network(network.preprocess(batch.faces)).mask_logits
    terms = task.terms(batch)
    expected = torch.nn.functional.cross_entropy(logits, (~batch.covered).long())
    torch.testing.assert_close(terms["pixel_cross_entropy"], expected)
    assert "consensus" not in terms


def test_ones_own_term_enters_the_loss_at_its_weight():
    task, batches = task_and_batches(CENTRED, "occlusion.enabled=false")
    figures = task.step([next(batches)], 0)
    torch.testing.assert_close(figures["loss"], figures["cross_entropy"] + 3 * figures["centred"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("centred", "module:Class"),
        ("json:JSONDecoder", "subclass of msml.losses.LossTerm"),
        (f"{__name__}:Centred", "'size'"),
        (f"{__name__}:Nameless", "a `name` of its own"),
    ],
)
def test_a_term_that_cannot_work_is_refused_before_the_data_is_opened(name, expected):
    with pytest.raises(MSMLError, match=expected):
        plan_training(load_config("ms1m", [f"losses={{{name}: {{}}}}"]))


@pytest.mark.parametrize("offset", [0, 1.5])
def test_an_offset_makes_a_branch_that_cannot_tell_lean_towards_visible(offset):
    task, batches = task_and_batches(
        *("model.segmentation.design=separable", "occlusion.mix={ellipse: 1}"),
        *(f"consensus.offset={offset}", "train.weight_decay=0", "train.momentum=0.1"),
        "train.segmentation_only=true",
    )
    network, batch = task.network, next(batches)
    network.segmentation.requires_grad_(False)
    last = network.segmentation.logit
    last.weight.zero_()
    last.bias.requires_grad_()
    task.updater.set_rates(8)
    for step in range(30):
        task.step([batch], step)
    covered, visible = network(network.preprocess(batch.faces)).mask_logits.unbind(1)
    assert (covered - visible).mean().item() == pytest.approx(-offset, abs=0.01)


def test_the_teacher_sees_the_clean_face_and_follows_a_moving_average():
    task, batches = task_and_batches("distillation.decay=0.9")
    teacher, seen = task.teacher.network, []
    task.step([next(batches)], 0)
    teacher.preprocess.register_forward_pre_hook(lambda _, faces: seen.append(faces[0]))
    for step, decay in [(5, 6 / 15), (1000, 0.9)]:
        before, batch = copy.deepcopy(teacher.state_dict()), next(batches)
        task.step([batch], step)
        assert torch.equal(seen.pop(), batch.clean) and not torch.equal(batch.clean, batch.faces)
        for name, student in task.network.state_dict().items():
            if student.is_floating_point():
                expected = decay * before[name] + (1 - decay) * student
                torch.testing.assert_close(teacher.state_dict()[name], expected)
    assert not any(layer.training for layer in teacher.modules())


def test_the_first_step_of_a_deep_network_has_a_sane_teacher():
    task, batches = task_and_batches("model.blocks=[3,4,6,3]", "model.width=0.5")
    assert task.step([next(batches)], 0)["stage_distillation"] < 1000


def test_a_frozen_backbone_and_a_loaded_teacher_stay_as_they_were():
    plain, _ = task_and_batches("occlusion.enabled=false")
    original = Network(plain.network.config).eval()
    before = copy.deepcopy(original.backbone.state_dict())
    task, batches = task_and_batches(
        *("init=given", "distillation.teacher=init", "head.kind=none"),
        *("train.freeze_backbone=true", "train.freeze_batch_norm=true"),
        original=original,
    )
    operator = task.network.masking["1"].join.weight.clone()
    task.step([next(batches)], 0)
    for network in (task.network, task.teacher.network):
        torch.testing.assert_close(network.backbone.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(task.network.masking["1"].join.weight, operator)
