"""A source and a sink for Ray Data. Every node must see the stores at the same path."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from memmapdict import system
from memmapdict.api.create import create
from memmapdict.api.open import concat
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.disk.discovery import is_native
from memmapdict.errors import FormatError, SchemaError
from memmapdict.integrations._extras import needing
from memmapdict.schema import CodecLike, Schema, as_schema, with_codecs
from memmapdict.schema.field import ListField
from memmapdict.schema.keys import show
from memmapdict.system.paths import PathLike, absolute
from memmapdict.system.publish import publish

with needing("ray"):
    import pyarrow as pa
    from ray.data import Datasink, Datasource, ReadTask
    from ray.data.block import BlockAccessor, BlockMetadata

    from memmapdict.integrations._arrow import to_column, to_rows

__all__ = ["MemmapDictSink", "MemmapDictSource"]

_BLOCK_BYTES = 1 << 26
_MAKE_ALIKE = "Give the sink a schema if the types differ. If the names do, keep the shared ones with select_columns."


class MemmapDictSource(Datasource):  # type: ignore[misc]
    """The rows of a store, for `ray.data.read_datasource`.

    Rows that are added later are left out. bfloat16 and float8 come as float32, and complex numbers as a last dim of 2.

    Args:
        source: A handle or view with one batch dim, the path of a store, or whatever `md.concat` takes.
        separator: Joins the names of a nested key into the name of its column.

    Raises:
        ValueError: The store has no leaves or not exactly one batch dim, or a key has the separator in it.

    Example:
        >>> from memmapdict.integrations.ray import MemmapDictSource
        >>> source = MemmapDictSource(md.save("digits", {"label": [7, 0, 4, 1]}))
        >>> [task.metadata.num_rows for task in source.get_read_tasks(2)]
        [2, 2]
    """

    def __init__(self, source: Any, *, separator: str = "/") -> None:
        super().__init__()
        self._separator = _checked(separator)
        one = isinstance(source, MemmapDict) or (isinstance(source, str | os.PathLike) and is_native(absolute(source)))
        if isinstance(source, MemmapDict) and not source.batch_size:
            raise ValueError("this store has no batch dim, so it has no rows to read")
        self._store = store = concat([source] if one else source, backend="numpy")
        if len(store.batch_size) != 1:
            raise ValueError(f"a dataset has one batch dim, and this store has {list(store.batch_size)}. Flatten it.")
        if not store.schema.fields:
            raise ValueError("this store has no leaves to read")
        for key, field in store.schema.fields.items():
            if isinstance(field, ListField):
                raise SchemaError(f"{show(key)} has a list of texts or of variable rows in each row. Exclude it.")
            if tuple(separator.join(key).split(separator)) != key:
                raise ValueError(f"the key {show(key)} has {separator!r} in it. Choose another separator.")
        self._bytes = store.nbytes

    def estimate_inmemory_data_size(self) -> int:
        """The bytes that the rows take once they are read."""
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


class _Shard(NamedTuple):
    task: int
    name: str


class MemmapDictSink(Datasink):  # type: ignore[misc]
    """For `Dataset.write_datasink`: makes `path` a folder of stores, one for each task, which `md.concat` reads.

    Each attempt at a task writes a store of its own in a hidden folder beside `path`. When the job has succeeded, the
    stores of the attempts that Ray accepted appear at `path` all at once.

    Args:
        path: A new path, or an empty directory.
        schema: The fields, as `md.create` takes them. By default the columns give them.
        separator: Splits the name of a column into a nested key.
        codec: As for `md.create`. A column of JPEG or PNG files needs a schema that gives the shape of its images.

    Raises:
        FileExistsError: Something else is at `path`.
        SchemaError: The schema is wrong, or a codec does not suit it.

    Example:
        >>> from memmapdict.integrations.ray import MemmapDictSink
        >>> sink = MemmapDictSink("shards", {"label": "int64"})  # for dataset.write_datasink(sink)
    """

    def __init__(self, path: PathLike, schema: Any = None, *, separator: str = "/", codec: CodecLike = None) -> None:
        super().__init__()
        self._path, self._separator = os.path.realpath(absolute(path)), _checked(separator)
        self._schema, self._codec = None if schema is None else with_codecs(as_schema(schema), codec), codec
        parent, name = os.path.split(self._path)
        self._stage = os.path.join(parent, f".{name[:40]}.{uuid.uuid4().hex}.partial")
        self._check_free()

    def on_write_start(self, schema: Any = None) -> None:
        """Raise `FileExistsError` if the path has been taken meanwhile. Ray calls this, and the methods below."""
        self._check_free()

    def write(self, blocks: Iterable[Any], ctx: Any) -> _Shard | None:
        """Write one attempt's blocks as a store in the hidden folder, and return its name if it has rows."""
        shard = _Shard(ctx.task_idx, f"attempt_{ctx.task_idx}_{uuid.uuid4().hex}")
        store = None
        with contextlib.ExitStack() as closing:
            for block in blocks:
                if BlockAccessor.for_block(block).num_rows():
                    leaves, fields = to_rows(block, self._separator, self._schema)
                    if store is None:
                        first = fields
                        schema = with_codecs(Schema(fields), self._codec) if self._schema is None else self._schema
                        store = closing.enter_context(create(f"{self._stage}/{shard.name}", schema, 0, backend="numpy"))
                    elif fields != first:
                        raise SchemaError(f"{self._path}: the blocks differ in their columns. {_MAKE_ALIKE}")
                    store.extend(leaves)
        return None if store is None else shard

    def on_write_complete(self, write_result: Any) -> None:
        """Put the stores of the accepted attempts at the path, and remove the others."""
        publish(self._path, functools.partial(self._collect, write_result), self._check_free)
        self._drop_attempts()

    def on_write_failed(self, error: Exception) -> None:
        """Remove the stores of all attempts."""
        self._drop_attempts()

    def _collect(self, write_result: Any, draft: str) -> None:
        """Move the stores of the accepted attempts into `draft`, and check that they add up."""
        shards = sorted(filter(None, write_result.write_returns))
        os.mkdir(draft)
        for number, shard in enumerate(shards):
            if not os.path.isdir(f"{self._stage}/{shard.name}"):
                raise FormatError(f"{self._path}: the shard of task {shard.task} is not here. Do all nodes share it?")
            system.rename(f"{self._stage}/{shard.name}", f"{draft}/shard_{number:06}")
        if not shards:
            if self._schema is None:
                raise SchemaError(f"{self._path}: the dataset has no rows to take a schema from. Give the sink one.")
            create(f"{draft}/shard_{0:06}", self._schema, 0, backend="numpy").close()
        try:
            length = len(concat(draft, backend="numpy"))
        except SchemaError as error:
            raise SchemaError(f"{self._path}: the tasks differ in their columns. {_MAKE_ALIKE}") from error
        if length != write_result.num_rows:
            raise FormatError(f"{self._path}: Ray wrote {write_result.num_rows:,} rows, the shards have {length:,}")

    def _drop_attempts(self) -> None:
        shutil.rmtree(self._stage, ignore_errors=True)  # a task that Ray gave up on may still be writing there

    def _check_free(self) -> bool:
        if os.path.lexists(self._path) and (not os.path.isdir(self._path) or os.listdir(self._path)):
            raise FileExistsError(f"{self._path} exists, so it is left alone. Choose another path.")
        return False


def _checked(separator: str) -> str:
    if not isinstance(separator, str) or not separator:
        raise ValueError(f"separator must be a string of at least one character, not {separator!r:.40}")
    return separator


def _blocks(rows: MemmapDict, block_rows: int, separator: str) -> Iterator[Any]:
    fields = rows.schema.fields
    for start in range(0, len(rows), block_rows):
        batch = rows.read(slice(start, start + block_rows))
        leaves = {key: functools.reduce(dict.__getitem__, key, batch) for key in fields}
        yield pa.table({separator.join(key): to_column(fields[key], leaf) for key, leaf in leaves.items()})
