"""Face recognisers that keep working when part of the face is covered."""

from typing import TYPE_CHECKING

from msml.errors import MSMLError
from msml.lazy import import_on_first_use

if TYPE_CHECKING:
    from msml.inference import Recognizer
    from msml.matching import Gallery
    from msml.training import harden

__all__ = ["Gallery", "MSMLError", "Recognizer", "harden"]
__version__ = "0.1.0"
__getattr__ = import_on_first_use(
    __name__, Gallery="matching", Recognizer="inference", harden="training"
)
