"""Training: `harden` for a model that you own, `train` for a config, and parts for a loop."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
