"""Chooses who moves the bytes: the C extension, or NumPy where that was not built.

`MEMMAPDICT_NATIVE=0` forces NumPy, and `MEMMAPDICT_NATIVE=1` makes a missing extension an `ImportError`.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from memmapdict.kernels import appender, interface, links, numpy_kernels, steps, sumtree
from memmapdict.kernels.threads import get_threads, set_threads


def _choose() -> ModuleType:
    wish = os.environ.get("MEMMAPDICT_NATIVE", "").strip()
    if wish not in ("", "0", "1"):
        raise ValueError(f"MEMMAPDICT_NATIVE must be 0 or 1; got {wish!r}")
    if wish == "0":
        return numpy_kernels
    try:
        return importlib.import_module("memmapdict.kernels._native")
    except ImportError as error:
        if wish == "1":
            raise ImportError(
                f"MEMMAPDICT_NATIVE=1, but the C extension did not load: {error}. Was there a compiler at install?"
            ) from error
        return numpy_kernels


_chosen = _choose()

native: bool = _chosen is not numpy_kernels
AddressTable: type[interface.AddressTable] = _chosen.AddressTable
BatchFormat: type[interface.BatchFormat] = _chosen.BatchFormat
load: Callable[[Any, int], int] = _chosen.load
store: Callable[[Any, int, int], None] = _chosen.store
pick, nest = _chosen.pick, _chosen.nest
copy_spans, lay_out = _chosen.copy_spans, _chosen.lay_out
find_runs, slots_in_runs, steps_around = _chosen.find_runs, _chosen.slots_in_runs, _chosen.steps_around
even_draw = _chosen.even_draw if native else sumtree.even_draw
tree_set = _chosen.tree_set if native else sumtree.tree_set
tree_draw = _chosen.tree_draw if native else sumtree.tree_draw
tree_values = _chosen.tree_values if native else sumtree.tree_values
Appender: type[appender.Appender] = _chosen.Appender if native else appender.Appender
StepLinker: type[steps.StepLinker] = _chosen.StepLinker if native else steps.StepLinker
arrange = _chosen.arrange if native else links.arrange
follow = _chosen.follow if native else links.follow
walk = _chosen.walk if native else links.walk
#: Its twin needs the codecs' libraries, and so is in compression/row_by_row.py.
RowCoder: Any = _chosen.RowCoder if native else None
