"""`create` and `save`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import handle, save_store
from memmapdict.disk.creation import create_store
from memmapdict.disk.store import flush_at_exit
from memmapdict.schema import CodecLike, as_schema, with_codecs
from memmapdict.system.paths import PathLike, absolute
from memmapdict.tables.in_memory import is_table


def create(
    path: PathLike,
    schema: Any,
    batch_size: Any = None,
    overwrite: bool = False,
    sparse: bool = False,
    *,
    backend: BackendName = "torch",
    codec: CodecLike = None,
) -> MemmapDict:
    """Make a store of zeros, and return it open for writing.

    Args:
        path: The store's directory: a new path, or an empty directory.
        schema: A `Schema`, the path of a YAML file, or a dict of fields.
        batch_size: The leading dims that all leaves share. With none here or in the schema, the store has no rows,
            and grows.
        overwrite: Replace a store at `path`, with its modes and your own files kept. Nothing else is replaced.
        sparse: Take disk space as rows are written. By default all of it is reserved now.
        backend: What batches are made of: `"torch"` for TensorDicts, or `"numpy"` for dicts of arrays.
        codec: Compress rows: `"zstd"`, `"jpeg"` or `"png"` for the leaves that it suits, or a dict of them by key or
            group. It overrides the schema's.

    Returns:
        A writable handle.

    Raises:
        SchemaError: The schema, the batch size or a codec is wrong.
        ImportError: A codec's extra is not installed.
        FileExistsError: Something is at `path` that may not be replaced.
        PermissionError: The store to be replaced is sealed.
        OSError: The disk is too full. The message says how much is needed.

    Example:
        >>> store = md.create("steps", {"obs": "float32[4]", "action": "int64"})
        >>> store.append({"obs": np.ones(4), "action": 2})
        >>> store["obs"].shape
        torch.Size([1, 4])
    """
    check_backend(backend)
    directory, described = absolute(path), with_codecs(as_schema(schema), codec)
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
    codec: CodecLike = None,
    tied: bool = False,
) -> MemmapDict:
    """Write data as a store, all or nothing and in bounded memory, and return it open for writing.

    Args:
        path: The store's directory: a new path, or an empty directory.
        data: A dict, TensorDict or `MemmapDict`; or a lone tensor or array, which gets the key `data`. Or a table,
            with a key for each column: pyarrow's, a pandas DataFrame or a Hugging Face dataset. A dict may be a
            checkpoint, with int keys, None and lists of anything in it, which `load` gives back as it was.
        batch_size: The leading dims that all leaves share. By default the data's own; for a plain dict, the first
            dim if all leaves agree on it.
        overwrite: Replace a store at `path`, with its modes and your own files kept. Nothing else is replaced.
        sync: Wait until the store is on the disk. Otherwise it survives the process, but a power loss only after a
            `flush`.
        attrs: Plain values to keep with the store.
        backend: What batches are made of: `"torch"` for TensorDicts, or `"numpy"` for dicts of arrays.
        codec: Compress rows: `"zstd"`, `"jpeg"` or `"png"` for the leaves that it suits, or a dict of them by key or
            group. With `"jpeg"` or `"png"`, a `Path` or the `bytes` of an image file is stored as it is. The leaves of
            a store keep their codecs unless this changes them, and `"none"` takes those off.
        tied: Store tensors that are one in memory once, to be read under each of their keys. If there are any, the
            store is read-only.

    Returns:
        A writable handle, unless leaves are tied.

    Raises:
        SchemaError: A value cannot be stored, or does not have the batch size; or a codec does not fit its leaf.
        TypeError: `data` is a `DatasetDict`, and so several tables.
        ImportError: A codec's extra is not installed, or for a table pyarrow.
        FileExistsError: Something is at `path` that may not be replaced.
        PermissionError: The store to be replaced is sealed.
        OSError: The disk is too full. The message says how much is needed.

    Example:
        >>> store = md.save("digits", {"image": np.zeros((3, 8, 8), "uint8"), "label": [7, 0, 4]})
        >>> store[[2, 0]]["label"]
        tensor([4, 7])
    """
    check_backend(backend)
    if is_table(data):
        from memmapdict.api.save_table import save_table

        return handle(save_table(absolute(path), data, batch_size, overwrite, sync, attrs, codec), backend)
    store = save_store(absolute(path), data, batch_size, overwrite, sync, attrs, codec=codec, tied=tied)
    return handle(store, backend)
