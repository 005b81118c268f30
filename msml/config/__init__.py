"""The typed settings of a run, and how they are read."""

from msml.config.loading import load_config
from msml.config.model import ModelConfig
from msml.config.run import Config

__all__ = ["Config", "ModelConfig", "load_config"]
