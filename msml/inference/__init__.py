"""Running and exporting trained models, and finding the faces in photos."""

import lazy_loader

from msml.plugins import needs_full_install

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = needs_full_install()(__getattr__)
