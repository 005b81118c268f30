"""The re-aligner in PyTorch: its geometry, and how it is trained."""

import json
import shutil
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from masks import TEMPLATE
from msml.drawn_people import draw_face
from msml.inference.photos.alignment import move_matrix, place_faces, similarity_transform
from msml.losses import TermInputs
from msml.models import load_model
from msml.models.hardening.layers import Warp
from msml.models.hardening.realigner import Realigner, raw_pixels
from msml.models.onnx.realigner import COVER_KINDS, SIDE
from msml.models.preprocessing import InputSpec, Preprocess
from msml.models.weights import save_weights
from msml.training.hardening.losses import MaskCrossEntropy
from msml.training.hardening.objective import mask_targets
from msml.training.hardening.samples import misplaced, random_error
from msml.training.soap import Soap
from tests.models.helpers import eager, random_faces, stirred, tiny_network, unit, with_repairs
from tools import realigner_samples, train_realigner


def as_images(faces):
    return torch.tensor(np.stack(faces)).permute(0, 3, 1, 2).float()


def moving(realigner, kind="mask", bias=1.0):
    """One that moves every face a little, and takes it for `kind`."""
    with torch.no_grad():
        realigner.vote.weight[:2].normal_(
            0, 0.02 * bias, generator=torch.Generator().manual_seed(0)
        )
        realigner.kind.weight.zero_()
        realigner.kind.bias.copy_(20 * torch.eye(4)[COVER_KINDS.index(kind)])
    return realigner


def test_a_warp_undoes_the_error_that_opencv_made():
    face, error = cv2.GaussianBlur(draw_face(0, 0), (0, 0), 2), (1.1, 0.15, 0.1, -0.05)
    wrong = misplaced(face, error)
    undone = Warp(112)(as_images([wrong]), torch.tensor([error]))[0].permute(1, 2, 0).numpy()
    assert np.abs(undone - face)[25:90, 25:90].max() < 4 < np.abs(wrong - face.astype(int)).mean()


def test_it_learns_to_undo_errors_on_people_that_it_has_not_seen():
    rng = np.random.default_rng(0)
    people = [cv2.resize(draw_face(person, 0), (SIDE, SIDE)) for person in range(40)]

    def batch(faces):
        errors = [random_error(rng, 1) for _ in faces]
        shown = np.stack(
            [misplaced(face, error) for face, error in zip(faces, errors, strict=True)]
        )
        return torch.tensor(shown), torch.tensor(errors), torch.ones(len(faces)).long()

    torch.manual_seed(0)
    network, unseen = Realigner(raw_pixels(SIDE), version=1), batch(people[24:])
    objective = partial(train_realigner.loss_terms, network)
    optimizer = Soap([{"params": list(network.parameters()), "lr": 3e-3}], 0.9, 0)
    before = objective(*unseen)["placing"].item()
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / 200)
        terms = objective(*batch(people[step % 2 : 24 : 2]))
        (terms["placing"] + terms["votes"]).backward()
        optimizer.step(), optimizer.zero_grad()
    assert objective(*unseen)["placing"] < 0.8 * before


def test_each_term_moves_the_shared_layers_and_only_its_own_head():
    layers = moving(Realigner(raw_pixels(SIDE)))
    torch.nn.init.normal_(layers.kind.weight, 0, 0.1)
    batch = (
        torch.tensor(random_faces(2)),
        torch.tensor([[1.1, 0.1, 0, 0]] * 2),
        torch.ones(2).long(),
    )
    weights = [layers.first.weight, layers.vote.weight, layers.kind.weight]
    moved = {
        name: [
            each is not None and bool(each.any())
            for each in torch.autograd.grad(term, weights, None, True, allow_unused=True)
        ]
        for name, term in train_realigner.loss_terms(layers, *batch).items()
    }
    geometry = [True, True, False]
    assert moved == {"placing": geometry, "votes": geometry, "cover_kind": [True, False, True]}


def test_its_weights_suit_any_pixel_scaling():
    faces, raw = torch.tensor(np.stack([draw_face(1, 0)])), moving(Realigner(raw_pixels(112)))
    spec = InputSpec(112, (104, 117, 124), (57, 58, 59), "BGR")
    other = Realigner(spec)
    other.load_state_dict(raw.state_dict())
    expected = raw(faces.permute(0, 3, 1, 2).float()).moves
    torch.testing.assert_close(other(Preprocess(spec)(faces)).moves, expected, atol=1e-4, rtol=0)
    assert (expected - torch.tensor([1, 0, 0, 0])).abs().max() > 0.005


@pytest.mark.parametrize(
    ("kind", "switched_off", "changes"),
    [("bare", False, False), ("mask", False, True), ("mask", True, False)],
)
def test_a_bare_face_or_a_kind_that_is_switched_off_keeps_its_embedding(
    kind, switched_off, changes
):
    original, faces = tiny_network(segmentation=False), random_faces(2)
    network = stirred(with_repairs(original), 9 if kind == "mask" else -9)
    realigner = moving(network.add_realigner(), kind)
    if switched_off:
        realigner.realigns[2] = realigner.repairs[2] = 0
    found, before = (unit(eager(each, faces).embedding) for each in (network, original))
    assert (abs(found - before).max() > 1e-4) == changes


def test_the_mask_comes_back_in_the_pixels_that_were_given():
    finder = with_repairs(tiny_network(segmentation=False, input_size=112)).segmentation
    side = finder.middle.shape[-1]
    given = np.zeros((112, 112), np.uint8)
    given[60:90, 20:60] = 255
    moves = torch.tensor([[1.1, 0.15, 0.2, -0.15]])
    seen = torch.nn.functional.adaptive_avg_pool2d(
        Warp(112)(as_images([given[..., None]]), moves), side
    )

    def overlap(logits):
        found = logits[0, 0].numpy() > 0
        return (found & (given > 0)).sum() / (found | (given > 0)).sum()

    assert overlap(finder.mask_logits(seen - 127, 112, moves)) > 0.85
    assert overlap(finder.mask_logits(seen - 127, 112)) < 0.6


@pytest.mark.parametrize("suspect", [False, True])
def test_a_face_that_was_covered_already_does_not_teach_that_its_cover_is_skin(suspect):
    log_odds = torch.full((1, 1, 8, 8), 2.0, requires_grad=True)
    logits, nothing = torch.cat([log_odds, 0 * log_odds], 1), torch.zeros(1, 8, 8, dtype=torch.bool)
    truth = mask_targets(logits, nothing, torch.tensor([suspect]))
    loss = MaskCrossEntropy(1, 0)(TermInputs(None, (), torch.tensor([-1]), logits, truth))
    [gradient] = torch.autograd.grad(loss, log_odds)
    assert bool((gradient < 0).all()) == suspect


def test_a_samples_label_is_where_its_landmarks_went(monkeypatch):
    for name in ("_photographed", "_framed"):
        monkeypatch.setattr(realigner_samples, name, lambda image, *_: image)
    monkeypatch.setattr(realigner_samples, "_PICK_OUTFIT", lambda _: 0)
    points, image = TEMPLATE + realigner_samples.MARGIN, np.zeros((176, 176, 3), np.uint8)
    for point in points:
        cv2.circle(image, point.round().astype(int), 3, (255, 255, 255), -1)
    rng, errors = np.random.default_rng(0), []
    for _ in range(20):
        crop, move, _ = realigner_samples.draw_sample(
            [realigner_samples.Portrait(image, points)], 112, rng
        )
        dots = cv2.connectedComponentsWithStats((crop[..., 0] > 127).view(np.uint8))[3][1:]
        expected = cv2.transform(TEMPLATE[None], move_matrix(move, 112))[0]
        if len(dots) == 5:
            found = dots[np.linalg.norm(expected[:, None] - dots, axis=2).argmin(1)]
            undone = cv2.transform(expected[None], similarity_transform(found))[0]
            errors.append(np.abs(undone - TEMPLATE).max())
    assert len(errors) > 10 and np.median(errors) < 0.7


def test_the_training_command_writes_weights_like_those_that_ship(faces, detector, tmp_path):
    for file in sorted((faces / "open/london").iterdir())[:2]:
        shutil.copyfile(file, tmp_path / file.name)
    output = tmp_path / "out.safetensors"
    assert (
        train_realigner.main([*map(str, [tmp_path, output, "--steps", 2, "--detector", detector])])
        == 0
    )
    new, shipped = load_file(output), Realigner(raw_pixels(SIDE)).take_ready_made().state_dict()
    assert {k: v.shape for k, v in new.items()} == {k: v.shape for k, v in shipped.items()}
    assert new["vote.weight"].any() and output.stat().st_size < 1e6


def test_onnx_and_pytorch_make_the_same_of_a_face(faces):
    crops = [cv2.imread(str(file))[..., ::-1] for file in sorted(faces.glob("rof/*/003/*.jpg"))]
    found = place_faces(crops)
    expected = Realigner(raw_pixels(112)).take_ready_made().place(as_images(crops))
    assert found.moves == pytest.approx(expected.moves.numpy(), abs=2e-3)
    assert found.worn.tolist() == [COVER_KINDS[kind] for kind in expected.kinds]
    assert {"bare", "mask"} <= set(found.worn)


def test_weights_of_format_3_keep_their_own_realigner_which_moves_any_framing(tmp_path):
    network, file = stirred(with_repairs(tiny_network(segmentation=False))), tmp_path / "old"
    network.add_realigner()
    network.realigner = moving(Realigner(network.backbone.input, version=1), bias=40)
    save_weights(file, network)
    with safe_open(file, "pt") as stored:
        header = json.loads(stored.metadata()["msml"]) | {"format_version": 3}
    del header["model"]["realigner_version"]
    save_file(load_file(file), tmp_path / "old.safetensors", {"msml": json.dumps(header)})
    opened = load_model(tmp_path / "old.safetensors").network
    images = opened.preprocess(torch.tensor(random_faces(2)))
    estimated = network.realigner.place(images).moves
    assert (estimated - torch.tensor([1, 0, 0, 0])).abs().max() > 0.3
    torch.testing.assert_close(opened.realigner(images).moves, estimated)


@pytest.mark.parametrize(
    ("kind", "shift", "share"),
    [("other", 0.08, 0), ("other", 0.2, 1), ("mask", 0.08, 1)],
)
def test_under_a_hand_or_object_only_a_plain_error_is_undone(monkeypatch, kind, shift, share):
    realigner, images = Realigner(raw_pixels(112)), as_images([draw_face(0, 0)])
    logits = 20 * torch.eye(4)[[COVER_KINDS.index(kind)]]
    found = realigner.place(images)._replace(
        moves=torch.tensor([[1, 0, shift, 0]]), kind_logits=logits
    )
    monkeypatch.setattr(realigner, "place", lambda _: found)
    result = realigner(images)
    assert result.moves[0].tolist() == pytest.approx([1, 0, share * shift, 0])
    assert torch.allclose(result.images, images, atol=0.01) == (share == 0)


@pytest.mark.parametrize(
    ("move", "undone"),
    [
        ([1.05, 0.1, 0.05, -0.04], [1.05, 0.1, 0.05, -0.04]),
        ([1.02, 0.1, 0.05, -0.11], [1, 0.1, 0.05, 0]),
        ([0.95, 0.1, 0.05, -0.2], [1, 0, 0, 0]),
        ([1.3, 0.1, 0.05, 0], [1, 0, 0, 0]),
    ],
    ids=["an error", "a near framing", "Frigate's", "a tight box"],
)
def test_another_framing_keeps_its_zoom_and_height_and_gets_no_repairs(monkeypatch, move, undone):
    realigner, images = Realigner(raw_pixels(112)), as_images([draw_face(0, 0)])
    found = realigner.place(images)._replace(
        moves=torch.tensor([move]), kind_logits=20 * torch.eye(4)[[2]]
    )
    monkeypatch.setattr(realigner, "place", lambda _: found)
    result = realigner(images)
    assert result.moves[0].tolist() == pytest.approx(undone)
    assert result.repairing.item() == pytest.approx(float(move == undone), abs=1e-6)
