"""The release, which peers name to each other."""

__version__ = "0.3.0"
