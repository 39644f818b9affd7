"""Checking the files that make a ring a buffer, for `verify`, `seal` and `repair`. Nothing here changes them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from memmapdict import kernels
from memmapdict.disk.buffer_arrays import read_array
from memmapdict.disk.folder import Folder
from memmapdict.disk.integrity import seal
from memmapdict.errors import FormatError
from memmapdict.kernels.types import INT64
from memmapdict.replay.files import Settings, check_array, fixed_arrays
from memmapdict.replay.final_observations import check_tails
from memmapdict.schema import Schema


def buffer_findings(folder: Folder, schema: Schema, capacity: int) -> Iterator[str]:
    """What keeps the buffer's class from opening it."""
    try:
        for name in rebuilt_files(folder, schema, capacity):
            yield f"{folder.path}/{name} is missing or damaged. md.repair rebuilds it."
    except FormatError as error:
        yield str(error)


def rebuilt_files(folder: Folder, schema: Schema, capacity: int) -> dict[str, bytes]:
    """New contents for the damaged files that are derived from others. Raises if any other is damaged."""
    settings = Settings.read(folder, capacity)
    files = fixed_arrays(settings, capacity)
    for name, each in files.items():
        if name != "tree":
            check_array(folder, *each)
    if settings.envs is not None and schema.fields:
        check_tails(folder, schema, read_array(folder, *files["counters"]))
    if tree := files.get("tree"):
        try:
            check_array(folder, *tree)
        except FormatError:
            (file, rows), values = tree, read_array(folder, *files["priorities"])
            nodes = np.zeros(rows)
            kernels.tree_set(np.zeros(len(values)), nodes, np.arange(len(values), dtype=INT64), values)
            return {file.name: file.header(rows) + nodes.tobytes()}
    return {}


seal.RING_CHECKS.append(buffer_findings)
