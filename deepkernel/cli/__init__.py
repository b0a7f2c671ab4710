"""The `deepkernel` command: its arguments, configs, runs and figures."""

from .commands import app

__all__ = ["app"]
