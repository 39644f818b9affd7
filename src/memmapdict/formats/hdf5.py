"""HDF5, through h5py. Groups are groups, datasets are leaves, and attributes go to attrs."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from memmapdict.batch.numpy_backend import items_of
from memmapdict.errors import FormatError, SchemaError, warn
from memmapdict.formats import notes, npy
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import json_as_text, of_items
from memmapdict.formats.entries import Box, Contents, Dense, Entry, Plain, Refused, Varying, as_shape, is_number
from memmapdict.formats.entry_copier import EntryCopier, items_in_order, read_by_chunks
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key, plain_attrs
from memmapdict.schema.dtypes import EXTENDED
from memmapdict.schema.keys import natural, show

try:
    import h5py
except ImportError as error:
    raise ImportError("HDF5 and MATLAB v7.3 files need h5py: pip install 'memmapdict[hdf5]'") from error

_ELSEWHERE = Refused("lies in another file, which is the one to convert")
#: How many chunks one call may read. HDF5 takes kilobytes for each, however small it is.
_MOST_CHUNKS = 2048


def read(contents: Contents) -> None:
    root = opened(contents)
    _add_group(contents, (), root)
    notes.apply_note(contents, contents.attrs.pop(notes.NAME, None))


def contents_of(path: str, group: Any) -> Contents:
    """One group of a file that is open, as if it were the file."""
    contents = Contents(path)
    _add_group(contents, (), group)
    return contents


def opened(contents: Contents) -> Any:
    try:
        return contents.closing.enter_context(h5py.File(contents.path, "r"))
    except OSError as error:
        if "truncated file" in str(error):
            raise EOFError(error) from None
        raise


def children(group: Any) -> Iterator[tuple[str, Any]]:
    """Each name with its object, or with a `Refused`. In the order of creation if that was kept, else natural."""
    names = list(group)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"a name in {group.name} is not UTF-8")
    for name in names if group.id.get_create_plist().get_link_creation_order() else sorted(names, key=natural):
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            yield name, _ELSEWHERE
        elif isinstance(link, h5py.SoftLink) and group.get(name) is None:
            yield name, Refused("is a link to nothing")
        else:
            yield name, inside(group[name], group)


def inside(node: Any, group: Any) -> Any:
    """The object, if its data lies in the same file as the group."""
    outside = isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)
    return _ELSEWHERE if outside or node.id.fileno != group.id.fileno else node


def dense(dataset: Any, dtype: str, shape: Shape | None = None, names: Key = ()) -> Dense:
    """A dataset, or the field of its records that `names` leads to. `shape` may go on with that field's own dims."""
    outer = as_shape(dataset.shape)
    shape = outer if shape is None else shape

    file, reference, chunks = dataset.file, dataset.ref, dataset.chunks  # an open dataset takes much memory
    if chunks and _missing_filters(dataset):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")  # which registers its filters

    def read(box: Box, _: Scratch) -> Array:
        try:
            block = _read(file[reference], names[:1], box[: len(outer)])
        except OSError:
            if missing := _missing_filters(file[reference]):
                raise FormatError(
                    f"{file.filename}: {file[reference].name} needs the HDF5 filter {missing}, which is not installed",
                    advice="hdf5plugin has the common ones: pip install hdf5plugin",
                ) from None
            raise
        for name in names[1:]:
            block = block[name]
        return block[..., *box[len(outer) :]]

    return Dense(shape, dtype, read, (), (chunks or (1,) * len(outer)) + shape[len(outer) :])


def _missing_filters(dataset: Any) -> str:
    settings = dataset.id.get_create_plist()
    filters = (settings.get_filter(at) for at in range(settings.get_nfilters()))
    return " and ".join(
        f"{number} ({name.decode(errors='replace')[:80] or 'unnamed'})"
        for number, _, _, name in filters
        if not h5py.h5z.filter_avail(number)
    )


def _read(dataset: Any, field: Key, box: Box) -> Array:
    source = dataset.fields(*field) if field else dataset
    return read_by_chunks(lambda part: np.asarray(source[part or ...]), box, dataset.chunks, _MOST_CHUNKS)


def _add_group(contents: Contents, key: Key, group: Any) -> None:
    contents.add_group(key)
    _add_attributes(contents, key, group)
    for name, node in children(group):
        if isinstance(node, Refused):
            contents.add((*key, name), node)
        elif isinstance(node, h5py.Group):
            _add_group(contents, (*key, name), node)
        elif isinstance(node, h5py.Dataset):
            _add_attributes(contents, (*key, name), node)
            if node.shape is None:
                contents.add((*key, name), Plain(None))
            elif not _has_dtype(node):
                contents.add((*key, name), Refused("has an HDF5 type that NumPy does not have"))
            else:
                _add_dataset(contents, (*key, name), node, node.dtype, as_shape(node.shape), ())


def _has_dtype(dataset: Any) -> bool:
    try:
        return dataset.dtype is not None
    except TypeError:
        return False


def _add_dataset(contents: Contents, key: Key, dataset: Any, dtype: Any, shape: Shape, names: Key) -> None:
    if dtype.subdtype:
        _add_dataset(contents, key, dataset, dtype.subdtype[0], as_shape(shape + dtype.subdtype[1]), names)
    elif dtype.names:
        contents.enter(key)
        for name in dtype.names:
            _add_dataset(contents, (*key, name), dataset, dtype[name], shape, (*names, name))
    elif is_number(dtype):
        contents.add(key, dense(dataset, dtype.name, shape, names))
    else:
        contents.add(key, _varying(dataset, dtype, dense(dataset, "uint8", shape, names)))


def _varying(dataset: Any, dtype: Any, source: Dense) -> Entry:
    text, base = h5py.check_string_dtype(dtype), h5py.check_vlen_dtype(dtype)
    if text:
        # h5py gives bytes for all of them. "ascii" is what it calls both bytes and the text of other programs.
        field = Field("bytes" if text.encoding == "ascii" and not _all_ascii(source) else "str")
    elif base is not None and is_number(base):
        field = Field(base.name, (None,))
    else:
        return Refused("holds references to other objects") if dtype.kind == "O" else npy.refusal(dtype)

    def items(_: Scratch) -> Iterator[Any]:
        for item in items_in_order(source):
            yield item.decode() if field.dtype == "str" else item

    return of_items(source.shape, field, items, dataset.id.get_storage_size())


def _all_ascii(source: Dense) -> bool:
    return all(item.isascii() and b"\0" not in item for item in items_in_order(source))


def _add_attributes(contents: Contents, key: Key, node: Any) -> None:
    found = {}
    for name in node.attrs:
        try:
            found.update(plain_attrs({name: _plain(node, node.attrs[name])}))
        except (OSError, TypeError, ValueError):
            message = f"{contents.path}: the attribute {name!r} of {node.name} cannot go in attrs, and is left out"
            warn(message, UserWarning)
    contents.add_attributes(key, found)


def _plain(node: Any, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(node, item) for item in value]
    if isinstance(value, h5py.Reference):
        return node.file[value].name if value else None
    if isinstance(value, h5py.Empty):
        return None
    return value.decode() if isinstance(value, bytes) else value


def check(arranged: Arrangement) -> dict[Key, str]:
    """The keys that this format cannot hold, and why."""
    refused = {}
    for key in (*arranged.schema.fields, *arranged.schema.groups):
        field = arranged.schema.fields.get(key)
        if key[-1] in ("", ".") or "/" in key[-1] or "\0" in key[-1]:
            refused[key] = "has a name that is no name in HDF5"
        elif field and field.dtype in EXTENDED:
            refused[key] = f"is {field.dtype}"
        elif field and field.varying_dims and len(field.shape) > 1:
            refused[key] = "varies in size, and has more than one dim"
    return refused


def write(arranged: Arrangement, path: str, copier: EntryCopier) -> None:
    schema = arranged.schema
    with h5py.File(path, "x", track_order=True) as file:
        for key, leaf in {**arranged.leaves, **dict.fromkeys(schema.groups)}.items():
            group = file
            for name in key if leaf is None else key[:-1]:
                group = group[name] if name in group else group.create_group(name, track_order=True)
            if isinstance(leaf, Dense):
                dataset = group.create_dataset(key[-1], leaf.shape, leaf.dtype)
                for box, block in copier.tiles(leaf):
                    dataset[box] = block
            elif leaf is not None:
                _write_varying(group, key, json_as_text(leaf), copier)
        own = {name: value for name, value in schema.attrs.items() if _is_attribute(name, value)}
        file.attrs.update(own)
        if note := notes.write_note(schema, own):
            file.attrs[notes.NAME] = note


def _is_attribute(name: str, value: Any) -> bool:
    if name in ("", notes.NAME) or "\0" in name or len(name) > 1000:
        return False
    if isinstance(value, str):
        return "\0" not in value
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)


def _write_varying(group: Any, key: Key, leaf: Varying, copier: EntryCopier) -> None:
    """str as HDF5's strings; bytes, which may have zeros in them, as runs of uint8."""
    text = leaf.field.dtype == "str"
    dtype = h5py.string_dtype() if text else h5py.vlen_dtype(leaf.field.numpy)
    dataset = group.create_dataset(key[-1], leaf.lead, dtype)
    done = 0
    for block in copier.blocks(leaf):
        if text and not block.values.all():
            raise SchemaError(f"hdf5 cannot hold {show(key)}: a row has a zero character in it")
        items = np.empty(len(block), dtype)
        for at, item in enumerate(items_of(block) if text else block.rows()):
            items[at] = item
        while len(items):  # in runs along the last dim
            *outer, first = map(int, np.unravel_index(done, leaf.lead or (1,)))
            count = min(len(items), (leaf.lead or (1,))[-1] - first)
            space = dataset.id.get_space()
            if leaf.lead:
                space.select_hyperslab((*outer, first), (*[1] * len(outer), count))
            dataset.id.write(h5py.h5s.create_simple((count,)), space, items[:count])
            items, done = items[count:], done + count
