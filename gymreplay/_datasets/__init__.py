"""Datasets on disk. docs/format.md describes the files."""


def __getattr__(name: str) -> type:
    """Import `Dataset` lazily: it needs pyarrow, and recorders import this package without it."""
    if name != "Dataset":
        raise AttributeError(name)
    from gymreplay._datasets.reader import Dataset

    return Dataset
