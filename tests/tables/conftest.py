import pytest


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    """Make tiny columns take the paths of those that do not fit in memory."""
    monkeypatch.setattr("memmapdict.tables.table.PIECE_BYTES", 16)
