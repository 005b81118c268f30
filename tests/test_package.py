"""The package as a whole: what imports what, and whether it works once installed."""

import os
import runpy
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
COMMANDS = sorted(path.stem for path in (ROOT / "msml/cli").glob("[a-z]*.py"))


@pytest.mark.parametrize(
    ("imported", "absent"),
    [
        ("masks", {"torch", "msml"}),
        ("msml.data", {"torch", "mxnet"}),
        ("msml.inference", {"msml.training", "msml.evaluation", "onnx", "timm"}),
        (", ".join(f"msml.cli.{name}" for name in COMMANDS), {"torch", "cv2", "numpy"}),
    ],
    ids=["masks", "data", "inference", "commands"],
)
def test_imports_run_one_way(imported, absent):
    code = f"import sys, {imported}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert imported.split(",")[0] in loaded and not absent & set(loaded)


def test_the_config_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools/config_reference.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run tools/config_reference.py"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo_outside_the_checkout(tmp_path, source, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def call(*command, **options):
        return subprocess.check_output([str(part) for part in command], text=True, **options)

    copy = tmp_path / "source"
    for name in ("masks", "msml", "configs"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    # The new environment borrows this one's libraries, but not its link to the checkout.
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=os.name != "nt")
    places = {"base": environment, "platbase": environment}
    scripts, library = (Path(sysconfig.get_path(n, vars=places)) for n in ("scripts", "purelib"))
    (library / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip, flags = [scripts / "python", "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        call(*pip, "wheel", *flags, "--wheel-dir", tmp_path, copy)
        [target] = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=MSML", "-c", "user.email=msml@example.org"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Release"]):
            call("git", *identity, *step, cwd=copy)
        target = f"git+{copy.as_uri()}"
    call(*pip, "install", *flags, "--ignore-installed", target)
    shutil.rmtree(copy)

    where = call(scripts / "python", "-c", "import msml; print(msml.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(environment)
    assert list(library.glob("msml/evaluation/**/*.jinja"))
    brief = ["--set", "train.max_steps=1", "train.batch_size=8", "data.validation=[]"]
    call(scripts / "msml-train", "--occ", "--config", "configs/demo.yaml", *brief, cwd=tmp_path)
    assert (tmp_path / "runs/demo/model.safetensors").exists()
