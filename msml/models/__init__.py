"""Networks, and the files that hold their weights."""

from msml.models.backbones import Backbone
from msml.models.description import describe_model
from msml.models.loading import load_model
from msml.models.network import Network
from msml.models.preprocessing import InputSpec
from msml.models.spaces import keep_space
from msml.models.weights import save_weights

__all__ = [
    "Backbone",
    "InputSpec",
    "Network",
    "describe_model",
    "keep_space",
    "load_model",
    "save_weights",
]
