"""The names that pickles of earlier releases use for what lies elsewhere now. Each gets a stand-in module."""

from __future__ import annotations

import functools
import importlib
import sys
import types

#: For each module that is gone, where each of its names went.
_MOVED: dict[str, dict[str, str | bool]] = {
    "container.columns": {"Columns": "engine.plan.Plan"},
    "disk.described": {"_reopen": "disk.external_files._reopen"},
    "engine.joined": {"Joined": "engine.join.Joined", "Member": "engine.join.Member"},
    "engine.rows": {"Rows": "engine.selection.Selection"},
    "engine.unfolded": {
        "_Reshaped": "engine.flatten._Reshaped",
        "_Slices": "engine.flatten._Slices",
        "_Tokens": "engine.flatten.FlatRagged",
        "_Unfolded": "engine.flatten.FlatDense",
    },
    "loading.slots": {"Slots": "loading.buffers.OutputBuffers"},
    # A table's state named one of these classes. All that counts of it is whether the table uses `pread`.
    "disk.pread": {"PreadPlan": True},
    "formats.watching": {"WatchingPlan": False, "WatchingPreadPlan": True},
}


def _find(moved: dict[str, str | bool], name: str) -> object:
    if name not in moved:
        raise AttributeError(name)
    if isinstance(target := moved[name], bool):
        return target
    module, _, new_name = target.rpartition(".")
    return getattr(importlib.import_module(f"memmapdict.{module}"), new_name)


for _name, _moved in _MOVED.items():
    sys.modules[f"memmapdict.{_name}"] = _module = types.ModuleType(f"memmapdict.{_name}")
    vars(_module)["__getattr__"] = functools.partial(_find, _moved)
