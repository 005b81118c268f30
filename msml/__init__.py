"""Face recognisers that keep working when part of the face is occluded."""

import os

import lazy_loader

from msml.plugins import needs_full_install

# Nothing that we load reports home, unless the user has said otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = needs_full_install()(__getattr__)
