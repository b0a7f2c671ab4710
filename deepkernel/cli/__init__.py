"""The `deepkernel` command: its arguments, configs, runs and figures."""

from .commands import app
from .process import main

__all__ = ["app", "main"]
