from .backbones import Backbone as Backbone
from .description import describe_model as describe_model
from .files.opened import load_model as load_model
from .network import Network as Network
from .preprocessing import InputSpec as InputSpec
from .weights import keep_space as keep_space
from .weights import save_weights as save_weights
