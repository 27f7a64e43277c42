"""Reads a YAML config into validated settings. Nothing here makes an env or imports user code."""
