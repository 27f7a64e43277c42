"""Datasets on disk. docs/format.md describes the files."""
