"""The re-aligner: its geometry, what it learns, and how the judge switches a model's parts."""

import cv2
import numpy as np
import pytest
import torch

from msml import MSMLError
from msml.config import load_config
from msml.drawn_people import draw_face
from msml.images import write_image
from msml.models.designs import Output
from msml.models.hardening.realigner import COVER_KINDS, SIDE, Realigner, raw_pixels
from msml.models.hardening.warping import Warp
from msml.models.preprocessing import InputSpec, Preprocess
from msml.training.hardening.judge import Judge, RealPhotos
from msml.training.hardening.judging import read_real_photos
from msml.training.hardening.losses import MaskCrossEntropy, RecentFaces
from msml.training.hardening.objective import CopiesObjective
from msml.training.hardening.photographing import draw_error, misplaced
from msml.training.hardening.realigning import RealigningObjective
from msml.training.hardening.table import closing_tables
from msml.training.optimization.soap import Soap
from tests.models.helpers import eager, random_faces, stirred, tiny_network, unit, with_repairs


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
        errors = [draw_error(rng, 1) for _ in faces]
        shown = np.stack(
            [misplaced(face, error) for face, error in zip(faces, errors, strict=True)]
        )
        return torch.tensor(shown), torch.tensor([(*error, 1) for error in errors])

    torch.manual_seed(0)
    objective, unseen = RealigningObjective(Realigner(raw_pixels(SIDE))), batch(people[24:])
    optimizer = Soap([{"params": list(objective.parameters()), "lr": 3e-3}], 0.9, 0)
    before = objective(*unseen)["placing"].item()
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / 200)
        terms = objective(*batch(people[step % 2 : 24 : 2]))
        (terms["placing"] + terms["votes"]).backward()
        optimizer.step(), optimizer.zero_grad()
    assert objective(*unseen)["placing"] < 0.8 * before


def test_each_term_moves_the_shared_layers_and_only_its_own_head():
    objective = RealigningObjective(moving(Realigner(raw_pixels(SIDE))))
    torch.nn.init.normal_(objective.network.kind.weight, 0, 0.1)
    labels, layers = torch.tensor([[1.1, 0.1, 0, 0, 1]] * 2), objective.network
    weights = [layers.first.weight, layers.vote.weight, layers.kind.weight]
    moved = {
        name: [
            each is not None and bool(each.any())
            for each in torch.autograd.grad(term, weights, None, True, allow_unused=True)
        ]
        for name, term in objective(torch.tensor(random_faces(2)), labels).items()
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
    network = with_repairs(tiny_network(segmentation=False))
    side, terms = network.backbone.input.size, [MaskCrossEntropy(1, 0)]
    log_odds = torch.full((1, 1, side, side), 2.0, requires_grad=True)
    output = Output(torch.ones(1, 4), torch.cat([log_odds, 0 * log_odds], 1), ())
    results = CopiesObjective(network, terms, True, RecentFaces(4))._results(
        output,
        output,
        torch.tensor([0]),
        torch.zeros(1, side, side, dtype=torch.bool),
        torch.tensor([suspect]),
        copies=1,
    )
    [gradient] = torch.autograd.grad(results.terms["mask"], log_odds)
    assert bool((gradient < 0).all()) == suspect


class Toy:
    """Embeds a flat picture by its grey level. `harms` say how much each part adds to the noise."""

    def __init__(self, realigner=None, drawn=(0, 0), real=(0, 0)):
        self.realigner, self.harms = realigner, {False: drawn, True: real}

    def __call__(self, faces):
        return unit(np.array([self.embed(face) for face in faces]))

    def embed(self, face):
        is_real, level = len(face) == 2, int(np.bincount(face[..., 0].ravel()).argmax())
        if not is_real:
            level = int(np.median(face[[0, 0, -1, -1, 56, 56], [0, -1, 0, -1, 0, -1], 0]))
        noise = float(np.ptp(face) > 0) * 2.5
        if noise and self.realigner:
            parts = [float(self.realigner.realigns[2]), float(self.realigner.repairs[2])]
            noise += np.dot(parts, self.harms[is_real])
        own, other = (np.random.default_rng(seed) for seed in (level, int(face.sum())))
        return own.normal(size=64) + noise * other.normal(size=64)


def judged(drawn, real=None):
    realigner = Realigner(raw_pixels(SIDE))
    faces = [np.full((112, 112, 3), 40 + 5 * person, np.uint8) for person in range(30)]
    photos = None
    if real is not None:
        shown = [np.full((2, 2, 3), person, np.uint8) for person in range(20) for _ in range(4)]
        for number, photo in enumerate(shown):
            photo[0, 0, 1] += 30 * (number % 4)
        photos = RealPhotos(shown, np.arange(80) // 4, 2 * (np.arange(80) % 4 > 0))
    model = Toy(realigner, drawn, real or (0, 0))
    judgement = Judge(Toy(), model, realigner, has_repairs=True).judge(faces, 0.4, photos)
    return judgement, (realigner.realigns[2].item(), realigner.repairs[2].item())


@pytest.mark.parametrize(
    ("drawn", "real", "switches"),
    [
        ((-0.7, -0.7), None, (1, 1)),
        ((-1.4, 0.7), None, (1, 0)),
        ((-0.7, -0.7), (-0.7, -0.7), (1, 1)),
        ((-0.7, -0.7), (-1, 3), (1, 0)),
        ((-0.7, -0.7), (3, 3), (0, 0)),
    ],
)
def test_a_part_stays_on_for_a_kind_only_if_it_earns_its_place(drawn, real, switches):
    judgement, found = judged(drawn, real)
    assert found == switches and bool(judgement.faults) == (switches == (0, 0))
    assert bool(judgement.switched_off) == (switches != (1, 1))


def test_the_closing_tables_lead_with_real_photos_and_say_what_is_drawn():
    text = closing_tables(judged((-0.7, -0.7), (-0.7, -0.7))[0], 30, True)
    assert text.index("Your real photos") < text.index("mask (60)") < text.index("Drawn covers")
    assert all(f"\n{kind}  " in text for kind in ("mask and cap", "sunglasses", "block"))


def test_real_photos_without_people_are_refused(tmp_path):
    for person in range(3):
        write_image(tmp_path / f"{person}.png", draw_face(person, 0))
    with pytest.raises(MSMLError, match="a folder for each of two or more people"):
        read_real_photos(load_config("harden", [f"hardening.real={tmp_path}"]), None)


@pytest.mark.parametrize(
    ("kind", "shift", "share"), [("other", 0.08, 0), ("other", 0.2, 1), ("mask", 0.08, 1)]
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
