"""A storage and a writer for TorchRL's replay buffers, which keep rows, length and cursor in a directory."""

from __future__ import annotations

import errno
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from memmapdict.batch.arguments import check_int
from memmapdict.batch.torch_backend import to_tensor
from memmapdict.batch.torch_compat import require
from memmapdict.batch.values import encode
from memmapdict.disk.discovery import is_native
from memmapdict.disk.store_stage import is_store
from memmapdict.errors import FormatError
from memmapdict.integrations._extras import needing
from memmapdict.integrations._indices import as_tuple, indexed, is_integer_array, on_cpu
from memmapdict.integrations._journaled_ring import JournaledRing
from memmapdict.integrations._lazy_rows import LazyRows
from memmapdict.integrations._samples import (
    ATTR,
    INDEX,
    Samples,
    bytes_in,
    compressed,
    describe,
    leaves_of,
    part_of,
    stacked,
    value_of,
)
from memmapdict.kernels.types import Array, Shape
from memmapdict.replay import codecs, schemas
from memmapdict.replay.directory import attach
from memmapdict.replay.ring import Ring
from memmapdict.schema import CodecLike, Key
from memmapdict.system.paths import PathLike, absolute

with needing("torchrl"):
    import torchrl
    from torchrl.data.replay_buffers.samplers import ConsumingSampler
    from torchrl.data.replay_buffers.storages import Storage, TensorStorage
    from torchrl.data.replay_buffers.writers import RoundRobinWriter

__all__ = ["MemmapDictStorage", "MemmapDictWriter"]

_BLOCK_BYTES = 1 << 26
#: TorchRL has no public interface for a storage. These are the private names that are called or overridden here.
_PRIVATE = {
    "TensorStorage": "_attached_entities _bump_mutation_revision _default_checkpointer _empty _fork_safe "
    "_last_cursor_index _len _max_size_along_dim0 _mutation_revision _share_memory_ _storage _total_shape",
    "RoundRobinWriter": "_bump_generation _cursor _mark_update_entities _replicate_index _write_count",
    "ReplayBuffer": "_is_tensordict",
}
require(torchrl, [f"data.{kind}.{name}" for kind in _PRIVATE for name in _PRIVATE[kind].split()], __name__, "0.15")


def _ignore(self: object, value: object) -> None:
    """The setter of what TorchRL assigns and we read from the directory."""


def _whole_rows(
    slots: JournaledRing, inner: Shape, index: Any, columns: Mapping[Key, Any]
) -> tuple[Array, Mapping[Key, Any]]:
    """The slots that an index touches, and what their rows are once it has been given these columns."""
    size = math.prod(inner)
    grids = (
        torch.arange(slots.length, device="cpu").view(-1, *[1] * len(inner)),
        torch.arange(size, device="cpu").view(inner),
    )
    places, within = (grid.expand(slots.length, *inner)[index].numpy() for grid in grids)
    if not inner:
        return places.ravel(), columns
    distinct, which = np.unique(places, return_inverse=True)
    rows = {key: slots.ring.plan.leaf(key).gather_slots(distinct)[0] for key in columns}
    for key, whole in rows.items():
        by_sample = whole.reshape(len(distinct), size, *whole.shape[1 + len(inner) :])
        by_sample[which.reshape(places.shape), within] = columns[key]
    return distinct, rows


class MemmapDictStorage(TensorStorage):  # type: ignore[misc]
    """In place of `LazyMemmapStorage`. It resumes the storage at `path`, or makes one there at the first write.

    Args:
        path: The storage's directory.
        max_size: The most rows, as in TorchRL. None means as stored, and a new storage needs it.
        ndim: How many dims count towards `max_size`, as in TorchRL. None means as stored, or 1.
        codec: How rows are compressed, as in `md.ReplayBuffer`. None means as stored, or not at all.

    Raises:
        FileNotFoundError: There is no storage at `path`, and no `max_size` was given.
        ValueError: An argument contradicts the storage that is there.
        ImportError: A codec needs an extra that is not installed.

    Example:
        >>> from torchrl.data import ReplayBuffer
        >>> from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter
        >>> buffer = ReplayBuffer(storage=MemmapDictStorage("replay", 100), writer=MemmapDictWriter())
        >>> index = buffer.extend(torch.arange(3))
        >>> len(MemmapDictStorage("replay"))
        3
    """

    #: Tells TorchRL's collectors that any process may make the first write.
    shared_init = True
    _codec: CodecLike = None  # in a pickle that is older than the argument

    def __init__(
        self, path: PathLike, max_size: int | None = None, *, ndim: int | None = None, codec: CodecLike = None
    ) -> None:
        self._path, self._codec = absolute(path), codec
        codecs.choices_of(codec)  # to raise now
        self._max_size = None if max_size is None else check_int("max_size", max_size)
        self._ndim = None if ndim is None else check_int("ndim", ndim)
        self._open: tuple[JournaledRing, Samples] | None = None
        self.ndim, self.device = self._ndim or 1, torch.device("cpu")
        Storage.__init__(self, self._max_size or 0)
        if is_native(self._path):
            self._adopt(attach(self._path, False, None, None, False, None, None))
        elif max_size is None:
            raise FileNotFoundError(errno.ENOENT, "there is no storage here, and making one needs `max_size`", path)

    @property
    def path(self) -> Path:
        """The storage's directory."""
        return Path(self._path)

    @property
    def initialized(self) -> bool:
        """Whether any process has made the first write."""
        return self._found() is not None

    def flush(self) -> None:
        """Make the rows safe from power loss. They are safe from a kill without it.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> storage.flush()
        """
        if found := self._found():
            found[0].flush()

    def __len__(self) -> int:
        found = self._found()
        return min(found[0].length * torch.Size(found[1].inner).numel(), self.max_size) if found else 0

    def get(self, index: Any) -> Any:
        """Read rows by their index in the storage.

        Args:
            index: Integers and slices give views that write through. Index tensors give copies. Of a compressed
                leaf, a slice is read only when it is used, and an integer gives a copy.

        Returns:
            The rows, in the form in which they were added.

        Raises:
            IndexError: An index is out of range.
            RuntimeError: Nothing was ever added.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> storage.get(torch.tensor([2, 0]))
            tensor([2, 0])
        """
        slots, samples = self._needed()
        parts = as_tuple(index := on_cpu(index))
        if 0 < len(parts) <= self.ndim and all(map(is_integer_array, parts)):
            arrays = [part.numpy() if isinstance(part, torch.Tensor) else part for part in parts]
            shape = arrays[0].shape if len(arrays) == 1 else np.broadcast_shapes(*(array.shape for array in arrays))
            return samples.build(slots.read(self._gather, slots, arrays), shape, len(arrays) - 1)
        slots.ring.store.before_write()
        if isinstance(index, slice) and index.step is None:
            slots.settle()
            view = self._view(slots.length, index)
        else:
            view = slots.read(lambda: indexed(self._view(slots.length), index))
        # Locked, so that assigning a key raises, where it would change this view alone.
        return view.lock_() if isinstance(view, TensorDictBase) and isinstance(index, slice) else view

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Add rows at the cursor, or overwrite rows that exist.

        Args:
            cursor: The indices of the rows.
            data: A TensorDict, a dict, a tensor, or a list of those.
            set_cursor: With False, `data` overwrites rows, and may have only some keys.

        Raises:
            ValueError: `cursor` is not where the next rows go.
            SchemaError: A key is missing, or a value does not fit.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> len(storage)
            3
        """
        data = stacked(data) if isinstance(data, list) else data
        if not set_cursor:
            self._overwrite(on_cpu(cursor), data)
        elif isinstance(cursor, slice):
            capacity = self._max_size_along_dim0(batched_data=data)
            self._append(data, 1, expected=torch.arange(capacity, device="cpu")[cursor])
        else:
            expected = torch.as_tensor(cursor, device="cpu")
            self._append(data, min(expected.ndim, 1), expected=expected.reshape(-1))

    def state_dict(self) -> dict[str, Any]:
        """The state, for a checkpoint.

        Returns:
            The rows and the cursor. As with TorchRL's storages, the tensors are views: save them before the next write.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> storage.state_dict()["cursor"]
            3
        """
        if not (found := self._found()):
            return {"rows": None, "cursor": 0}
        return found[0].under_lock(lambda: {"rows": self._view(found[0].length), "cursor": self._cursor})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the rows with those of a state, each at the index that it had.

        Args:
            state_dict: What `state_dict` gave.

        Raises:
            ValueError: The state is of another kind of storage, or of another `max_size`.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> MemmapDictStorage("other", 100).load_state_dict(storage.state_dict())
        """
        if state_dict.keys() != {"rows", "cursor"}:
            raise ValueError("this is not the state of a MemmapDictStorage. Copy another's rows with extend(other[:]).")
        if (rows := state_dict["rows"]) is None:
            self._empty()
            return
        leaves, cursor = leaves_of(rows), state_dict["cursor"]
        length = value_of(next(iter(leaves.values()))).shape[0]
        slots, samples = self._made(rows, 1)
        if length > slots.capacity or cursor != length % slots.capacity != 0:
            raise ValueError(f"the state is of a storage with another max_size than that of {self._path}")
        block = max(_BLOCK_BYTES * length // max(sum(map(bytes_in, leaves.values())), 1), 1)
        # In a full storage, writing the newest rows once more brings the cursor to its place.
        stops = (length, cursor) if length == slots.capacity else (length,)
        spans = [slice(start, min(start + block, stop)) for stop in stops for start in range(0, stop, block)]

        def columns(span: slice) -> tuple[list[Array], int]:
            return samples.checked({key: part_of(leaf, span) for key, leaf in leaves.items()}, 1)

        def refill() -> None:
            slots.empty()
            for span in spans:
                slots.append(*columns(span))

        for span in spans:
            columns(span)
        slots.write(refill)

    def dumps(self, path: PathLike) -> None:
        """Copy the storage as it is at one moment, durably.

        Args:
            path: The directory of the copy, which is itself a storage. It replaces an earlier copy.

        Raises:
            TypeError: The storage was given a checkpointer or hooks.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> storage.dumps("checkpoint")
        """
        self._check_checkpointer()
        self._needed()[0].snapshot(absolute(path))

    def loads(self, path: PathLike) -> None:
        """Replace the rows with those of a copy.

        Args:
            path: The directory that `dumps` made.

        Raises:
            FileNotFoundError: No such copy is there.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> storage.dumps("checkpoint")
            >>> storage.loads("checkpoint")
        """
        self._check_checkpointer()
        if not is_store(where := absolute(path)):
            raise FileNotFoundError(
                errno.ENOENT,
                "no copy of a MemmapDictStorage is here. Load another storage's checkpoint into that kind of storage, "
                "and copy its rows with extend(other[:])",
                where,
            )
        self.load_state_dict(MemmapDictStorage(path, self.max_size, ndim=self.ndim).state_dict())

    def __repr__(self) -> str:
        return f"<MemmapDictStorage {self._path!r}: {len(self):,} of {self.max_size:,} rows>"

    def __getstate__(self) -> dict[str, Any]:
        """The path, not the rows."""
        identity = None if self._open is None else self._open[0].ring.store.identity.id
        return {**Storage.__getstate__(self), "_open": None, "identity": identity}

    def __setstate__(self, state: dict[str, Any]) -> None:
        identity = state.pop("identity")
        Storage.__setstate__(self, state)
        if identity is not None and not ((found := self._found()) and found[0].ring.store.identity.id == identity):
            raise FormatError(f"{self._path} was replaced, moved or removed after this storage was pickled")

    # What TorchRL's samplers and collectors ask of a storage, answered from the directory so that all processes agree.

    @property
    def _storage(self) -> Any:
        if not (found := self._found()):
            return None
        found[0].ring.store.before_write()
        return self._view(found[0].capacity)

    @property
    def _total_shape(self) -> torch.Size | None:
        return torch.Size((found[0].capacity, *found[1].inner)) if (found := self._found()) else None

    @property
    def _cursor(self) -> int:
        return found[0].written % found[0].capacity if (found := self._found()) else 0

    @property
    def _last_cursor_index(self) -> int | None:
        found = self._found()
        return (found[0].written - 1) % found[0].capacity if found and found[0].written else None

    _last_cursor = _last_cursor_index
    _len = property(__len__, _ignore)

    @property
    def _mutation_revision(self) -> int:
        return found[0].revision if (found := self._found()) else 0

    def _bump_mutation_revision(self) -> None:
        if found := self._found():
            found[0].under_lock(found[0].changed)

    def _empty(self) -> None:
        if found := self._found():
            found[0].write(found[0].empty)

    def _share_memory_(self) -> None:
        """Mapped files are shared already."""

    def _fork_safe(self) -> bool:
        return True

    def _found(self) -> tuple[JournaledRing, Samples] | None:
        """The directory, if this process or another has made it by now."""
        if self._open is None and is_store(self._path):
            self._adopt(attach(self._path, False, None, None, False, None, None))
        return self._open

    def _needed(self) -> tuple[JournaledRing, Samples]:
        if not (found := self._found()):
            raise RuntimeError(f"{self._path}: the storage is empty. Add rows first.")
        return found

    def _made(self, data: Any, batch_dims: int) -> tuple[JournaledRing, Samples]:
        if not self._found():
            schema, capacity = describe(data, batch_dims, self.max_size, self.ndim)
            self._adopt(attach(self._path, False, capacity, compressed(schema, self._codec), False, None, None))
        return self._needed()

    def _adopt(self, ring: Ring) -> None:
        if ATTR not in ring.store.schema.attrs:
            raise ValueError(f"{self._path} is an md.ReplayBuffer, not a MemmapDictStorage. Choose another path.")
        samples = Samples(ring.store.schema)
        stored = samples.max_size, 1 + len(samples.inner)
        for name, given, found in zip(("max_size", "ndim"), (self._max_size, self._ndim), stored, strict=True):
            if given not in (None, found):
                raise ValueError(f"{self._path} has {name}={found}, not {given}. Leave it out, or choose another path.")
        shown = schemas.shown(ring.store.schema)
        codecs.check_same(self._path, shown, compressed(shown, self._codec))
        self.max_size, self.ndim = stored
        self._open = JournaledRing(ring), samples

    def _view(self, length: int, span: slice = slice(None)) -> Any:
        slots, samples = self._needed()
        places = range(length)[span]
        columns = [
            LazyRows.of(slots, key, places, self._overwrite_leaves)
            if key in slots.coded
            else slots.store.array(key)[:length][span]
            for key in samples.fields
        ]
        return samples.build(columns, (len(places),))

    def _gather(self, slots: JournaledRing, arrays: list[Array]) -> list[Any]:
        length, places = slots.length, arrays[0].astype(np.int64, copy=False)
        if places.size:
            low, high = places.min(), places.max()
            if low < -length or high >= length:
                raise IndexError(f"index {high if high >= length else low} is out of range for {length:,} rows")
            places = places % length if low < 0 else np.ascontiguousarray(places)
        if len(arrays) == 1:
            return slots.ring.plan.gather_slots(places, None, True)
        columns = {key: slots.store.array(key)[places, *arrays[1:]] for key in slots.fields if key not in slots.coded}
        if slots.coded:
            distinct, which = np.unique(places, return_inverse=True)
            plan = slots.ring.plan.select(tuple(key for key in slots.fields if key in slots.coded))
            for key, rows in zip(plan.keys, plan.gather_slots(distinct), strict=True):
                columns[key] = rows[which.reshape(places.shape), *arrays[1:]]
        return [columns[key] for key in slots.fields]

    def _append(self, data: Any, batch_dims: int, expected: Any = None, stamp: bool = False) -> Array:
        """Add rows and return their indices, which must be the `expected` ones. `stamp` puts them in `index` too."""
        slots, samples = self._open or self._made(data, batch_dims)
        columns, count = samples.columns(data, batch_dims, stamp)
        if slots.coded:  # before the lock
            columns = slots.store.encode(
                [key for key in samples.fields if not (stamp and key == INDEX)], columns, count
            )

        def write() -> Array:
            places = slots.next_slots(count)
            if expected is not None and not np.array_equal(expected.numpy(), places):
                raise ValueError(
                    f"{self._path}: the next row goes at index {self._cursor:,}, and the writer has another cursor. "
                    "Give the buffer writer=MemmapDictWriter()."
                )
            if stamp:
                columns.insert(list(samples.fields).index(INDEX), samples.index_column(places))
            if count:
                slots.append(columns, count)
            return places

        return slots.write(write)

    def _overwrite(self, index: Any, data: Any) -> None:
        self._overwrite_leaves(index, leaves_of(data))

    def _overwrite_leaves(self, index: Any, leaves: Mapping[Key, Any]) -> None:
        slots, samples = self._needed()
        samples.check_known(leaves)

        def write() -> None:
            rows = torch.empty((slots.length, *samples.inner, 0), device="cpu")
            places = rows[(*as_tuple(index), Ellipsis, slice(None))]
            shape, checked = tuple(places.shape[:-1]), {}
            for key, leaf in leaves.items():
                field = replace(samples.fields[key], shape=samples.fields[key].shape[self.ndim - 1 :])
                column: Any = encode(key, field, value_of(leaf), shape)
                checked[key] = column.copy() if isinstance(column, np.ndarray) else column
            if coded := {key: checked.pop(key) for key in leaves if key in slots.coded}:
                slots.update(*_whole_rows(slots, samples.inner, index, coded))
            slots.write(in_place, checked)

        def in_place(columns: Mapping[Key, Array]) -> None:
            for key, column in columns.items():
                to_tensor(slots.store.array(key)[: slots.length])[index] = to_tensor(column)
            slots.changed()

        slots.under_lock(write)

    def _check_checkpointer(self) -> None:
        given = self.checkpointer
        if type(given) is not self._default_checkpointer or vars(given) != vars(type(given)()):
            raise TypeError("a MemmapDictStorage is saved in its own format, so it takes no checkpointer or hooks")


class MemmapDictWriter(RoundRobinWriter):  # type: ignore[misc]
    """TorchRL's round-robin writer, with the cursor and the write count in the storage's directory.

    It takes the arguments of `RoundRobinWriter`, and its methods are for TorchRL's buffers to call.

    Example:
        >>> from torchrl.data import ReplayBuffer
        >>> from memmapdict.integrations.torchrl import MemmapDictStorage, MemmapDictWriter
        >>> ReplayBuffer(storage=MemmapDictStorage("replay", 100), writer=MemmapDictWriter()).extend(torch.arange(3))
        tensor([0, 1, 2])
    """

    def register_storage(self, storage: Any) -> None:
        """Take the storage to write to.

        Args:
            storage: A `MemmapDictStorage`.

        Raises:
            TypeError: It is another kind of storage.
            ValueError: Its buffer consumes samples.
        """
        if not isinstance(storage, MemmapDictStorage):
            raise TypeError(f"a MemmapDictWriter writes to a MemmapDictStorage, not a {type(storage).__name__}")
        if any(isinstance(getattr(each, "sampler", None), ConsumingSampler) for each in storage._attached_entities):
            raise ValueError("a MemmapDictWriter always replaces the oldest rows, so samples cannot be consumed")
        super().register_storage(storage)

    def add(self, data: Any) -> Any:
        """Add one row.

        Args:
            data: A TensorDict, a dict or a tensor.

        Returns:
            Its index in the storage.
        """
        return self._announce(self._write(data, 0).item(), data)

    def extend(self, data: Any) -> Any:
        """Add rows, all or none.

        Args:
            data: A TensorDict, a dict or a tensor with the rows along its first dim, or a list of rows.

        Returns:
            Their indices in the storage.
        """
        data = stacked(data) if isinstance(data, list) else data
        return self._announce(torch.from_numpy(self._write(data, 1)), data)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_rng": None}

    def _write(self, data: Any, batch_dims: int) -> Array:
        """As with TorchRL's own writer, the rows of a `TensorDictReplayBuffer` hold their index."""
        storage, stamp = self._storage, False
        if isinstance(data, TensorDictBase):
            stamp = any(getattr(buffer, "_is_tensordict", False) for buffer in storage._attached_entities)
            if found := storage._found():  # which the other kind of buffer may have made
                stamp = INDEX in found[1].fields and (stamp or data.get("index", None) is None)
            elif stamp:
                data = data.exclude("index").unlock_().set("index", torch.zeros(data.shape, dtype=torch.int64))
        return storage._append(data, batch_dims, stamp=stamp)

    def _announce(self, index: Any, data: Any) -> Any:
        self._bump_generation(index, data)
        index = self._replicate_index(index)
        self._mark_update_entities(index)
        return index

    def _count(self) -> int:
        found = self._storage is not None and self._storage._found()
        return found[0].write_count if found else 0

    def _set_count(self, count: int) -> None:
        if found := self._storage is not None and self._storage._found():
            found[0].write_count = count

    _write_count = property(_count, _set_count)
    _cursor = property(lambda self: 0 if self._storage is None else self._storage._cursor, _ignore)
