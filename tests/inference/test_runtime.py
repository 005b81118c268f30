"""The user's own onnxruntime: absent, broken, or a build for a GPU that cannot start."""

import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from msml import Recognizer
from msml.cli import verify
from msml.images import write_image
from tests.inference.test_onnx_tuning import FACES, SLOPES, as_written, recogniser

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@pytest.fixture
def model(tmp_path):
    return recogniser(tmp_path / "m.onnx", SLOPES["below one"], "N")


@pytest.fixture
def gpu_build(monkeypatch):
    """A stand-in for onnxruntime-gpu, which computes on the CPU and fails as `fault` says."""

    class Session(onnxruntime.InferenceSession):
        fault, runs_on_gpu = None, 0

        def __init__(self, content, options=None, providers=(), **settings):
            self.is_on_gpu = providers[0] != CPU
            if self.is_on_gpu and self.fault == "raises":
                raise RuntimeError("CUDA failure 35: CUDA driver version is insufficient")
            if self.is_on_gpu and self.fault == "falls back":
                print("*************** EP Error ***************")
                self.is_on_gpu = False
            super().__init__(content, options, [CPU], **settings)

        def get_providers(self):
            return [CUDA] * self.is_on_gpu + [CPU]

        def run(self, *arguments):
            if self.is_on_gpu and self.fault == "first run":
                raise RuntimeError("CUDNN failure 1002: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH")
            Session.runs_on_gpu += self.is_on_gpu
            return super().run(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load"), False)
    return Session


@pytest.mark.parametrize("fault", [None, "raises", "falls back", "first run"])
def test_a_run_on_the_gpu_goes_on_with_its_onnx_model_on_the_cpu(model, gpu_build, caplog, fault):
    gpu_build.fault = fault
    loaded = Recognizer.load(model, device=torch.device("cuda", 0), model_input="insightface")
    gpu_build.runs_on_gpu = 0
    found = loaded.embed(FACES, normalize=False)
    np.testing.assert_allclose(found, as_written(model, FACES), atol=2e-5)
    assert bool(gpu_build.runs_on_gpu) == (fault is None) == ("on the CPU" not in caplog.text)


@pytest.mark.parametrize("fault", ["raises", "falls back", "first run"])
def test_json_is_alone_whatever_the_runtime_prints(model, gpu_build, capsys, monkeypatch, fault):
    gpu_build.fault = fault
    write_image(face := model.with_name("face.png"), FACES[0])
    monkeypatch.delitem(sys.modules, "torch")  # Only without it are CUDA's libraries preloaded.
    flags = ["--model-input", "insightface", "--no-align", "--json"]
    assert verify.main([str(model), str(face), str(face), *flags]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["similarity"] == pytest.approx(1) and "Failed to load" in err


@pytest.mark.parametrize(
    ("start", "way_out"),
    [
        ("raise ModuleNotFoundError(name='onnxruntime')", "Run `pip install onnxruntime`"),
        ("raise ImportError('libcudart.so.13: cannot open')", "libcudart.so.13"),
        ("", "Run `pip uninstall"),
    ],
)
def test_without_a_runtime_one_line_says_what_to_run(model, tmp_path, detector, start, way_out):
    (tmp_path / "onnxruntime.py").write_text(start)
    write_image(tmp_path / "photos/1.png", np.zeros((300, 200, 3), np.uint8))
    code = (
        "from msml.cli import align, embed; "
        f"assert embed.main([{str(model)!r}, 'photos', '--output', 'out.npz']) == 1; "
        f"assert align.main(['photos', 'crops', '--detector', {str(detector)!r}]) == 1"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [way_out in line for line in done.stderr.splitlines()] == [True, True]
