"""From photos to a deployed model, with the commands alone."""

import json

import pytest

from msml.cli import align, evaluate, export, inspect, pack, train, verify


def test_align_pack_inspect_train_evaluate_export_verify(faces, detector, tmp_path, capsys):
    def command(module, *arguments):
        capsys.readouterr()
        assert module.main([str(argument) for argument in arguments]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else None

    photos = faces / "mfr2/photos"
    aligned, data, run, onnx = (tmp_path / name for name in ("aligned", "data", "run", "m.onnx"))
    command(align, photos, aligned, "--detector", detector)
    assert len(list(aligned.glob("*/*"))) == 133
    command(pack, aligned, data, "--holdout", 0.25)
    assert 19 <= command(inspect, data, "--json")["classes"] <= 21
    settings = (f"data.root={data}", "train.batch_size=16", "train.epochs=2")
    command(train, "--occ", "--config", "lite", "--output", run, "--set", *settings)
    pairs = ("--pairs", data / "pairs.bin", "--json")
    [scores] = command(evaluate, run, *pairs, "--block", 0.2, "--output", tmp_path / "report")
    assert list((tmp_path / "report").glob("*.html"))
    command(export, run, onnx, "--mask")

    two = sorted(photos.glob("0001/*"))[:2]
    flags = ("--align", "--detector", detector, "--json")
    trained, deployed = (command(verify, model, *two, *flags) for model in (run, onnx))
    assert deployed["similarity"] == pytest.approx(trained["similarity"], abs=1e-3)
    assert deployed["covered"] == pytest.approx(trained["covered"], abs=0.01)
    assert deployed["threshold"] == pytest.approx(scores["threshold"], abs=0.01)
    assert deployed["same"] == (deployed["similarity"] > deployed["threshold"])
