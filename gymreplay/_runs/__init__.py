"""YAML runs: a file becomes a document, then settings, then an env and a buffer, then a dataset."""

from gymreplay._runs.build import from_config, read_config

__all__ = ["from_config", "read_config"]
