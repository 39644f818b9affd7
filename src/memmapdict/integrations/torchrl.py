"""A storage and a writer for TorchRL's replay buffers, which keep rows, length and cursor in a directory."""

from __future__ import annotations

import errno
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from memmapdict.batch.arguments import check_int
from memmapdict.batch.torch_compat import require
from memmapdict.disk.discovery import is_native
from memmapdict.disk.store_stage import is_store
from memmapdict.errors import FormatError
from memmapdict.integrations._extras import needing
from memmapdict.integrations._indices import on_cpu
from memmapdict.integrations._pytrees import parts_of, stacked
from memmapdict.integrations._sample_ring import SampleRing
from memmapdict.integrations._samples import ATTR, INDEX, Samples, compressed, describe
from memmapdict.kernels.types import Array
from memmapdict.replay import codecs, schemas
from memmapdict.replay.directory import attach
from memmapdict.replay.ring import Ring
from memmapdict.schema import CodecLike
from memmapdict.system.paths import PathLike, absolute

with needing("torchrl"):
    import torchrl
    from torchrl.data.replay_buffers.samplers import ConsumingSampler
    from torchrl.data.replay_buffers.storages import Storage, TensorStorage
    from torchrl.data.replay_buffers.writers import RoundRobinWriter

__all__ = ["MemmapDictStorage", "MemmapDictWriter"]

#: TorchRL has no public interface for a storage. These are the private names that are called or overridden here.
_PRIVATE = {
    "TensorStorage": "_attached_entities _bump_mutation_revision _default_checkpointer _empty _fork_safe _init "
    "_last_cursor_index _len _max_size_along_dim0 _mutation_revision _share_memory_ _storage _total_shape",
    "RoundRobinWriter": "_bump_generation _cursor _mark_update_entities _replicate_index _write_count",
    "ReplayBuffer": "_is_tensordict",
}
require(torchrl, [f"data.{kind}.{name}" for kind in _PRIVATE for name in _PRIVATE[kind].split()], __name__, "0.15")


def _ignore(self: object, value: object) -> None:
    """The setter of what TorchRL assigns and we read from the directory."""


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
        self._open: SampleRing | None = None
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
            found.flush()

    def __len__(self) -> int:
        found = self._found()
        return min(found.length * torch.Size(found.samples.inner).numel(), self.max_size) if found else 0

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
            TypeError: The rows were added as a class that this process has not defined.

        Example:
            >>> from memmapdict.integrations.torchrl import MemmapDictStorage
            >>> storage = MemmapDictStorage("replay", 100)
            >>> storage.set(slice(0, 3), torch.arange(3))
            >>> storage.get(torch.tensor([2, 0]))
            tensor([2, 0])
        """
        return self._needed().get(on_cpu(index))

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Add rows at the cursor, or overwrite rows that exist.

        Args:
            cursor: The indices of the rows.
            data: A TensorDict, a tensorclass, a pytree, a tensor, or a list of those.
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
            ring = self._needed()
            ring.overwrite(on_cpu(cursor), ring.samples.leaves_of(data, whole=False))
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
        return found.under_lock(lambda: {"rows": found.view(found.length), "cursor": self._cursor})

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
        else:
            self._made(rows, 1).refill(rows, state_dict["cursor"])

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
        self._needed().snapshot(absolute(path))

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
        identity = None if self._open is None else self._open.store.identity.id
        return {**Storage.__getstate__(self), "_open": None, "identity": identity}

    def __setstate__(self, state: dict[str, Any]) -> None:
        identity = state.pop("identity")
        Storage.__setstate__(self, state)
        if identity is not None and not ((found := self._found()) and found.store.identity.id == identity):
            raise FormatError(f"{self._path} was replaced, moved or removed after this storage was pickled")

    # What TorchRL's samplers and collectors ask of a storage, answered from the directory so that all processes agree.

    @property
    def _storage(self) -> Any:
        if not (found := self._found()):
            return None
        found.store.before_write()
        return found.view(found.capacity)

    @property
    def _total_shape(self) -> torch.Size | None:
        return torch.Size((found.capacity, *found.samples.inner)) if (found := self._found()) else None

    @property
    def _cursor(self) -> int:
        return found.written % found.capacity if (found := self._found()) else 0

    @property
    def _last_cursor_index(self) -> int | None:
        found = self._found()
        return (found.written - 1) % found.capacity if found and found.written else None

    _last_cursor = _last_cursor_index
    _len = property(__len__, _ignore)

    @property
    def _mutation_revision(self) -> int:
        return found.revision if (found := self._found()) else 0

    def _bump_mutation_revision(self) -> None:
        if found := self._found():
            found.under_lock(found.changed)

    def _init(self, data: Any) -> None:
        self._made(data, 0)

    def _empty(self) -> None:
        if found := self._found():
            found.write(found.empty)

    def _share_memory_(self) -> None:
        """Mapped files are shared already."""

    def _fork_safe(self) -> bool:
        return True

    def _found(self) -> SampleRing | None:
        """The directory, if this process or another has made it by now."""
        if self._open is None and is_store(self._path):
            self._adopt(attach(self._path, False, None, None, False, None, None))
        return self._open

    def _needed(self) -> SampleRing:
        if not (found := self._found()):
            raise RuntimeError(f"{self._path}: the storage is empty. Add rows first.")
        return found

    def _made(self, data: Any, batch_dims: int) -> SampleRing:
        if not self._found():
            schema, capacity = describe(parts := parts_of(data), batch_dims, self.max_size, self.ndim)
            self._adopt(attach(self._path, False, capacity, compressed(schema, self._codec), False, None, None))
            self._needed().samples.adopt(parts)
        return self._needed()

    def _adopt(self, ring: Ring) -> None:
        if ATTR not in ring.store.schema.attrs:
            raise ValueError(f"{self._path} is an md.ReplayBuffer, not a MemmapDictStorage. Choose another path.")
        samples = Samples(ring.store.schema, self._path)
        stored = samples.max_size, 1 + len(samples.inner)
        for name, given, found in zip(("max_size", "ndim"), (self._max_size, self._ndim), stored, strict=True):
            if given not in (None, found):
                raise ValueError(f"{self._path} has {name}={found}, not {given}. Leave it out, or choose another path.")
        shown = schemas.shown(ring.store.schema)
        codecs.check_same(self._path, shown, compressed(shown, self._codec))
        self.max_size, self.ndim = stored
        self._open = SampleRing(ring, samples)

    def _append(self, data: Any, batch_dims: int, expected: Any = None, stamp: bool = False) -> Array:
        return (self._open or self._made(data, batch_dims)).add(data, batch_dims, expected, stamp)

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
            data: A TensorDict, a tensorclass, a pytree or a tensor. A list is stacked, as in TorchRL.

        Returns:
            Its index in the storage.
        """
        data = stacked(data) if isinstance(data, list) else data
        return self._announce(self._write(data, 0).item(), data)

    def extend(self, data: Any) -> Any:
        """Add rows, all or none.

        Args:
            data: What `add` takes, with the rows along the first dim of each tensor, or a list of rows.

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
                stamp = INDEX in found.fields and (stamp or data.get("index", None) is None)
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
        return found.write_count if found else 0

    def _set_count(self, count: int) -> None:
        if found := self._storage is not None and self._storage._found():
            found.write_count = count

    _write_count = property(_count, _set_count)
    _cursor = property(lambda self: 0 if self._storage is None else self._storage._cursor, _ignore)
