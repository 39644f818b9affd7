"""Making a store: `create` and `save`."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from memmapdict.container import writing
from memmapdict.container.backends import BackendName, check_backend
from memmapdict.container.casts import is_tensor, to_numpy
from memmapdict.container.columns import Columns
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.values import value_for
from memmapdict.disk.creation import create_store
from memmapdict.disk.store import Store, flush_at_exit
from memmapdict.engine.copier import Column
from memmapdict.engine.ragged import Ragged
from memmapdict.errors import SchemaError
from memmapdict.schema import Key, Schema, as_batch_size, as_schema

PathLike = str | os.PathLike[str]


def absolute(path: PathLike) -> str:
    """The path that a handle keeps, so that it does not depend on the working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path is a str or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fspath(path))
    if not text:
        raise FileNotFoundError("the path is empty")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text):
        raise ValueError(f"{text!r} is a URL, and files can be mapped only from a file system. Give a path.")
    return os.path.realpath(text) if ".." in text else os.path.abspath(text)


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


def save_store(
    path: str,
    data: Any,
    batch_size: Any,
    overwrite: bool,
    sync: bool,
    attrs: Mapping[str, Any] | None,
    progress: Callable[[int], object] | None = None,
) -> Store:
    """`progress` is told the size of each piece as it is written."""
    if isinstance(data, MemmapDict):
        warn_of_lost_attrs(data, attrs or ())
    leaves, groups = writing.leaves_of(data if writing.holds_keys(data) else {"data": data})
    leaves = {key: _with_dtype(key, value) for key, value in leaves.items()}
    schema = _schema_of(data, leaves, groups, None if batch_size is None else as_batch_size(batch_size))
    schema = schema._with(schema.batch_size or (), {**schema.attrs, **(attrs or {})})
    values = {key: value_for(key, field, leaves[key], schema.batch_size or ()) for key, field in schema.fields.items()}

    def pieces(key: Key) -> Iterator[Column]:
        for piece in values[key].stream():
            yield piece
            if progress:
                progress((piece.values if isinstance(piece, Ragged) else piece).nbytes)

    return create_store(path, schema, {key: pieces(key) for key in values}, overwrite=overwrite, sync=sync)


def warn_of_lost_attrs(store: MemmapDict, given: Container[str] = ()) -> None:
    """A foreign file's attrs may be data: a list with an item for each row that no leaf can hold."""
    if lost := [repr(name) for name in store._leaves.source.odd_attrs() if name not in given]:
        message = f"the members differ in the attrs {', '.join(lost[:8])}. The copy has only those of the first."
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def handle(store: Store, backend: str) -> MemmapDict:
    store.map_all()
    return MemmapDict(Columns(store, backend))


def _with_dtype(key: Key, value: Any) -> Any:
    """The value, or an array of it where it does not show its dtype: an image, or a quantized tensor."""
    hidden = is_tensor(value) and value.is_quantized
    return (
        to_numpy(value, key)
        if hidden or (hasattr(value, "__array_interface__") and not hasattr(value, "dtype"))
        else value
    )


def _needs_batch_dim(value: Any) -> bool:
    try:
        field = Schema.infer({"data": value}, 1)["data"]
    except SchemaError:
        return False
    return bool(field.varying)


def _schema_of(data: Any, leaves: dict[Key, Any], groups: list[Key], batch_size: tuple[int, ...] | None) -> Schema:
    own = getattr(data, "batch_size", None)
    if isinstance(data, MemmapDict) and batch_size in (None, own):
        return data.schema
    if batch_size is None and own is not None:
        batch_size = tuple(own)
    # A TensorDict knows more than its leaves do: that a NonTensorStack varies in size, whatever it holds now.
    tree = data if own is not None and not isinstance(data, MemmapDict) else {**leaves, **{key: {} for key in groups}}
    if batch_size is None:
        try:
            return Schema.infer(tree, 1)
        except SchemaError:
            # With no batch dim a leaf is one array or one text, so a list of texts or of uneven rows cannot be one.
            if any(_needs_batch_dim(value) for value in leaves.values()):
                raise
            batch_size = ()
    schema = Schema.infer(tree, len(batch_size))
    if schema.fields and (schema.batch_size or ()) != batch_size:
        raise SchemaError(
            f"batch_size is {list(batch_size)}, but the leaves start with {list(schema.batch_size or ())}"
        )
    return schema._with(batch_size, data.attrs if isinstance(data, MemmapDict) else None)
