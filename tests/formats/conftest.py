import pytest


@pytest.fixture(params=[2, 3, 1000], ids=lambda rows: f"chunks of {rows}")
def any_chunks(request, monkeypatch):
    """So that small files cross the seams between chunks, as large ones do."""
    monkeypatch.setattr("gymreplay._store.export._MOST_CHUNK_ROWS", request.param)


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"
