"""What is mapped at an address."""

import mmap
import tracemalloc

import numpy as np
import pytest

from memmapdict import system
from memmapdict.system.memory_map import address_of


@pytest.mark.parametrize("name", ["plain", "two words ", "line\nfeed", "carriage\rreturn"])
def test_a_file_is_known_by_any_name(tmp_path, name):
    path = tmp_path / name
    mapped = np.memmap(path, np.uint8, "w+", shape=8)
    assert system.file_at(address_of(mapped)) == (str(path), path.stat().st_ino)


def test_the_list_of_mappings_is_not_held_whole():
    mappings = [np.frombuffer(mmap.mmap(-1, 1), np.uint8) for _ in range(5000)]
    last = max(map(address_of, mappings))
    tracemalloc.start()
    try:
        assert system.file_at(last).path == ""
        assert tracemalloc.get_traced_memory()[1] < 1 << 18  # Python 3.14 buffers 128 KiB of a file
    finally:
        tracemalloc.stop()
