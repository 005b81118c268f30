"""Training: `harden` for a model that you own, `train` for a config, and parts for a loop."""

import lazy_loader

from msml.plugins import needs_full_install

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = needs_full_install()(__getattr__)
