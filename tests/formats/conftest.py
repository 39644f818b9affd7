import pytest

from memmapdict.formats import derived_entries, entry_copier, native


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """Make tiny arrays take the paths of those that do not fit in memory."""
    for module in (derived_entries, entry_copier, native):
        monkeypatch.setattr(module, "BLOCK_BYTES", 96)
    monkeypatch.setattr(entry_copier, "_CACHED_BYTES", 32)
    monkeypatch.setattr("memmapdict.formats.blobs._MOST_HELD", 64)
