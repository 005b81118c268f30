"""The door camera on a video file, and the HTTP service on a port of this computer."""

import http.client
import json
import re
import runpy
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

EXAMPLES = Path(__file__).parent.parent / "examples"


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
