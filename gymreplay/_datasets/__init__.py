"""Datasets on disk. docs/format.md describes the files."""

from gymreplay._datasets.dataset import Dataset
from gymreplay._datasets.description import FORMAT_VERSION, holds_dataset

__all__ = ["FORMAT_VERSION", "Dataset", "holds_dataset"]
