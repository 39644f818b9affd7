from collections.abc import Sequence
from typing import Any, final

from memmapdict.kernels.shortcut import Shortcut as Shortcut
from memmapdict.kernels.steps import StepLinker as StepLinker
from memmapdict.kernels.tensors import Tensors as Tensors
from memmapdict.kernels.threads import get_threads as get_threads
from memmapdict.kernels.threads import set_threads as set_threads
from memmapdict.kernels.types import Array

@final
class Plan:
    def __new__(cls, row_bytes: Sequence[int], lengths: Sequence[int], heaps: int) -> Plan: ...
    def attach(self, segment: int, leaves: Sequence[Array], heaps: Sequence[Array]) -> None: ...
    def gather(self, rows: Array, outs: Sequence[Array]) -> bool: ...
    def scatter(self, rows: Array, values: Sequence[Array]) -> bool: ...
    def gather_spans(self, heap: int, rows: Array, starts: Array, sizes: Array, out: Array, places: Array) -> bool: ...
    def prefetch(self, rows: Array) -> bool: ...

def within(positions: Array, size: int, /) -> bool: ...
def load(counters: Any, slot: int, /) -> int: ...
def store(counters: Any, slot: int, value: int, /) -> None: ...
def tree_set(leaves: Array, nodes: Array, slots: Array, values: Array, /) -> None: ...
def tree_values(values: Array, alpha: float, limit: float, /) -> int: ...
def tree_draw(
    leaves: Array,
    nodes: Array,
    first: int,
    stop: int,
    capacity: int,
    beta: float,
    points: Array,
    ids: Array,
    weights: Array,
    /,
) -> int: ...
def follow(links: Array, ids: Array, first: int, stop: int, behind: int, places: Array, found: Array, /) -> None: ...
def arrange(
    places: Array,
    found: Array,
    first: int,
    capacity: int,
    tails: int,
    form: tuple[int, int, int],
    frames: Array,
    slots: Array,
    row_ids: Array,
    taken: Array,
    /,
) -> tuple[bool, int]: ...
def even_draw(first: int, stop: int, points: Array, ids: Array, /) -> None: ...
