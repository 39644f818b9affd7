"""Reading batches with `pread` in place of page faults, for network file systems.

There, a fault fetches far more than the row and waits for it, and a file that has gone is a SIGBUS and not an error.
"""

from __future__ import annotations

import numpy as np

from memmapdict import system
from memmapdict.errors import FormatError
from memmapdict.system.memory_map import Array, MemoryMap, address_of

#: Asking for more at once could evict the first pages before they are read.
_MOST_ANNOUNCED = 1 << 28


def copy_spans(array: Array, starts: Array, sizes: Array, out: Array, places: Array) -> None:
    """Fill `out` at these byte places from the file behind `array`, whose first byte `starts` count from."""
    mapping = MemoryMap.of_array(array)
    if not sizes.any():
        return
    if mapping is None:  # it lies in memory: the strings of a checkpoint, say
        memory = system.bytes_at(address_of(array), int((starts + sizes).max()))
        for start, size, place in np.column_stack([starts, sizes, places]).tolist():
            out.reshape(-1).view(np.uint8)[place : place + size] = memory[start : start + size]
        return
    order = starts.argsort(kind="stable")
    starts, sizes, places = starts[order], sizes[order], places[order]
    starts = starts + (address_of(array) - mapping.address + mapping.offset)
    follows = (starts[1:] == (starts + sizes)[:-1]) & (places[1:] == (places + sizes)[:-1])
    firsts = np.flatnonzero(np.append(True, ~follows))
    spans = np.column_stack([starts[firsts], np.add.reduceat(sizes, firsts), places[firsts]]).tolist()
    target = out.reshape(-1).view(np.uint8).data
    with mapping.reopen() as file:
        if len(spans) > 1 and sizes.sum() <= _MOST_ANNOUNCED:
            system.announce(file, (span[:2] for span in spans))
        for start, size, place in spans:
            if system.read_into(file, target[place : place + size], start) < size:
                raise FormatError(f"{file.path} was cut short after it was opened")
