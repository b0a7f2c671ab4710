"""A TOML file, checked and turned into the parts of a run."""

from .reading import ConfigError, read_config
from .run import RunConfig

__all__ = ["ConfigError", "RunConfig", "read_config"]
