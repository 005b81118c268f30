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

from msml import Gallery, Recognizer
from msml.images import encode_jpeg, read_image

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


def test_the_camera_answers_each_visit_once(door, tmp_path, capsys):
    arguments, (ann, stranger, bo) = door
    empty, video = np.full_like(ann, 128), str(tmp_path / "door.avi")
    writer = cv2.VideoWriter(video, cv2.VideoWriter.fourcc(*"MJPG"), 4, (320, 240))
    for frame in [empty, *[ann] * 4, *[stranger] * 3, empty, empty, bo]:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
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
            assert post(b"", **{"Content-Length": str(10**9)})[0] == 413
        finally:
            service.terminate()
