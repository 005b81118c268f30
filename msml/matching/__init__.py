"""Deciding who is who: calibrated thresholds, and galleries of known people."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
