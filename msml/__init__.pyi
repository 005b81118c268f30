from .errors import MSMLError as MSMLError
from .inference import Recognizer as Recognizer
from .matching import Gallery as Gallery
from .training import harden as harden

__version__: str
