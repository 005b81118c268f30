"""The jobs that need no PyTorch: here, and in the light install that `make test-light` makes."""

import email
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from setuptools.config.pyprojecttoml import load_file

import msml

ROOT = Path(__file__).parent.parent
# As in docs/architecture.md.
WITHOUT_PYTORCH = [
    "masks",
    "msml/data/formats",
    "msml/inference/photos",
    "msml/inference/recognizer.py",
    "msml/inference/runners/onnx.py",
    "msml/matching",
    "msml/metrics",
    "msml/models/files",
    "msml/training/hardening/command.py",
]
ONLY_IN_THE_FULL_INSTALL = {"albumentations", "jinja2", "onnxscript", "scipy", "thop", "torch"}
RUN_COMMANDS = """
import contextlib, importlib, json, sys
commands = json.loads(sys.argv[1])
for name, *arguments in commands:
    with contextlib.redirect_stdout(open(f"{name}.out", "w")):
        assert importlib.import_module(f"msml.cli.{name}").main(arguments) == 0, name
print(*sys.modules)
"""


def names(requirements):
    return {re.split("[<>=]", each)[0] for each in requirements}


def test_the_light_project_is_the_full_one_with_fewer_libraries():
    full, light = (load_file(ROOT / each / "pyproject.toml") for each in (".", "light"))
    for key in ("dynamic", "license", "requires-python", "scripts"):
        assert light["project"][key] == full["project"][key]
    assert set(light["project"]["dependencies"]) < set(full["project"]["dependencies"])
    assert not names(light["project"]["dependencies"]) & ONLY_IN_THE_FULL_INSTALL
    assert light["tool"]["setuptools"] == full["tool"]["setuptools"]


def test_both_wheels_build_from_their_sdists_with_every_asset_and_force_no_runtime(tmp_path):
    def build(kind, project):
        backend = load_file(project / "pyproject.toml")["build-system"]["build-backend"]
        code = f"import {backend} as backend; print(backend.build_{kind}({str(tmp_path)!r}))"
        output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=project)
        return tmp_path / output.split()[-1]

    source = tmp_path / "source"
    for name in ("masks", "msml", "configs", "light"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in ("a.onnx", "b.safetensors", "more-faces/c.png", "NOTICE", "__pycache__/d.pyc"):
        (source / "msml/assets" / name).parent.mkdir(exist_ok=True)
        (source / "msml/assets" / name).touch()
    files = (file for file in source.glob("msml/**/*") if file.is_file() and file.suffix != ".pyc")
    expected = {file.relative_to(source).as_posix() for file in files}

    for name, sdist in [("msml-light", "light"), ("msml", ".")]:
        subprocess.run(["tar", "-xf", build("sdist", source / sdist)], cwd=tmp_path, check=True)
        stem = f"{name.replace('-', '_')}-{msml.__version__}"
        with zipfile.ZipFile(build("wheel", tmp_path / stem)) as wheel:
            assert {each for each in wheel.namelist() if each.startswith("msml/")} == expected | {
                f"msml/recipes/{file.name}" for file in source.glob("configs/*.yaml")
            }
            facts = email.message_from_bytes(wheel.read(f"{stem}.dist-info/METADATA"))
        assert (facts["Name"], facts["Version"]) == (name, msml.__version__)
        needs = facts.get_all("Requires-Dist")
        assert [each for each in needs if re.search("onnxruntime|pu]", each)] == [
            'onnxruntime>=1.19; extra == "cpu"',
            'onnxruntime-gpu>=1.19; extra == "gpu"',
            *['msml[all,cpu]; extra == "dev"'] * (name == "msml"),
        ]


def test_the_parts_that_deploy_a_model_import_no_pytorch():
    parts = [ROOT / part for part in WITHOUT_PYTORCH]
    assert all(part.exists() for part in parts)
    files = [file for part in parts for file in ([part] if part.is_file() else part.rglob("*.py"))]
    dotted = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    code = f"import sys, {', '.join(dotted).replace('.__init__', '')}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert not ONLY_IN_THE_FULL_INSTALL & set(loaded)


@pytest.fixture
def light():
    if not (place := os.environ.get("MSML_LIGHT")):
        pytest.skip("`make test-light` makes the light install, and runs this")
    return Path(place)


def name_two_people(python, folder, faces, model, detector, *further):
    """From photos to names. Gives the modules that this has loaded."""
    people = [faces / "cfp/frontal" / each.name for each in sorted(faces.glob("cfp/gallery/*"))[:2]]
    for person in people:
        (folder / "known" / person.name).mkdir(parents=True)
        for file in sorted(person.iterdir())[:2]:
            (folder / "known" / person.name / file.name).write_bytes(file.read_bytes())
    photo = np.full((400, 640, 3), 128, np.uint8)
    for left, person in zip((60, 380), people, strict=True):
        [file] = (faces / "cfp/gallery" / person.name).iterdir()
        photo[100:300, left : left + 200] = cv2.resize(cv2.imread(str(file)), (200, 200))
    (folder / "photos").mkdir()
    cv2.imwrite(str(folder / "photos/both.png"), photo)
    finding, threshold = ["--detector", detector], ["--threshold", 0.363]
    commands = [
        ["align", "photos", "crops", *finding],
        ["embed", model, "crops", "--output", "crops.npz"],
        ["verify", model, *sorted((folder / "known").glob("*/*"))[:2], *threshold],
        ["enroll", model, "people.db", "known"],
        ["identify", model, "people.db", "photos", *finding, *threshold, "--json"],
        *further,
    ]
    command = [python, "-c", RUN_COMMANDS, json.dumps([[*map(str, each)] for each in commands])]
    loaded = subprocess.check_output(command, text=True, cwd=folder).split()
    found = json.loads((folder / "identify.out").read_text())
    assert sorted(face["name"] for face in found) == [person.name for person in people]
    return set(loaded)


def test_naming_people_imports_no_pytorch(tmp_path, faces, models, detector):
    loaded = name_two_people(sys.executable, tmp_path, faces, models / "edgeface_xs.onnx", detector)
    assert "onnxruntime" in loaded and not ONLY_IN_THE_FULL_INSTALL & loaded
    assert "onnx" not in loaded, "it is slow to import"


def test_a_graph_that_is_read_before_onnx_is_imported_is_one_of_its_models():
    code = (
        "from msml.models.onnx.graph import types; model = types.ModelProto(); import onnx; "
        "assert isinstance(model, onnx.ModelProto); model.graph.node.append(onnx.NodeProto())"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_once_installed_it_names_calibrates_and_hardens(light, tmp_path, faces, models, detector):
    model = models / "mobilefacenet.onnx"
    for person in sorted(faces.glob("cfp/frontal/*"))[:26]:
        (tmp_path / "many").mkdir(exist_ok=True)
        (tmp_path / "many" / person.name).symlink_to(person)
    calibrate = ["calibrate", model, "many", "calibrated.onnx", "--far", 0.01]
    harden = ["harden", model, "--output", "hardened.onnx", "--real", "many", "--framing", "many"]
    further = [calibrate, ["inspect", "calibrated.onnx", "--json"], harden]
    name_two_people(
        light / "bin/python", tmp_path, faces, models / "sface.onnx", detector, *further
    )
    described = json.loads((tmp_path / "inspect.out").read_text())
    assert (described["calibrated_far"], described["model_input"]) == (0.01, "imagenet")
    assert described["written_with"].endswith("without PyTorch")
    version = subprocess.check_output([light / "bin/msml-train", "--version"], text=True)
    assert version == f"MSML {msml.__version__}, without PyTorch\n"
    assert (tmp_path / "hardened.onnx").stat().st_size > model.stat().st_size


def test_once_installed_it_is_small(light):
    assert not list(light.glob("lib/*/site-packages/torch"))
    assert sum(file.lstat().st_size for file in light.rglob("*")) <= 500e6


@pytest.mark.parametrize(
    "command",
    [
        ["msml-train", "--config", "demo"],
        ["msml-harden", "m.onnx", "faces", "--output", "out.onnx"],
        ["msml-export", "m.onnx", "out.onnx"],
        ["msml-inspect", ROOT / "tests/fixtures/weights/format1.safetensors"],
    ],
)
def test_once_installed_what_needs_pytorch_says_so_in_one_line(light, tmp_path, command):
    done = subprocess.run(
        [light / "bin" / command[0], *command[1:]], cwd=tmp_path, capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "PyTorch" in line and "pip install" in line
