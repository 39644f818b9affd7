"""What a reader finds in a file: entries by key, each of which says how to get at its data. Nothing is read yet."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from memmapdict.batch.ragged import Ragged
from memmapdict.errors import FormatError
from memmapdict.formats.blobs import Blob, FileVersion, Scratch
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.codec import Codec
from memmapdict.schema.dtypes import EXTENDED, PLAIN, numpy_dtype
from memmapdict.schema.keys import KeyLike, show
from memmapdict.schema.limits import MAX_BYTES, MAX_DEPTH, MAX_DIMS, MAX_FIELDS
from memmapdict.schema.meaning import attr_name

#: A slice for every dim, each with a start and a stop.
Box = tuple[Any, ...]


class BlobArray(NamedTuple):
    """An array that lies in a blob. `offset` and `strides` count bytes."""

    blob: Blob
    offset: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape

    def on(self, memory: Array) -> Array:
        """The array, given the bytes of the blob."""
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)

    @property
    def contiguous(self) -> bool:
        wanted = c_strides(self.shape, self.dtype.itemsize)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))


@dataclass(frozen=True)
class Dense:
    """An array. `read` gives a box of it, in any dtype that casts to its own without loss."""

    shape: Shape
    dtype: str
    read: Callable[[Box, Scratch], Array]
    #: Its dims as they lie in the source, the slowest first. Empty for C order.
    order: Shape = ()
    #: The box that is read whole whenever a part of it is: an HDF5 chunk. Empty for one element.
    unit: Shape = ()
    #: Where its bytes lie, if they are its values.
    place: BlobArray | None = None
    #: Why it cannot be mapped, as what follows its key in a sentence. With no place and no obstacle, it is in memory.
    obstacle: str | None = None
    #: The codec that its rows have in a store.
    codec: Codec | None = None
    #: The JPEG or PNG file that each row is decoded from, as bytes.
    files: Varying | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def whole(self, scratch: Scratch) -> Array:
        if not self.nbytes:
            return np.empty(self.shape, numpy_dtype(self.dtype))
        return np.asarray(self.read(tuple(slice(0, size) for size in self.shape), scratch), numpy_dtype(self.dtype))


@dataclass(frozen=True)
class Varying:
    """Texts, or arrays of different sizes: one for each element of the shape `lead`."""

    lead: Shape
    field: Field
    blocks: Callable[[Scratch], Iterator[Ragged]]
    #: About how large the values are.
    nbytes: int
    #: The flat values and the `(start, *sizes)` of each item, where the source has them in that form.
    packed: tuple[Dense, Array] | None = None
    obstacle: str | None = None
    #: As for `Dense`.
    codec: Codec | None = None
    files: Varying | None = None
    #: Of such files: whether they are a dataset's own and not a store's, so that no image codec encodes them again.
    original: bool = False


class Plain(NamedTuple):
    """Python numbers, strings and lists. They become a leaf if there is one for each row, and else attrs."""

    value: Any
    #: Whether the source says that every row has all of it, so that a list is no column, whatever its length.
    shared: bool = False

    @property
    def is_column(self) -> bool:
        return isinstance(self.value, list) and not self.shared


class Refused(NamedTuple):
    """What cannot be stored. `why` follows its key in a sentence. `advice` is for when nothing else can be either."""

    why: str
    advice: str = ""
    #: Whether it holds no arrays, like an enum among a checkpoint's settings, so that the rest is of use without it.
    minor: bool = False


LOAD_IT = "Load it yourself, and give its arrays or its state_dict() to md.save()."


def odd_dtype(name: object) -> Refused:
    return Refused(f"has the dtype {name!r:.40}, which no leaf can have")


Entry = Dense | Varying | Plain | Refused


@dataclass
class Contents:
    """All that a file or a directory holds. Reading the entries may need it to be open still."""

    path: str
    entries: dict[Key, Entry] = field(default_factory=dict)
    #: The docs of the groups. Only the empty ones have to be here.
    groups: dict[Key, str | None] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    #: The batch size, where the format has one.
    batch_size: Shape | None = None
    #: For each of the attrs that describes one leaf or group, its key.
    attr_owners: dict[str, Key] = field(default_factory=dict)
    #: The fields that the leaves had in a store, for their docs, dims and max_shape.
    fields: dict[Key, Field] = field(default_factory=dict)
    files: list[FileVersion] = field(default_factory=list)
    #: Why the whole cannot be mapped, as what follows its path in a sentence.
    obstacle: str | None = None
    #: Of a lazy stack: its dim, and the paths of its members.
    stacked: tuple[int, list[str]] | None = None
    closing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    #: Whether the rows are steps that the entry `episode` numbers, so that it is taken whichever keys are chosen.
    episodic: bool = False
    #: The names that top keys have here, by those that the format gives them.
    renamed: dict[str, str] = field(default_factory=dict)
    #: What is to be read: the path, or all those of a series.
    sources: Sequence[str] = ()
    #: The keys that will be chosen, if that is known. A reader need not look closely at the others.
    wanted: Sequence[KeyLike] | str | None = None
    #: Where the rows are those of `files` end to end: how many each has.
    lengths: Sequence[int] = ()

    def add(self, key: Key, entry: Entry) -> None:
        key = key or ("data",)
        self.enter(key)
        if key in self.entries:
            raise FormatError(f"{self.path}: two entries have the key {show(key)}")
        self.entries[key] = entry

    def enter(self, key: Key) -> None:
        """Refuse a source that has no end."""
        if len(key) > MAX_DEPTH:
            raise FormatError(f"{self.path}: {show(key[:1])} contains itself, or has more than {MAX_DEPTH} levels")
        if len(self.entries) + len(self.groups) >= MAX_FIELDS:
            raise FormatError(f"{self.path} has more than {MAX_FIELDS:,} keys, which is the limit")

    def add_attributes(self, key: Key, found: dict[str, Any]) -> None:
        """Those of the whole go at the top of attrs, and those of a group or an array under its path, as "/a/b"."""
        if found and key:
            name = attr_name(key)
            self.attrs[name], self.attr_owners[name] = found, key
        else:
            self.attrs.update(found)

    def add_group(self, key: Key) -> None:
        self.enter(key)
        if key:
            self.groups.setdefault(key, None)


def leading(entry: Entry) -> Shape:
    """The dims that could be rows: the shape of an array, or how many items or values there are."""
    if isinstance(entry, Plain):
        return (len(entry.value),) if entry.is_column else ()
    return () if isinstance(entry, Refused) else entry.shape if isinstance(entry, Dense) else entry.lead


def as_shape(sizes: Any) -> Shape:
    """A shape from a file, checked."""
    if (
        not isinstance(sizes, list | tuple)
        or len(sizes) > MAX_DIMS
        or not all(type(size) is int and size >= 0 for size in sizes)
        or math.prod(filter(None, sizes)) > MAX_BYTES
    ):
        raise ValueError("a shape is not a list of sizes within the limits")
    return tuple(sizes)


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape)))


def f_strides(shape: Shape, itemsize: int) -> Shape:
    return c_strides(shape[::-1], itemsize)[::-1]


def order_of(strides: Shape) -> Shape:
    """The dims, the slowest first. One that repeats the same memory can stay where it is."""
    moving = iter(sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim]))
    return tuple(next(moving) if stride else dim for dim, stride in enumerate(strides))


def is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.name in PLAIN or dtype.name in EXTENDED


def located(blob: Blob, offset: int, dtype: np.dtype[Any], shape: Shape, strides: Shape | None, what: str) -> BlobArray:
    """A place that is known to lie within its blob. `what` names it in the error."""
    strides = c_strides(shape, dtype.itemsize) if strides is None else strides
    if len(strides) != len(shape) or min((offset, *strides)) < 0:
        raise FormatError(f"{blob.file.path}: the offset or the strides of {what} are damaged")
    strides = tuple(stride if size > 1 else dtype.itemsize for size, stride in zip(shape, strides, strict=True))
    needed = offset + dtype.itemsize + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) and needed > blob.size:
        raise FormatError(
            f"{blob.file.path}: {what} needs {needed:,} bytes, and there are {blob.size:,}. Was the copy interrupted?"
        )
    return BlobArray(blob, offset, dtype, shape, strides)


def strided(place: BlobArray) -> Dense:
    """The entry for an array of numbers in a blob."""
    obstacle = None
    if place.blob.unpack is not None:
        obstacle = "is compressed"
    elif not place.dtype.isnative:
        obstacle = "is big-endian"
    elif any(stride % place.dtype.itemsize for stride in place.strides):
        obstacle = "is a field of packed records"

    def read(box: Box, scratch: Scratch) -> Array:
        return place.on(scratch.bytes_of(place.blob))[*box, ...]

    order = order_of(tuple(stride * (size > 1) for size, stride in zip(place.shape, place.strides, strict=True)))
    return Dense(place.shape, place.dtype.name, read, order, (), place, obstacle if math.prod(place.shape) else None)


def held(array: Array) -> Dense:
    """The entry for an array that is in memory already."""
    return Dense(array.shape, array.dtype.name, lambda box, _: array[*box, ...], order_of(array.strides))


def torch_dtype(name: Any) -> np.dtype[Any] | None:
    """The dtype for a name such as `torch.float32`, if a leaf can have it."""
    bare = name.removeprefix("torch.")
    return numpy_dtype(bare) if bare in PLAIN or bare in EXTENDED else None
