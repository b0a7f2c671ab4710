"""Running a config: every variant and seed, and the files that report them."""

from .comparison import run_experiment

__all__ = ["run_experiment"]
