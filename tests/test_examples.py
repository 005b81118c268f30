"""The study of an FM operator, the door camera, and the HTTP service on this computer."""

import http.client
import importlib
import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from msml import Gallery, Recognizer
from msml.images import encode_jpeg, read_image
from tests.data.builders import encode
from tests.training.tiny import metrics

EXAMPLES = Path(__file__).parent.parent / "examples"


def commands_of(script, *arguments):
    """As bash expands them. Here they run in one process, which imports PyTorch only once."""
    names = ("python", "msml-pack", "msml-train", "msml-snapshot", "msml-eval")
    echoes = "".join(f'{name}() {{ printf "%s\\t" {name} "$@"; echo; }}\n' for name in names)
    printed = subprocess.check_output(["bash", "-c", echoes + script, "-", *arguments], text=True)
    return [line.split("\t")[:-1] for line in printed.splitlines()]


def test_the_manuals_study_of_ones_own_operator(tmp_path, monkeypatch):
    page = (EXAMPLES.parent / "docs/research.md").read_text(encoding="utf-8")
    code, settings, commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    script = (EXAMPLES / "own_operator.sh").read_text()
    assert commands in script.replace(' "$@"', "")
    assert settings in (EXAMPLES / "own_operator.yaml").read_text()
    assert code[code.index("class") :] in (EXAMPLES / "own_parts.py").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "own_parts", None)  # Other tests have the example's module.
    del sys.modules["own_parts"]
    Path("own_parts.py").write_text(code)
    Path("own_operator.yaml").write_text(settings)
    shutil.copy(EXAMPLES / "draw_people.py", tmp_path)

    quick = ("train.steps=3", "train.batch_size=8", "data.workers=0", "train.precision=float32")
    for name, *words in commands_of(script, *quick, "model.input_size=16", "model.width=0.125"):
        if name == "python":
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
        else:
            module = name.removeprefix("msml-").replace("eval", "evaluate")
            assert importlib.import_module(f"msml.cli.{module}").main(words) == 0

    assert metrics(Path("runs/gate-2"))[-1]["mask_sparsity"] > 0
    assert "mask_sparsity" not in metrics(Path("runs/published-2"))[-1]
    assert read_image("masks/stages.png").shape[0] > 6 * 140
    results = json.loads(Path("report/results.json").read_text())
    rows = [row for path in Path("report").glob("*.tex") for row in path.read_text().splitlines()]
    for name, seeds in ("published", results[:3]), ("gate", results[3:]):
        covered = [100 * each["conditions"][1]["accuracy"] for each in seeds]
        cell = rf"{name}.*{np.mean(covered):.2f}.*\\pm.*{np.std(covered, ddof=1):.2f}"
        assert any(re.search(cell, row) for row in rows)


@pytest.fixture(scope="module")
def door(faces, models, detector, tmp_path_factory):
    """An example's arguments, and a frame each of Ann, a stranger and Bo."""
    ann, stranger, bo = sorted((faces / "cfp/frontal").iterdir())[:3]
    path, model = tmp_path_factory.mktemp("door") / "g.db", models / "sface.onnx"
    with Gallery(path, Recognizer.load(model)) as gallery:
        gallery.enroll(ann, name="Ann")
        gallery.enroll(bo, name="Bo")
    frames = np.full((3, 240, 320, 3), 128, np.uint8)
    for frame, person in zip(frames, (ann, stranger, bo), strict=True):
        [file] = (faces / "cfp/gallery" / person.name).iterdir()
        frame[30:210, 70:250] = cv2.resize(read_image(file), (180, 180))
    return [str(model), str(path), "--threshold=0.363", f"--detector={detector}"], frames


def film(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 4, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
    return str(path)


def test_the_camera_reports_everyone_in_the_frame(door, tmp_path, capsys):
    arguments, (ann, stranger, bo) = door
    small = np.pad(cv2.resize(stranger, (256, 192)), ((24, 24), (32, 32), (0, 0)), "edge")
    frames = [np.hstack([ann, small, bo]), *[np.hstack([bo, small, ann])] * 2]  # They swap places.
    main = runpy.run_path(str(EXAMPLES / "door_camera.py"))["main"]
    main([*arguments, "--smallest-face=50", film(tmp_path / "door.avi", frames)])
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["0.0 s: Ann", "0.0 s: Bo", "0.0 s: unknown"]


def test_the_camera_answers_each_visit_once(door, tmp_path, capsys):
    arguments, (ann, stranger, bo) = door
    empty = np.full_like(ann, 128)
    video = film(tmp_path / "door.avi", [empty, *[ann] * 4, *[stranger] * 3, empty, empty, bo])
    main = runpy.run_path(str(EXAMPLES / "door_camera.py"))["main"]
    main([*arguments, video])
    assert capsys.readouterr().out.splitlines() == ["0.2 s: Ann", "1.2 s: unknown", "2.5 s: Bo"]
    with pytest.raises(SystemExit, match="Cannot open"):
        main([*arguments, str(tmp_path / "absent.avi")])


def test_the_service_names_a_photo_and_refuses_what_is_none_or_too_large(door):
    arguments, frames = door
    command = [sys.executable, EXAMPLES / "name_service.py", *arguments, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            found = (re.search(r"http://([\d.]+):(\d+)", line) for line in service.stderr)
            host, port = next(filter(None, found)).groups()
            assert host == "127.0.0.1"

            def post(body, **headers):
                with closing(http.client.HTTPConnection(host, int(port), timeout=120)) as client:
                    client.request("POST", "/identify", body, headers)
                    response = client.getresponse()
                    return response.status, json.load(response)

            status, answer = post(encode_jpeg(np.hstack(frames[:2])))
            assert status == 200 and {each["name"] for each in answer} == {"Ann", None}
            assert post(b"no picture")[0] == 400
            # Only its header, so that decoding it would be another error.
            status, answer = post(encode(Image.new("1", (12_600, 12_600)), "PNG")[:100])
            assert status == 400 and "limit of 51,000,000 pixels" in answer["error"]
            assert post(b"", **{"Content-Length": str(10**9)})[0] == 413
        finally:
            service.terminate()
