"""What TorchRL's `ReplayBuffer.dumps` writes: a ring at full capacity. Its valid rows are taken, oldest first."""

from __future__ import annotations

import itertools
import math
import os
from typing import Any

from memmapdict.errors import FormatError, warn
from memmapdict.formats.derived_entries import rotated
from memmapdict.formats.entries import Contents, Dense, as_shape
from memmapdict.formats.tensordict import Files, add_level
from memmapdict.kernels.types import Shape
from memmapdict.schema import Key
from memmapdict.system.paths import with_slashes

_STORAGE = "storage_metadata.json"


def read(contents: Contents) -> None:
    files = Files(contents)
    folder = "" if files.has(_STORAGE) else "storage/"
    if not folder and os.path.basename(contents.path) == "storage":
        files.path, folder = os.path.dirname(contents.path), "storage/"  # the writer's cursor lies beside it
    storage = files.json(folder + _STORAGE)
    if storage["is_pytree"]:
        for name, leaf in storage["metadata"].items():
            key, file = _pytree_leaf(files, folder, name)
            contents.add(key, files.array(file, leaf["dtype"], as_shape(leaf["shape"])))
        shapes = [entry.shape for entry in contents.entries.values() if isinstance(entry, Dense)]
        shared = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
        shape = tuple(sizes[0] for sizes in shared)
    else:
        shape = add_level(contents, files, folder, (), None)
    if ("_storage_shape",) in contents.entries:
        raise FormatError(
            f"{contents.path} was dumped by TorchRL's flat or nested checkpointer, which rearranges the rows",
            advice="Load it into its buffer, and give buffer[:] to md.save().",
        )
    if not shape:
        raise ValueError("its leaves do not share a capacity")
    has_writer = folder and files.has("writer/metadata.json")
    if not has_writer and files.has("buffer_metadata.json"):
        raise FormatError(f"{files.path}/writer/metadata.json is missing, so the order of the rows is unknown")
    start, count, dims = _valid_rows(shape, storage["len"], files.json("writer/metadata.json") if has_writer else {})
    contents.entries = {key: rotated(entry, start, count) for key, entry in contents.entries.items()}
    contents.batch_size = (count, *(shape[1:dims] if storage["is_pytree"] else shape[1:]))
    if files.has("sampler/sumtree.memmap"):
        warn(f"{contents.path}: the sampler's priorities are not part of the rows, and are left out", UserWarning)


def _pytree_leaf(files: Files, folder: str, name: str) -> tuple[Key, str]:
    """A dot in the name may part two levels, or belong to a key. The files tell which."""
    if name == "_-single-tensor-_":
        return (), f"{folder}{name}.memmap"
    if "/" in with_slashes(name):
        raise ValueError(f"the leaf {name!r} has a slash in its name")
    levels: list[str] = []
    first, *rest = name.split(".")
    for part in rest:
        if first.strip(".") and os.path.isdir("/".join([files.path, folder, *levels, first])):
            levels.append(first)
            first = part
        else:
            first += f".{part}"
    key = tuple(level.replace("_<dot>_", ".") for level in (*levels, first))
    return key, f"{folder}{'/'.join([*levels, first])}.memmap"


def _valid_rows(shape: Shape, length: Any, writer: dict[str, Any]) -> tuple[int, int, int]:
    """The slot of the oldest row, the number of rows, and the storage's `ndim`.

    The dump leaves out `ndim`, and `length` counts the elements of that many dims.
    """
    capacity, cursor, written = shape[0], writer.get("cursor"), writer.get("write_count")
    if (
        type(length) is not int
        or length < 0
        or not (cursor is None or (type(cursor) is int and 0 <= cursor <= capacity))
    ):
        raise ValueError("its length or its cursor is out of range")
    fits: dict[int, int] = {}
    for dims in range(1, len(shape) + 1):
        rows, rest = divmod(length, math.prod(shape[1:dims]) or 1)
        if not rest and rows <= capacity:
            fits.setdefault(rows, dims)
    if cursor is not None:
        # A writer's cursor is its length until the ring is full. One that wrote nothing says nothing of the length.
        fits = {rows: dims for rows, dims in fits.items() if rows in (cursor, capacity)} or (fits if not cursor else {})
    if len(fits) > 1 and cursor and written is not None:
        fits = {rows: dims for rows, dims in fits.items() if (rows == capacity) == (written > length)}
    if len(fits) > 1 and length == math.prod(shape[: fits.get(capacity, 0)]) and not cursor:
        fits = {capacity: fits[capacity]} if cursor == 0 else fits
    if len(fits) != 1:
        raise FormatError(
            f"a TorchRL storage of shape {list(shape)} has the length {length:,} and the cursor {cursor}, which does "
            "not tell how many rows are valid. Dump the whole buffer, with a round-robin writer."
        )
    ((rows, dims),) = fits.items()
    return (cursor or 0) % capacity if rows and rows == capacity else 0, rows, dims
