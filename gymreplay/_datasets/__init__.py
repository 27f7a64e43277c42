"""Datasets on disk. docs/format.md describes the files."""


def __getattr__(name: str) -> type:
    """`Dataset`, on first use: it needs pyarrow, and parsing a dataset's path must not."""
    if name != "Dataset":
        raise AttributeError(name)
    from gymreplay._datasets.reader import Dataset

    return Dataset
