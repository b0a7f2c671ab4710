"""The version, which is known whether or not the package is installed."""

__version__ = "0.3.0"
