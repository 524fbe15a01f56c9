"""The config schema (`schema`), and loading a config from recipes, files and overrides (`loader`)."""

from marl.config.loader import Overrides, Source, list_recipes, load_config
from marl.config.schema import Config

__all__ = ["Config", "Overrides", "Source", "list_recipes", "load_config"]
