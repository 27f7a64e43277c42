"""A config's settings, for the user's own loop."""

from typing import Any

from gymreplay._config import config


def read_config(source: config.Source, *overrides: str) -> dict[str, Any]:
    """A config as plain data, checked and with every default filled in.

    Your own loop reads `run` here, and keeps its settings in the section `agent`.

    >>> read_config("cartpole", "agent.learning_rate=1e-3")["agent"]
    {'learning_rate': 0.001}
    """
    return config.read_config(source, overrides).resolved()
