"""A source and a sink for Ray Data. The stores are in a bucket, or at a path that every node sees."""

from __future__ import annotations

import functools
import itertools
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from memmapdict.api.create import create
from memmapdict.api.open import concat
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.disk.discovery import is_native
from memmapdict.errors import FormatError, SchemaError
from memmapdict.integrations._extras import needing
from memmapdict.integrations._shard_targets import target_at
from memmapdict.remote import discovery
from memmapdict.remote.access import Access
from memmapdict.schema import CodecLike, Schema, as_schema, with_codecs
from memmapdict.schema.field import ListField
from memmapdict.schema.keys import show
from memmapdict.system.paths import PathLike, absolute, is_url

with needing("ray"):
    import pyarrow as pa
    from ray.data import Datasink, Datasource, ReadTask
    from ray.data.block import BlockAccessor, BlockMetadata

    from memmapdict.integrations._arrow import to_column, to_rows

__all__ = ["MemmapDictSink", "MemmapDictSource"]

_BLOCK_BYTES = 1 << 26
_SAMPLED_RUNS, _RUN_ROWS = 16, 4096
_MAKE_ALIKE = "Give the sink a schema if the types differ. If the names do, keep the shared ones with select_columns."


class MemmapDictSource(Datasource):  # type: ignore[misc]
    """The rows of a store, for `ray.data.read_datasource`.

    Rows that are added later are left out. bfloat16 and float8 come as float32, and complex numbers as a last dim of 2.

    Args:
        source: A handle or view with one batch dim, the path or URL of a store, or whatever `md.concat` takes.
        separator: Joins the names of a nested key into the name of its column.
        storage_options: For URLs, as in `md.open`. Each task carries them. A handle keeps its own, as it does a cache.
        cache: The directory of the cache on every node. By default each node uses its own default.
        cache_size: The limit of each node's cache.

    Raises:
        ValueError: The store has no leaves or not exactly one batch dim, or a key has the separator in it.

    Example:
        >>> from memmapdict.integrations.ray import MemmapDictSource
        >>> source = MemmapDictSource(md.save("digits", {"label": [7, 0, 4, 1]}))
        >>> [task.metadata.num_rows for task in source.get_read_tasks(2)]
        [2, 2]
    """

    def __init__(
        self,
        source: Any,
        *,
        separator: str = "/",
        storage_options: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        super().__init__()
        self._separator = _checked(separator)
        if isinstance(source, MemmapDict) and not source.batch_size:
            raise ValueError("this store has no batch dim, so it has no rows to read")
        self._store = store = concat(
            [source] if _is_one_store(source, storage_options) else source,
            backend="numpy",
            storage_options=storage_options,
            cache=cache,
            cache_size=cache_size,
        )
        if len(store.batch_size) != 1:
            raise ValueError(f"a dataset has one batch dim, and this store has {list(store.batch_size)}. Flatten it.")
        if not store.schema.fields:
            raise ValueError("this store has no leaves to read")
        for key, field in store.schema.fields.items():
            if isinstance(field, ListField):
                raise SchemaError(f"{show(key)} has a list of texts or of variable rows in each row. Exclude it.")
            if tuple(separator.join(key).split(separator)) != key:
                raise ValueError(f"the key {show(key)} has {separator!r} in it. Choose another separator.")
        self._bytes = _estimated_bytes(store)

    def estimate_inmemory_data_size(self) -> int:
        """The bytes that the rows take once they are read. Of many rows that vary in size, it measures a sample."""
        return self._bytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[Any]:
        """Cut the rows into even runs. Ray calls this.

        Args:
            parallelism: The most tasks to make.
            per_task_row_limit: The most rows for each to read.
            data_context: Ray's settings, for the size of a block.

        Returns:
            A `ReadTask` for each run. It carries paths and a range, and no data.
        """
        length = len(self._store)
        count, row_bytes = min(max(parallelism, 1), length), max(self._bytes // max(length, 1), 1)
        block_bytes = min(getattr(data_context, "target_max_block_size", None) or _BLOCK_BYTES, _BLOCK_BYTES)
        tasks = []
        for number in range(count):
            start, stop = length * number // count, length * (number + 1) // count
            stop = stop if per_task_row_limit is None else min(stop, start + per_task_row_limit)
            rows, size = self._store[start:stop], (stop - start) * row_bytes
            read = functools.partial(_blocks, rows, max(block_bytes // row_bytes, 1), self._separator)
            metadata = BlockMetadata(num_rows=stop - start, size_bytes=size, exec_stats=None, input_files=None)
            tasks.append(ReadTask(read, metadata))
        return tasks


class _Attempt(NamedTuple):
    task: int
    stores: list[str]


class MemmapDictSink(Datasink):  # type: ignore[misc]
    """For `Dataset.write_datasink`: makes `path` a folder of stores, one for each task, which `md.concat` reads.

    Each attempt at a task writes a store of its own in a hidden folder. When the job has succeeded, the stores of
    the attempts that Ray accepted appear at `path`. For a bucket, a task writes on its node's own disk and sends the
    store with `md.copy`, starting another after each GiB.

    Args:
        path: A new path, an empty directory, or the URL of an empty folder in a bucket.
        schema: The fields, as `md.create` takes them. By default the columns give them.
        separator: Splits the name of a column into a nested key.
        codec: As for `md.create`. A column of JPEG or PNG files needs a schema that gives the shape of its images.
        storage_options: For a URL, as in `md.open`. Each task carries them.

    Raises:
        FileExistsError: Something else is at `path`.
        PermissionError: `path` is on a web server, or the bucket refuses the credentials.
        SchemaError: The schema is wrong, or a codec does not suit it.

    Example:
        >>> from memmapdict.integrations.ray import MemmapDictSink
        >>> sink = MemmapDictSink("shards", {"label": "int64"})  # for dataset.write_datasink(sink)
    """

    def __init__(
        self,
        path: PathLike,
        schema: Any = None,
        *,
        separator: str = "/",
        codec: CodecLike = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._target = target_at(path, storage_options)
        self._path, self._separator = self._target.path, _checked(separator)
        self._schema, self._codec = None if schema is None else with_codecs(as_schema(schema), codec), codec
        self._target.check_free()

    def on_write_start(self, schema: Any = None) -> None:
        """Raise `FileExistsError` if the path has been taken meanwhile. Ray calls this, and the methods below."""
        self._target.check_free()

    def write(self, blocks: Iterable[Any], ctx: Any) -> _Attempt:
        """Write one attempt's blocks in the hidden folder, and return the names of its stores."""
        batches, stores = self._batches(blocks), []
        for leaves, schema in batches:
            stores.append(self._stage(schema, itertools.chain([leaves], (more for more, _ in batches))))
        return _Attempt(ctx.task_idx, stores)

    def on_write_complete(self, write_result: Any) -> None:
        """Put the stores of the accepted attempts at the path, and remove the others."""
        stores = [name for attempt in sorted(filter(None, write_result.write_returns)) for name in attempt.stores]
        if not stores:
            if self._schema is None:
                raise SchemaError(f"{self._path}: the dataset has no rows to take a schema from. Give the sink one.")
            stores = [self._stage(self._schema, [])]
        self._check_stores(stores, write_result.num_rows)
        self._target.publish(stores)
        self._target.drop_stage()

    def on_write_failed(self, error: Exception) -> None:
        """Remove the stores of all attempts."""
        self._target.drop_stage()

    def _batches(self, blocks: Iterable[Any]) -> Iterator[tuple[Any, Schema]]:
        """The leaves of each block that has rows, and the schema of them all."""
        first = None
        for block in blocks:
            if BlockAccessor.for_block(block).num_rows():
                leaves, fields = to_rows(block, self._separator, self._schema)
                if first is None:
                    first = fields
                    schema = with_codecs(Schema(fields), self._codec) if self._schema is None else self._schema
                elif fields != first:
                    raise SchemaError(f"{self._path}: the blocks differ in their columns. {_MAKE_ALIKE}")
                yield leaves, schema

    def _stage(self, schema: Schema, batches: Iterable[Any]) -> str:
        """Make a store in the hidden folder, of as many batches as fill it, and return its name."""
        name, size = f"attempt_{uuid.uuid4().hex}", 0
        with self._target.staging(name) as path, create(path, schema, 0, backend="numpy") as store:
            for leaves in batches:
                start = len(store)
                store.extend(leaves)
                size += store[start:].nbytes
                if size >= self._target.full:
                    break
        return name

    def _check_stores(self, stores: list[str], rows: int) -> None:
        """The stores must all be there, be alike, and have the rows that Ray counted."""
        paths = [f"{self._target.stage}/{name}" for name in stores]
        try:
            length = len(concat(paths, backend="numpy", storage_options=self._target.options))
        except FileNotFoundError as error:
            raise FormatError(f"{self._path}: the shard of a task is not here. Do all nodes share it?") from error
        except SchemaError as error:
            raise SchemaError(f"{self._path}: the tasks differ in their columns. {_MAKE_ALIKE}") from error
        if length != rows:
            raise FormatError(f"{self._path}: Ray wrote {rows:,} rows, the shards have {length:,}")


def _checked(separator: str) -> str:
    if not isinstance(separator, str) or not separator:
        raise ValueError(f"separator must be a string of at least one character, not {separator!r:.40}")
    return separator


def _is_one_store(source: Any, storage_options: Mapping[str, Any] | None) -> bool:
    """As a prefix, `run1` would take in `run10`. A web server has no prefixes."""
    if is_url(source):
        service, key = Access(storage_options).locate(source)
        return not service.can_list or discovery.is_native(service, key)
    return isinstance(source, MemmapDict) or (isinstance(source, str | os.PathLike) and is_native(absolute(source)))


def _estimated_bytes(store: MemmapDict) -> int:
    """To measure all the rows of a variable leaf, the driver would have to fetch an entry for each."""
    length, sampled = len(store), _SAMPLED_RUNS * _RUN_ROWS
    if length <= sampled:
        return store.nbytes
    middles = (length * (2 * run + 1) // (2 * _SAMPLED_RUNS) for run in range(_SAMPLED_RUNS))
    return sum(store[middle - _RUN_ROWS // 2 :][:_RUN_ROWS].nbytes for middle in middles) * length // sampled


def _blocks(rows: MemmapDict, block_rows: int, separator: str) -> Iterator[Any]:
    fields = rows.schema.fields
    for start in range(0, len(rows), block_rows):
        batch = rows.read(slice(start, start + block_rows))
        leaves = {key: functools.reduce(dict.__getitem__, key, batch) for key in fields}
        yield pa.table({separator.join(key): to_column(fields[key], leaf) for key, leaf in leaves.items()})
