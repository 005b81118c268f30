"""The versions that commands print, and that runs and weights record."""

import importlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import msml
from msml import Recognizer, provenance
from msml.cli import export, inspect, train
from msml.models import load_model
from msml.models.weights import embedding_space
from msml.provenance import Versions, _commit, present_versions

ROOT = Path(__file__).parent.parent
COMMANDS = [f"msml.cli.{path.stem}" for path in sorted(ROOT.glob("msml/cli/[a-z]*.py"))]


@pytest.mark.parametrize("module", [*COMMANDS, "tools.profile_flops"])
def test_every_command_gives_the_versions(module, capsys):
    with pytest.raises(SystemExit) as stop:
        importlib.import_module(module).main(["--version"])
    line = capsys.readouterr().out
    assert stop.value.code == 0 and line.startswith(f"MSML {msml.__version__}")
    assert line.endswith(f"PyTorch {torch.__version__}\n")


def test_the_commit_is_only_ever_msmls_own(tmp_path):
    def git(*words):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *who, *words], cwd=tmp_path, text=True).strip()

    installed, project = tmp_path / ".venv/site-packages", tmp_path / "pyproject.toml"
    (installed / "msml-0.1.0.dist-info").mkdir(parents=True)
    project.write_text('[project]\nname = "thesis"\n')
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Begin")
    assert _commit(installed) == _commit(tmp_path) == (None, False)
    note = {"vcs_info": {"commit_id": "abc"}}
    (installed / "msml-0.1.0.dist-info/direct_url.json").write_text(json.dumps(note))
    assert _commit(installed) == ("abc", False)

    shutil.copy(ROOT / "pyproject.toml", project)
    assert _commit(tmp_path) == (git("rev-parse", "HEAD"), True)
    git("commit", "-qam", "Become MSML")
    assert _commit(tmp_path) == (git("rev-parse", "HEAD"), False)
    (tmp_path / "msml").mkdir()
    (tmp_path / "msml/new.py").touch()
    assert _commit(tmp_path)[1]


def test_a_run_keeps_the_versions_of_all_its_parts(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")
    now, later = present_versions(), Versions(msml="9.0", torch="3.0")
    assert train.main(["--resume", str(folder), "--set", "train.max_steps=4"]) == 0
    monkeypatch.setattr(provenance, "present_versions", lambda: later)
    assert train.main(["--resume", str(folder), "--set", "train.max_steps=5"]) == 0
    model = Recognizer.load(folder)
    assert model.provenance.versions == {0: Versions(), 3: now, 4: later}

    monkeypatch.undo()
    copy = tmp_path / "copy.safetensors"
    assert export.main([str(folder), str(copy)]) == 0
    made, network = Recognizer.load(copy).provenance, load_model(copy).network
    assert (made.versions, made.written_with) == (model.provenance.versions, now)
    network.backbone.space = None  # So that the weights alone decide.
    assert model.space == Recognizer.load(copy).space == embedding_space(network)
    capsys.readouterr()
    assert inspect.main([str(copy)]) == 0
    shown = capsys.readouterr().out
    assert "from step 4: MSML 9.0, PyTorch 3.0" in shown and f"written with: {now}" in shown
