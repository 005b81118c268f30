import os
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# The suite runs in several processes, which would otherwise fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some tests import onnxruntime before MSML has turned this off.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Images that may be photos would have the detector downloaded.
os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests neither read the user's cache nor leave anything in it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def required():
    """Skip for something absent from this machine, except in CI, which must have it."""

    def check(present, reason):
        if not present:
            (pytest.fail if os.environ.get("MSML_REQUIRE_ALL") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def faces(required):
    folder = (ROOT / os.environ.get("MSML_FACES", "../shared/faces")).resolve()
    required(folder.is_dir(), f"no real faces at {folder}; set MSML_FACES")
    return folder


@pytest.fixture(scope="session")
def models(required):
    folder = (ROOT / os.environ.get("MSML_MODELS", "../shared/models")).resolve()
    required(folder.is_dir(), f"no real recognisers at {folder}; set MSML_MODELS")
    return folder


@pytest.fixture(scope="session")
def formats():
    return ROOT / "tests/fixtures/formats"


@pytest.fixture(scope="session")
def parity():
    return ROOT / "tests/fixtures/parity"


@pytest.fixture(scope="session")
def detector(required):
    path = ROOT / os.environ.get("MSML_DETECTOR", ".venv-tools/face_detection_yunet_2023mar.onnx")
    required(path.is_file(), f"no face detector at {path}; run `make judges` or set MSML_DETECTOR")
    return path
