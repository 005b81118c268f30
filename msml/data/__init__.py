"""Training sets, pair files, and the loader that turns a set into batches."""

import lazy_loader

from msml.plugins import needs_full_install

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = needs_full_install()(__getattr__)
