"""Networks, and the files that hold their weights."""

from msml.models.backbones import Backbone
from msml.models.network import Network
from msml.models.preprocessing import InputSpec

__all__ = ["Backbone", "InputSpec", "Network"]
