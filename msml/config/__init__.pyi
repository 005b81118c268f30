from .loading import load_config as load_config
from .model import ModelConfig as ModelConfig
from .run import Config as Config
