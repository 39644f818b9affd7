"""`create` and `save`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import handle, save_store
from memmapdict.disk.creation import create_store
from memmapdict.disk.store import flush_at_exit
from memmapdict.schema import as_schema
from memmapdict.system.paths import PathLike, absolute


def create(
    path: PathLike,
    schema: Any,
    batch_size: Any = None,
    overwrite: bool = False,
    sparse: bool = False,
    *,
    backend: BackendName = "torch",
) -> MemmapDict:
    """Make a store of zeros, and return it open for writing.

    `schema` is a `Schema`, the path of a YAML file, or a dict of fields. With no batch size here or there, the store
    has no rows, and grows. Disk space is reserved now, unless `sparse`. `overwrite` replaces a store and nothing else.
    """
    check_backend(backend)
    directory, described = absolute(path), as_schema(schema)
    if batch_size is None:
        batch_size = (0,) if described.batch_size is None else described.batch_size
    described = described._with(batch_size, described.attrs)
    store = create_store(directory, described, overwrite=overwrite, sparse=sparse)
    flush_at_exit(store)
    return handle(store, backend)


def save(
    path: PathLike,
    data: Any,
    batch_size: Any = None,
    overwrite: bool = False,
    sync: bool = True,
    *,
    attrs: Mapping[str, Any] | None = None,
    backend: BackendName = "torch",
) -> MemmapDict:
    """Write a dict, TensorDict, MemmapDict or tensor as a store, all or nothing, and return it open for writing.

    The batch size is the data's own; for a plain dict, the first dim if all leaves agree on it. A lone tensor gets the
    key `data`. Without `sync` the store survives the process, and power loss only after a `flush`.
    """
    check_backend(backend)
    return handle(save_store(absolute(path), data, batch_size, overwrite, sync, attrs), backend)
