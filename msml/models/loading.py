"""Any model as a network."""

from msml.models.files.opened import load_model as load_model
