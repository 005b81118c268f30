"""The hardening task, on a tiny recogniser that learns drawn people in a few seconds."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
import torch
import yaml
from torch.nn import functional as F

import masks
from masks.augmentation import Look
from msml import MSMLError, Recognizer
from msml.assets import faces_of_nobody
from msml.cli.export import main as export_main
from msml.cli.harden import main
from msml.cli.train import main as train_main
from msml.config import load_config
from msml.data.loader import Position
from msml.drawn_people import draw_face
from msml.errors import NotImprovedError
from msml.images import read_image, write_image
from msml.models import load_model
from msml.models.files.opened import open_model
from msml.models.weights import save_weights
from msml.training import harden, plan_training, train
from msml.training.hardening.acceptance import DRAWN, drawn_cover
from msml.training.hardening.objective import HardNegatives, split_copies
from msml.training.hardening.repairs import InputFaces
from msml.training.hardening.samples import OccludedCopies
from msml.training.plan import choose_task
from msml.training.runtime.processes import Processes
from msml.training.sources import Sources
from msml.training.start_model import StartModel
from msml.training.storage.run_folder import RunFolder
from msml.training.tasks.base import Setup
from tests.models.helpers import stirred, tiny_network
from tests.models.onnx_helpers import write_like_insightface
from tests.training.tiny import assert_identical, metrics, people, run, torchrun

QUICK = ["train.precision=float32", "model.masking.width=8", "train.batch_size=4"]
ALONE = "hardening.realigner=false"


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawn")
    for person in range(80):
        write_image(folder / f"{person}.png", draw_face(person, 0))
    return folder


@pytest.fixture(scope="module")
def original(drawn, tmp_path_factory):
    """Random weights, whose BN statistics spread these faces out as training would."""
    network = tiny_network(segmentation=False, embedding_size=32).train()
    faces = InputFaces([drawn])
    with torch.no_grad():
        network.backbone.embedding.output_norm.bias.zero_()
        network(network.preprocess(torch.tensor(np.stack([faces.face(i)[0] for i in range(80)]))))
    path = tmp_path_factory.mktemp("original") / "original.safetensors"
    save_weights(path, network.eval(), threshold=0.55)
    return path


def command(original, faces, output, *settings, flags=()):
    return [*map(str, [original, faces, "--output", output, *flags]), "--set", *QUICK, *settings]


@pytest.fixture(scope="module")
def hardened(original, tmp_path_factory):
    """On enough faces that 64 are held out, since fewer cannot show a gain beyond chance."""
    drawn = tmp_path_factory.mktemp("many")
    for person in range(200, 456):
        write_image(drawn / f"{person}.png", draw_face(person, 0))
    output = tmp_path_factory.mktemp("hardened") / "out.safetensors"
    settings = [*QUICK, "train.steps=160", "train.lr=0.06", "train.segmentation_lr=0.1"]
    settings.append(ALONE)  # The re-aligner takes some drawn people for covered.
    return harden(
        original,
        drawn,
        output,
        settings=[*settings, "occlusion.mix={block: 3, hand: 1, object: 1}"],
    )


def test_it_hands_over_a_better_model_in_the_same_space(hardened, original):
    before, after = Recognizer.load(original), Recognizer.load(hardened.output)
    assert (after.space, after.threshold) == (before.space, 0.55)
    faces, rng = [draw_face(person, 1) for person in range(100, 140)], np.random.default_rng(0)
    covered, truth = zip(*(masks.occluder("block")(face, rng) for face in faces), strict=True)
    enrolled = before.embed(faces)
    assert (after.embed(faces) * enrolled).sum(1).mean() > 0.98
    old, new = ((model.embed(covered) * enrolled).sum(1).mean() for model in (before, after))
    assert new > old + 0.05
    assert ((Recognizer.load(hardened.run).segment(covered) > 0.5) == truth).mean() > 0.9
    assert hardened.sheet.is_file()
    shown = sorted(hardened.sheet.parent.glob("*_face.png"))
    assert len(shown) == len(DRAWN)
    for nobody, name in zip(faces_of_nobody(), DRAWN, strict=False):
        picture = read_image(hardened.sheet.with_name(f"{name}_face.png"))
        assert (picture == drawn_cover(nobody, name, 0)[0]).all()
    weights = [load_model(each).network.backbone.state_dict() for each in (original, hardened.run)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_another_model_is_not_mistaken_for_the_one_that_began(hardened, original, drawn, tmp_path):
    shutil.copytree(hardened.run, tmp_path / "out-run")
    save_weights(tmp_path / "other.safetensors", tiny_network(segmentation=False))
    with pytest.raises(MSMLError, match="hardening of another model"):
        harden(tmp_path / "other.safetensors", drawn, tmp_path / "out.safetensors")


@pytest.mark.parametrize(
    "settings",
    [
        ["train.lr=500"],
        ["train.lr=0", "train.segmentation_lr=0"],
    ],
    ids=["ruinous", "idle"],
)
def test_a_model_that_is_no_better_is_not_handed_over(settings, original, drawn, tmp_path, capsys):
    arguments = command(
        original, drawn, tmp_path / "o.safetensors", "train.steps=3", ALONE, *settings
    )
    assert main(arguments) == 1
    printed = capsys.readouterr().err
    assert printed.index("3 steps are too short to help") < printed.index("step 3/3")
    assert "is set aside" in printed and "cosine to own face" not in printed
    if settings == ["train.lr=500"]:  # Asked again, it says the same.
        assert main(arguments) == 1 and "is set aside" in capsys.readouterr().err
    assert not (tmp_path / "o.safetensors").exists()
    with pytest.raises(MSMLError, match="holds no model"):
        Recognizer.load(tmp_path / "o-run")
    assert (tmp_path / "o-run/rejected.safetensors").exists()


def test_repairs_that_gain_nothing_give_way_to_the_instant_result(original, drawn, tmp_path):
    # With max_steps, there is no export before the training.
    settings = [*QUICK, "train.steps=2", "train.max_steps=2", "train.lr=0"]
    result = harden(original, drawn, tmp_path / "o.onnx", settings=settings)
    assert (result.added, result.run, result.scores) == (("realigner",), None, {})
    instant = harden(original, output=tmp_path / "instant.onnx")
    assert result.output.read_bytes() == instant.output.read_bytes()


def test_a_run_that_stored_a_share_for_its_realigner_goes_on(original, drawn, tmp_path):
    def trial(name, stop):
        settings = [*QUICK, "train.steps=9", f"train.max_steps={stop}"]
        return harden(original, drawn, tmp_path / f"{name}.onnx", settings=settings).run

    old = trial("old", 2)
    for file in [old / "config.yaml", *old.glob("checkpoints/*/checkpoint.json")]:
        text = file.read_text()
        stored = r"\1realigner_share\1: 0.2\2\3\1around\1: false\2\3\1real\1"
        text, count = re.subn(r'("?)realigner"?: true(,?)(\s+)"?real"?(?=:)', stored, text)
        assert count and file.write_text(text)
    assert_identical(trial("old", 4), trial("whole", 4))


REMOVED = {
    "head.kind=cosface": "cannot follow head.kind=cosface.*--config webface",
    "train.freeze_backbone=false": "cannot follow train.freeze_backbone=False.*--config webface",
    "train.freeze_batch_norm=false": "cannot follow train.freeze_batch_norm=False",
    "model.segmentation.design=lite": "cannot follow model.segmentation.design=lite",
    "distillation.teacher=other.onnx": "cannot follow distillation.teacher=other.onnx",
    "data.skip_covered=other.onnx": "data.skip_covered has been removed.*msml-align",
}


@pytest.mark.parametrize("setting", REMOVED)
def test_a_removed_kind_of_hardening_is_refused_with_a_way_out(setting, original, drawn, tmp_path):
    with pytest.raises(MSMLError, match=REMOVED[setting]):
        harden(original, drawn, tmp_path / "o.onnx", settings=[setting])
    with pytest.raises(MSMLError, match=REMOVED[setting]):
        train(load_config("harden", [f"init={original}", setting]), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_model_with_the_papers_branches_is_not_hardened(drawn, tmp_path):
    save_weights(start := tmp_path / "start.safetensors", tiny_network())
    config = load_config("harden", [f"init={start}", f"data.root={drawn}"])
    with pytest.raises(MSMLError, match=r"segmentation branch already.*--config webface"):
        train(config, tmp_path / "run")
    assert list(tmp_path.iterdir()) == [start]


@pytest.mark.parametrize(
    ("setting", "skipped", "way_on"),
    [
        ("head.kind=cosface", None, []),
        ("model.segmentation.design=lite", None, ["head.kind=none", "distillation.teacher=init"]),
        (
            "train.freeze_backbone=false",
            "gone.onnx",
            ["head.kind=none", "distillation.teacher=init"],
        ),
    ],
)
def test_a_stopped_run_of_a_removed_kind_opens_and_says_how_to_go_on(
    setting, skipped, way_on, original, drawn, tmp_path, capsys
):
    old, data = tmp_path / "o-run", people(tmp_path / "data", [0, 1] * 6)
    common = [f"data.root={data}", "train.max_steps=1", "train.batch_size=2", "data.workers=0"]
    common += ["train.precision=float32", "train.optimizer=sgd"]
    # Such a run stored the same modules as one that fine-tunes.
    plain = [*common, setting, "model.segmentation.width=0.1", "hardening.enabled=false"]
    assert run(old, *plain, config="harden", flags=["--init", original]) == 0
    [record] = old.glob("checkpoints/*/checkpoint.json")
    stored = json.loads(record.read_text())
    for config in (stored["requested"], stored["resolved"]):
        config["hardening"]["enabled"] = True
        config["data"] |= {"skip_covered": skipped, "skip_covered_input": skipped and "unit"}
    record.write_text(json.dumps(stored))
    (old / "config.yaml").write_text(yaml.safe_dump(stored["resolved"]))

    assert load_config(old / "config.yaml").hardening.enabled
    assert export_main([str(old), str(tmp_path / "old.safetensors")]) == 0
    faces = [draw_face(person, 0) for person in range(3)]
    found, wanted = (
        Recognizer.load(each).embed(faces) for each in (tmp_path / "old.safetensors", old)
    )
    assert found == pytest.approx(wanted, abs=1e-5)
    with pytest.raises(MSMLError, match=r"cannot be resumed.*new run with --init .*o-run"):
        harden(original, drawn, tmp_path / "o.onnx")
    capsys.readouterr()
    assert train_main(["--resume", str(old)]) == 1
    [start] = re.findall(r"cannot be resumed.*new run with --init (.*)\.", capsys.readouterr().err)
    assert run(tmp_path / "new", *common, *way_on, config="webface", flags=["--init", start]) == 0


def test_a_trial_is_untested_and_resumes_exactly(original, drawn, tmp_path, capsys):
    def trial(name, stop):
        settings = ["train.steps=10", f"train.max_steps={stop}"]
        assert main(command(original, drawn, tmp_path / name, *settings, flags=["--json"])) == 0
        return capsys.readouterr()

    printed = trial("broken.onnx", 3)
    assert "untested" in printed.err and json.loads(printed.out)["output"] is None
    assert not (tmp_path / "broken.onnx").exists()
    assert not (tmp_path / "broken-run/best.safetensors").exists()
    assert Recognizer.load(tmp_path / "broken-run").has_segmentation
    trial("broken.onnx", 6), trial("whole.onnx", 6)
    assert_identical(tmp_path / "broken-run", tmp_path / "whole-run")


def test_two_processes_reach_one_verdict(original, drawn, tmp_path):
    arguments = command(original, drawn, tmp_path / "o.safetensors", "train.steps=2", "train.lr=0")
    with pytest.raises(AssertionError, match="is set aside"):
        torchrun(2, "-m", "msml.cli.harden", *arguments)
    assert metrics(tmp_path / "o-run")[-1]["samples"] == 16


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_a_gpu(original, drawn, tmp_path):
    settings = ["train.steps=30", "train.max_steps=25", "train.batch_size=8"]
    harden(original, drawn, tmp_path / "o.onnx", device="cuda", settings=settings)
    assert metrics(tmp_path / "o-run")[-1]["mask"] < 0.7


def test_too_few_faces_or_one_person_are_refused(original, drawn, tmp_path):
    for count, settings in [(80, []), (24, []), (24, ["train.steps=9"])]:
        with pytest.raises(MSMLError, match=rf"only {count} faces.*more faces, or give none"):
            few = sorted(drawn.iterdir())[:count]
            harden(original, few, tmp_path / "few.safetensors", settings=settings)
    with pytest.raises(MSMLError, match=r"reads no labels.*msml-train --config webface --init"):
        harden(original, drawn, tmp_path / "few.safetensors", settings=["head.kind=cosface"])
    assert not list(tmp_path.iterdir())
    with pytest.raises(MSMLError, match="output outside"):
        harden(original, drawn, drawn / "inside.onnx")
    for photo in range(40):
        write_image(tmp_path / f"one/{photo}.png", draw_face(0, 0) // 2 + photo)
    with pytest.raises(MSMLError, match="all one person") as refusal:
        harden(original, tmp_path / "one", tmp_path / "one.safetensors", settings=["train.steps=9"])
    assert not isinstance(refusal.value, NotImprovedError)


def test_photos_are_aligned_once_and_leave_no_crops(original, faces, detector, tmp_path, capsys):
    photos, crops = tmp_path / "photos", tmp_path / "o-run/faces"
    for folder in sorted((faces / "mfr2/photos").iterdir())[:8]:
        shutil.copytree(folder, photos / folder.name, copy_function=shutil.copyfile)
    write_image(photos / "wall.bmp", np.zeros((250, 250, 3), np.uint8))
    whole = command(
        original,
        photos,
        tmp_path / "o.safetensors",
        "train.steps=3",
        "train.lr=0",
        ALONE,
        flags=["--detector", detector],
    )
    trial = [*whole, "train.max_steps=1"]
    for warned in (True, False):
        assert main(trial) == 0
        printed = capsys.readouterr().err
        assert ("1 of" in printed) == warned and f"Crops of your photos lie in {crops}" in printed
    assert "wall.bmp" in (tmp_path / "o-run/training-left-out.txt").read_text()
    assert list(crops.rglob("*.png"))
    write_image(photos / "wall.bmp", np.ones((250, 250, 3), np.uint8))  # Of the same size.
    assert main(trial) == 1
    assert "The data changed" in capsys.readouterr().err and not crops.exists()
    write_image(photos / "wall.bmp", np.zeros((250, 250, 3), np.uint8))
    assert main(whole) == 1
    assert "is set aside" in capsys.readouterr().err and not crops.exists()


def test_an_output_that_was_changed_since_is_not_replaced(hardened, original, drawn, tmp_path):
    shutil.copytree(hardened.run, tmp_path / "out-run")
    opened, output = open_model(hardened.output), tmp_path / "out.safetensors"
    opened.save(output, opened.facts.with_threshold(0.3))
    with pytest.raises(MSMLError, match="--overwrite"):
        harden(original, drawn, output)
    assert Recognizer.load(output).threshold == 0.3


def test_a_stopped_run_is_little_larger_than_one_checkpoint(original, drawn, tmp_path):
    settings = [*QUICK, "train.steps=9", "train.max_steps=3"]
    run = harden(
        original, drawn, tmp_path / "o.onnx", settings=[*settings, "train.checkpoint_every=1"]
    ).run
    [checkpoint] = (run / "checkpoints").iterdir()
    whole, last = (sum(f.stat().st_size for f in each.rglob("*")) for each in (run, checkpoint))
    assert whole - last < 4e6


def test_minutes_set_the_length_once(original, drawn, tmp_path):
    def steps(**options):
        settings = [*QUICK, ALONE, "train.max_steps=1"]
        harden(original, drawn, tmp_path / "o.onnx", settings=settings, **options)
        return json.loads((tmp_path / "o-run/plan.json").read_text())["stages"][-1]["steps"]

    first = steps(minutes=2)
    assert (steps(), steps(minutes=6)) == (first, 3 * first)


def test_bfloat16_takes_the_same_first_steps(original, drawn, tmp_path):
    def losses(precision):
        settings = [
            *QUICK,
            "train.steps=9",
            "train.max_steps=2",
            f"train.precision={precision}",
        ]
        run = harden(original, drawn, tmp_path / f"{precision}.onnx", settings=settings).run
        return [metrics(run)[-1][term] for term in ("mask", "embedding_distillation", "features")]

    assert losses("bfloat16") == pytest.approx(losses("float32"), rel=0.05)


def test_the_branch_meets_again_the_faces_it_doubts_but_not_the_plainly_covered(tmp_path):
    for place in range(8):
        write_image(tmp_path / f"{place}.png", np.full((12, 12, 3), 255 * (place == 2), np.uint8))
    hard = HardNegatives()
    hard.add(torch.arange(8), torch.tensor([0, 0.1, 0.3, 0.6, 0, 0, 0.2, 0]))
    assert hard.sample(InputFaces([tmp_path]), 20, 12).min() > 100


def test_the_repairs_get_all_the_minutes(original, drawn):
    config = load_config("harden", [f"init={original}", f"data.root={drawn}", "train.minutes=10"])
    plan = plan_training(config)
    assert [(stage.task, stage.faces, set(stage.rates)) for stage in plan.stages] == [
        ("harden", 60, {"masking", "segmentation"}),
    ]
    assert "in 10 minutes" in str(plan)


def hardening_task(original, drawn, folder, *settings):
    config = load_config("harden", [*QUICK, f"init={original}", *settings])
    kind, processes = choose_task(config), Processes(torch.device("cpu"))
    sources = kind.select_faces(Sources(InputFaces([drawn])), config)
    start = StartModel(open_model(original))
    task = kind.build(Setup(config, sources, processes, RunFolder(folder), torch.float32, start))
    stirred(task.network)
    return task


def test_each_term_moves_the_weights_it_should_and_only_those(original, drawn, tmp_path):
    task = hardening_task(original, drawn, tmp_path)
    batches = task.build_loader().tensors(Position(), 1, torch.device("cpu"))
    for step in range(8):  # To fill the recent faces beyond those that count as the same person.
        task.step([next(batches)], step)
    stirred(task.network)
    repairs = ["embedding_distillation", "neighbours", "strangers", "features"]
    expected = {"mask": {"segmentation"}} | {name: {"masking"} for name in repairs}
    named = [(n.split(".")[0], p) for n, p in task.network.named_parameters() if p.requires_grad]
    moved = {}
    for name, term in task.terms(next(batches)).items():
        found = torch.autograd.grad(term, [p for _, p in named], None, True, allow_unused=True)
        pairs = zip(named, found, strict=True)
        moved[name] = {part for (part, _), grad in pairs if grad is not None and grad.any()}
    assert moved == expected


def test_the_copy_that_leaves_the_repairs_least_to_do_is_spared():
    covered = torch.zeros(8, 112, 112, dtype=torch.bool)
    covered[:, 70:] = True
    covered[2], covered[2, :40] = False, True  # A large hat.
    covered[5] = True
    repairing = torch.tensor([1, 1, 1, 1, 1, 0, 1, 1.0])
    for_kd, easy = split_copies(covered, repairing, 4)
    assert (for_kd.tolist(), easy.tolist()) == ([0, 1, 3, 4, 6, 7], [2, 5])
    assert split_copies(covered, None, 2)[0].tolist() == list(range(8))


@pytest.mark.parametrize("covers", [1, 4])
def test_sparing_a_copy_leaves_each_mask_with_its_own_face(covers, original, drawn, tmp_path):
    task = hardening_task(original, drawn, tmp_path, f"hardening.covers={covers}")
    batch = next(task.build_loader().tensors(Position(), 1, torch.device("cpu")))
    network, objective = task.network, task.objective
    with torch.no_grad():
        network.realigner.kind.bias[0] = 99  # No face is taken for one that was covered already.
        found = objective(batch.faces, batch.clean, batch.covered, batch.clean).terms["mask"]
        faces = torch.cat([batch.faces, batch.clean, batch.clean])
        logits = network(network.preprocess(faces)).mask_logits
    truth = torch.zeros(len(faces), 112, 112)
    truth[: len(batch.faces)] = batch.covered
    visible = F.interpolate(truth[:, None], logits.shape[-2:], mode="bilinear")[:, 0] < 0.5
    torch.testing.assert_close(found, F.cross_entropy(logits, visible.long()), rtol=1e-4, atol=0)


def test_copies_differ_from_their_bare_face_only_where_they_are_covered(drawn, monkeypatch):
    monkeypatch.setattr(
        "msml.training.hardening.samples.random_look", lambda *_: Look(None, True, 0)
    )
    batch = OccludedCopies(InputFaces([drawn]), load_config("harden", [ALONE]), 112, True)[
        0, np.arange(12)
    ]
    changed = (batch.faces != batch.clean.repeat(4, 0)).any(3)
    assert not (changed & ~batch.covered).any() and changed[batch.covered].mean() > 0.8
    assert len({mask.tobytes() for mask in batch.covered}) == 48


@pytest.fixture(scope="module")
def unknown_operator(original, tmp_path_factory):
    """The original as ONNX, with an operator that is not rebuilt and changes nothing."""
    path = tmp_path_factory.mktemp("odd") / "odd.onnx"
    model = onnx.load(write_like_insightface(path, load_model(original).network))
    last, name = model.graph.node[-1], model.graph.output[0].name
    last.output[0] = "inner"
    model.graph.node.append(onnx.helper.make_node("Shrink", ["inner"], [name], lambd=0.0))
    onnx.save(model, path)
    return path


def test_a_graph_that_cannot_be_rebuilt_is_hardened_around(
    unknown_operator, drawn, tmp_path, capsys
):
    flags = ["--model-input", "insightface"]
    steps = "train.steps=4"
    assert (
        main(command(unknown_operator, drawn, tmp_path / "o.safetensors", steps, flags=flags)) == 1
    )
    assert "goes into an ONNX file" in capsys.readouterr().err
    output = tmp_path / "o.onnx"
    assert main(command(unknown_operator, drawn, output, "train.steps=4", flags=flags)) == 0
    assert "Shrink" in capsys.readouterr().err and not (tmp_path / "o-run").exists()
    theirs, ours = (onnx.load(file).graph.node for file in (unknown_operator, output))
    assert [node.output for node in ours[-len(theirs) :]] == [node.output for node in theirs]
    assert Recognizer.load(output).space == Recognizer.load(unknown_operator).space
    assert main(command(output, drawn, tmp_path / "again.onnx")) == 1
    assert "Harden its original" in capsys.readouterr().err


def test_an_export_that_would_fail_does_so_before_any_training(
    original, drawn, tmp_path, monkeypatch
):
    monkeypatch.setattr("msml.inference.exporting.onnx_file._TOLERANCE", -1)
    with pytest.raises(MSMLError, match="differ from PyTorch's"):
        harden(original, drawn, tmp_path / "o.onnx", settings=[*QUICK, ALONE, "train.steps=9"])
    assert not list(tmp_path.iterdir())
