"""Runs a config: builds its env, buffer and policy, and records into a dataset."""

from gymreplay._runs.build import from_config, read_config

__all__ = ["from_config", "read_config"]
