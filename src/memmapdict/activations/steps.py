"""`save_step`: the last few steps' tensors, each step in its own store, so that keys and shapes may change."""

from __future__ import annotations

import operator
import os
import re
from pathlib import Path
from typing import Any

from memmapdict.container.new_store import save_store
from memmapdict.disk.store_stage import is_store
from memmapdict.system import publish, removal
from memmapdict.system.paths import PathLike, absolute

_STEP = re.compile(r"step_([0-9]{8,})")
_DROPPED = re.compile(r"\.step_[0-9]{8,}\.dropped")


def save_step(folder: PathLike, data: Any, keep: int | None = 10, *, sync: bool = False) -> Path:
    """Save data as the next of `folder/step_00000000`, ..., and remove the oldest steps.

    Args:
        folder: Where the steps go. One process writes to a folder.
        data: Anything that `md.save` takes. Keys and shapes may change from step to step.
        keep: How many steps remain, or None for all.
        sync: Make the step survive power loss, and not only the end of the process.

    Returns:
        The path of the store that was made.

    Raises:
        ValueError: `keep` is less than 1.
        SchemaError: A value cannot be stored.

    Example:
        >>> [md.save_step("steps", {"loss": torch.tensor(0.5)}, keep=2).name for _ in range(2)]
        ['step_00000000', 'step_00000001']
    """
    if keep is not None and operator.index(keep) < 1:
        raise ValueError(f"keep must be at least 1, or None for all, not {keep}")
    root = absolute(folder)
    os.makedirs(root, exist_ok=True)
    entries = os.listdir(root)
    steps = sorted((int(found[1]), entry) for entry in entries if (found := _STEP.fullmatch(entry)))
    path = f"{root}/step_{steps[-1][0] + 1 if steps else 0:08d}"
    save_store(path, data, None, False, sync, None)
    dropped = list(filter(_DROPPED.fullmatch, entries))  # what a killed call left
    ours = [entry for _, entry in steps if is_store(f"{root}/{entry}") and not os.path.islink(f"{root}/{entry}")]
    for entry in ours[: max(len(ours) + 1 - keep, 0)] if keep else ():
        # Hidden first, so that a kill never leaves part of a step under a step's name. A later call tries again.
        if publish.rename_unless_in_use(f"{root}/{entry}", f"{root}/.{entry}.dropped"):
            dropped.append(f".{entry}.dropped")
    for entry in dropped:
        removal.remove(f"{root}/{entry}")
    return Path(path)
