"""Envs, reference models and other helpers that the tests import."""

from pathlib import Path

#: A process that imports `support` needs this folder on its path.
TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
