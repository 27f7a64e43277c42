"""YAML runs: a file becomes a document, then settings, then an env and a buffer, then a dataset."""

from gymreplay._config.reading import read_config
from gymreplay._runs.build import from_config

__all__ = ["from_config", "read_config"]
