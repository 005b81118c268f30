"""Hardening's verdict, on toy models whose gains and losses are known."""

from functools import cache

import numpy as np
import pytest

from msml import MSMLError
from msml.drawn_people import draw_face
from msml.images import write_image
from msml.inference.photos.framing import CropSizes
from msml.inference.photos.reader import FaceReader
from msml.training.hardening.acceptance import (
    DRAWN,
    REPAIRED,
    AcceptanceTest,
    Switches,
    closing_tables,
    drawn_cover,
    one_of_each_person,
)
from msml.training.hardening.real_photos import RealPhotos, read_real_photos, sets_and_people
from tests.models.helpers import unit

PEOPLE, SIZE = 100, 128
RNG = np.random.default_rng(0)
BARE, COMMON = unit(RNG.normal(size=(PEOPLE, SIZE))), unit(RNG.normal(size=(1, SIZE)))[0]
HELD_OUT = list(RNG.integers(256, size=(PEOPLE, 24, 24, 3), dtype=np.uint8))
KINDS = ["bare", "mask", "mask", "sunglasses"]
PHOTOS = RealPhotos(
    list(RNG.integers(256, size=(160, 2, 2, 3), dtype=np.uint8)),
    np.arange(160) // 4,
    np.array(KINDS * 40),
)


@cache
def what_is_shown():
    """For each picture, its person and what covers it."""
    shown = {face.tobytes(): (person, "clean") for person, face in enumerate(HELD_OUT)}
    for name in DRAWN:
        for person, face in enumerate(HELD_OUT):
            shown[drawn_cover(face, name, person)[0].tobytes()] = person, name
    for face, person, kind in zip(*PHOTOS, strict=True):
        shown[face.tobytes()] = person, f"real {kind}"
    return shown


class Toy:
    """A face is `own` of its person, `common` of one direction, and the rest noise."""

    def __init__(self, covered=0.35, common=0.0, seed=0, **own):
        self.own = {"clean": 1, "real_bare": 0.9} | own
        self.covered, self.common, self.seed, self.flips = covered, common, seed, set()

    def embed(self, faces, flip):
        self.flips.add(flip)
        return unit(np.array([self.one(face) for face in faces]))

    def one(self, face):
        person, name = what_is_shown()[face.tobytes()]
        own = self.own.get(name.replace(" ", "_"), self.covered)
        common = self.common * (name in DRAWN)
        noise = unit(np.random.default_rng([self.seed, *face.ravel()[:99]]).normal(size=(1, SIZE)))
        return own * BARE[person] + common * COMMON + np.sqrt(1 - own**2 - common**2) * noise[0]


def verdict(repaired, instant=None, real=None, threshold=None, **options):
    def hardened(switches):
        return repaired if switches.repairs else instant or Toy()

    return AcceptanceTest(Toy(), hardened, threshold, HELD_OUT, real).run(REPAIRED, **options)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (Toy(0.6), None),
        (Toy(), "gains nothing"),
        (Toy(seed=1), "gains nothing"),
        (Toy(0.6, clean=0.95), "changes bare faces"),
        (Toy(0.6, common=0.5), "covered strangers"),
        (Toy(0.9, block=0.25), "loses under a drawn cover (block)"),
    ],
    ids=["better", "the same", "luckier", "forgetful", "collapsing", "lopsided"],
)
def test_only_a_model_that_is_better_in_every_way_passes(model, fault):
    faults = verdict(model, can_switch=False).faults
    assert fault in faults[0] if fault else not faults


def test_the_fitted_threshold_is_not_raised_by_pictures_of_one_person():
    noise = unit(np.random.default_rng(3).normal(size=(200, SIZE)))
    repeated = unit(np.repeat(BARE[:40], 5, 0) + noise / 2)
    assert one_of_each_person(repeated).tolist() == list(range(0, 200, 5))
    # Cosines of random directions have a spread of 1/√128. 1 in 1,000 exceeds 3.09 times it.
    assert verdict(Toy(0.6)).threshold == pytest.approx(3.09 / np.sqrt(SIZE), abs=0.04)


@pytest.mark.parametrize("threshold", [None, 0.7])
def test_a_stored_threshold_counts_and_is_met_with_mirror_images(threshold):
    model = Toy(0.9)
    outcome = verdict(model, threshold=threshold)
    before, after = (each["held-out faces/mask"] for each in outcome[:2])
    assert model.flips == {threshold is not None}
    AcceptanceTest(stated := Toy(), lambda _: stated, threshold, real=PHOTOS, is_stated=True).run()
    assert stated.flips == {False}
    assert (before["true_accepts"] == 0) == (threshold is not None)
    assert after["true_accepts"] == 1 and after["false_accepts"] < 0.003


@pytest.mark.parametrize(
    ("repaired", "instant", "real", "switches"),
    [
        (Toy(0.6), Toy(0.5), None, Switches(repairs=("mask", "other"))),
        (Toy(0.6), Toy(0.5, mask=0.7, mask_and_cap=0.7), None, Switches(repairs=("other",))),
        (Toy(0.6), Toy(0.6), None, Switches()),
        (Toy(0.6, real_mask=0.3), Toy(0.4), PHOTOS, Switches(repairs=("other",))),
        (Toy(0.6), Toy(0.4, real_sunglasses=0.2), PHOTOS, Switches(("mask", "other"), REPAIRED)),
    ],
)
def test_a_part_stays_on_for_a_kind_only_if_it_earns_its_place(repaired, instant, real, switches):
    outcome = verdict(repaired, instant, real)
    assert outcome.switches == switches
    assert bool(outcome.faults) == (not switches.repairs)
    assert len(outcome.notes) == 5 - sum(map(len, switches))


def test_the_scores_are_those_of_the_model_with_the_switches_that_it_ends_with():
    def hardened(switches):
        return Toy(
            real_mask=0.6, real_sunglasses=0.1 if "sunglasses" in switches.realigns else 0.35
        )

    outcome = AcceptanceTest(Toy(), hardened, 0.3, real=PHOTOS).run()
    assert outcome.switches.realigns == ("mask", "other") and not outcome.faults
    for kind, gains in {"sunglasses": False, "mask": True}.items():
        before, after = (each[f"real photos/{kind}"]["true_accepts"] for each in outcome[:2])
        assert after > before if gains else after == before


def test_covers_that_are_taken_for_bare_faces_do_not_escape_the_check():
    kinds = np.where(np.arange(160) % 4 == 0, "gallery", "bare")
    kinds[3] = "sunglasses"
    model = Toy(real_mask=0.1)
    outcome = AcceptanceTest(Toy(), lambda _: model, 0.3, real=PHOTOS._replace(kinds=kinds)).run()
    assert outcome.faults == ["it accepts fewer of your real photos"]


def test_real_photos_meet_their_persons_bare_ones_and_never_themselves():
    class Table:
        def __init__(self, rows):
            self.embed = lambda faces, flip: np.eye(4)[rows]

    # Ann has a bare photo and two covered ones. Bob has two covered ones only.
    people, kinds = np.array(["ann"] * 3 + ["bob"] * 2), np.array(["bare"] + ["mask"] * 4)
    real = RealPhotos([None] * 5, people, kinds)
    test = AcceptanceTest(Table([0, 1, 1, 2, 3]), lambda _: Table([0, 0, 2, 3, 3]), 0.5, real=real)
    before, after, *_ = test.run()
    assert before["real photos/mask"]["true_accepts"] == 0 and "real photos/bare" not in after
    figures = after["real photos/mask"]
    assert (figures["true_accepts"], figures["false_accepts"]) == (2 / 4, 1 / 6)


def test_the_closing_tables_lead_with_real_photos_and_say_what_is_drawn():
    text = closing_tables(verdict(Toy(0.6), real=PHOTOS), True)
    assert text.index("Your real photos") < text.index("mask (80)") < text.index("Drawn covers")
    assert all(f"\n{kind}  " in text for kind in ("mask and cap", "sunglasses", "block"))


@pytest.mark.parametrize(
    ("folders", "sets", "people"),
    [
        ("ann bo", ["", ""], "ann bo"),
        ("sales/ann sales/bo hr/cy", ["", "", ""], "sales/ann sales/bo hr/cy"),
        ("gallery/Ann Masks/ann Masks/bo", ["gallery", "masks", "masks"], "ann ann bo"),
        ("ann ann/masks bo bo/masks", ["", "masks", "", "masks"], "ann ann bo bo"),
        ("a/ann a/bo a/cy b/ann b/bo b/cy", list("aaabbb"), "ann bo cy ann bo cy"),
        ("ann/1 bo/1 cy/1 ann/2 bo/2 cy/2", list("111222"), "ann bo cy ann bo cy"),
    ],
)
def test_a_level_of_folders_may_hold_sets(folders, sets, people):
    assert sets_and_people(folders.split()) == (sets, people.split())


def test_real_photos_without_people_are_refused(tmp_path):
    for person in range(3):
        write_image(tmp_path / f"{person}.png", draw_face(person, 0))
    with pytest.raises(MSMLError, match="a folder for each of two or more people"):
        read_real_photos(tmp_path, FaceReader(align=False), CropSizes())


def test_real_photos_are_sorted_by_their_folders_or_else_by_what_they_show(faces, tmp_path):
    counts = {"bare": 160, "masks": 86, "sunglasses": 83}
    for name, count in counts.items():
        files = sorted((faces / "rof" / name).glob("*/*.jpg"))
        for number in np.linspace(0, len(files) - 1, count).astype(int):
            for folder in (tmp_path / "flat", tmp_path / "sets" / name):
                (folder := folder / files[number].parent.name).mkdir(parents=True, exist_ok=True)
                (folder / f"{name}{number}.jpg").write_bytes(files[number].read_bytes())
    for layout, slack in {"sets": 0, "flat": 0.15}.items():
        real = read_real_photos(tmp_path / layout, FaceReader(align=False), CropSizes())
        found = [(real.kinds == kind).sum() for kind in ("bare", "mask", "sunglasses")]
        assert found == pytest.approx(list(counts.values()), rel=slack)
        assert len(set(real.people)) == len(list((tmp_path / "flat").iterdir()))
