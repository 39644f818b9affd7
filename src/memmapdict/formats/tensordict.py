"""tensordict's memmap layout, as a directory or as a `.tdz` archive: a `meta.json` at each level, and raw leaves."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import struct
import zipfile
from typing import IO, Any

import numpy as np

from memmapdict import system
from memmapdict.batch.numpy_backend import items_of
from memmapdict.disk.links import check_inside, is_blob
from memmapdict.errors import FormatError
from memmapdict.formats import notes
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import STEP, Archive, Blob, FileVersion, Scratch
from memmapdict.formats.derived_entries import add_stacked, json_as_text, packed, repeated
from memmapdict.formats.entries import (
    LOAD_IT,
    Contents,
    Dense,
    Entry,
    Plain,
    Refused,
    Varying,
    as_shape,
    held,
    located,
    odd_dtype,
    strided,
    torch_dtype,
)
from memmapdict.formats.entry_copier import EntryCopier, as_bytes
from memmapdict.formats.json_files import parse_json
from memmapdict.kernels.types import INT64, Shape
from memmapdict.schema import Key
from memmapdict.schema.keys import show
from memmapdict.system import removal
from memmapdict.system.paths import leaves_folder

META = "meta.json"
_TENSORDICT = "<class 'tensordict._td.TensorDict'>"
_NOTE = f"_{notes.NAME}"
#: Names that `meta.json` has for itself.
_RESERVED = {"shape", "device", "_type", "_class", "_format_version", "_names", _NOTE}
_UNSAFE = re.compile(r'[/<>:"|?*\\% \x00-\x1f\x7f]')
_PICKLED = Refused("is pickled, and so is never loaded", LOAD_IT)


def escaped(name: str) -> str:
    """tensordict's file name for a key."""
    if name in ("", ".", ".."):
        return "%2E" * len(name) or "%"
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name)


class Files:
    """The files of a directory or of an archive, by their relative names."""

    def __init__(self, contents: Contents) -> None:
        self.path, self._seen = contents.path, contents.files
        self.archive = None if os.path.isdir(self.path) else Archive(contents.files[0], contents.closing)

    def has(self, name: str) -> bool:
        return name in self.archive.members if self.archive else os.path.isfile(f"{self.path}/{name}")

    def blob(self, name: str) -> Blob:
        if self.archive:
            return self.archive.blob(name)
        if not self.has(name):
            raise FormatError(f"{self.path}/{name} is missing. Was the copy interrupted?")
        if not is_blob(self.path, name, "meta.json"):
            check_inside(self.path, name)
        self._seen.append(FileVersion.of(f"{self.path}/{name}", live=True))  # tensordict writes to its leaves in place
        return Blob.whole(self._seen[-1])

    def json(self, name: str) -> dict[str, Any]:
        try:
            return parse_json(self.archive.read(name) if self.archive else self.blob(name).read())
        except ValueError as error:
            raise FormatError(f"{self.path}/{name} is damaged or cut off: {error}") from None

    def levels(self, folder: str) -> list[str]:
        """The folders in this one that have a `meta.json`."""
        if self.archive:
            found = (name[len(folder) :].partition("/") for name in self.archive.members if name.startswith(folder))
            return [name for name, _, rest in found if rest == META]
        return [name for name in sorted(os.listdir(f"{self.path}/{folder}")) if self.has(f"{folder}{name}/{META}")]

    def array(self, name: str, dtype_name: Any, shape: Shape) -> Entry:
        dtype = torch_dtype(dtype_name)
        if dtype is None:
            return odd_dtype(dtype_name)
        if not math.prod(shape):  # such a leaf has no file
            return held(np.empty(shape, dtype))
        return strided(located(self.blob(name), 0, dtype, shape, None, "the leaf" if not self.archive else repr(name)))


def read(contents: Contents) -> None:
    files = Files(contents)
    if not files.has(META):
        raise FormatError(f"{contents.path} was written by tensordict before 0.3. Save it again with a later one.")
    contents.batch_size = add_level(contents, files, "", (), None)


def add_level(contents: Contents, files: Files, folder: str, key: Key, batch: Shape | None) -> Shape:
    """Add what a folder holds, and return its batch size. `batch` is that of the whole, if this is a part."""
    contents.enter(key)
    meta = files.json(folder + META)
    kind = meta.get("_type", "")
    if "NonTensor" in kind or meta.get("_is_non_tensor"):
        if "data" not in meta or ("Stack" in kind and isinstance(meta["data"], str)):
            contents.add(key, _PICKLED)
        else:
            contents.add(key, Plain(meta["data"]) if "Stack" in kind else repeated(meta["data"], batch or ()))
        return batch or ()
    if "stack_dim" in meta and "shape" not in meta:
        return _add_stack(contents, files, folder, key, meta["stack_dim"], batch)
    if "_SubTensorDict" in kind:
        route = "md.save(store_path, tensordict.load_memmap(path).to_tensordict())"
        contents.add(key, Refused("is a _SubTensorDict, an index into other rows", f"To make a store of it: {route}"))
        return batch or ()
    if "shape" not in meta:  # a tensorclass
        own = add_level(contents, files, f"{folder}_tensordict/", key, batch)
        for name, value in meta.items():
            if not name.startswith("_") and value is not None:
                contents.add((*key, name), Plain(value))
        if files.has(f"{folder}other.pickle"):
            contents.add((*key, "other.pickle"), _PICKLED)
        return own
    own = as_shape(meta["shape"])
    batch = own if batch is None else batch
    contents.add_group(key)
    children = {name: child for name, child in meta.items() if isinstance(child, dict)}
    for name, child in children.items():
        ending = f"/{META}" if "type" in child else ".memmap"
        stem = folder + escaped(name)
        is_plain = "/" not in name and name.strip(".") and not leaves_folder(name)
        if not files.has(stem + ending) and is_plain and files.has(folder + name + ending):
            stem = folder + name  # before 0.14, not every name was escaped
        if "type" in child:
            add_level(contents, files, f"{stem}/", (*key, name), batch)
        else:
            contents.add((*key, name), _leaf(files, stem, child))
    lists_groups = "_format_version" in meta or any("type" in one or "is_nested" in one for one in children.values())
    if not lists_groups:
        for name in files.levels(folder):  # 0.3 does not list its groups
            add_level(contents, files, f"{folder}{name}/", (*key, name), batch)
    if not folder:
        notes.apply_note(contents, meta.get(_NOTE))
    return own


def _leaf(files: Files, stem: str, meta: dict[str, Any]) -> Entry:
    shape = as_shape(meta["shape"])
    if not meta.get("is_nested"):
        return files.array(f"{stem}.memmap", meta["dtype"], shape)
    table = files.array(f"{stem}.shape.memmap", "int64", shape)
    if not isinstance(table, Dense) or len(shape) != 2 or not shape[1]:
        return Refused("is a nested tensor of scalars")
    shapes = table.whole(Scratch()).copy()
    counts = shapes.prod(axis=1)
    values = files.array(f"{stem}.memmap", meta["dtype"], as_shape([int(counts.sum())]))
    return packed(values, counts.cumsum() - counts, shapes) if isinstance(values, Dense) else values


def _add_stack(contents: Contents, files: Files, folder: str, key: Key, dim: int, batch: Shape | None) -> Shape:
    """A lazy stack. Nothing says how many members it has, so a gap in their numbers is all that can be noticed."""
    count = 1 + max((int(name) for name in files.levels(folder) if name.isdigit()), default=0)
    inner = None if batch is None else batch[:dim] + batch[dim + 1 :]
    members, sizes = [], set()
    for number in range(count):
        members.append(Contents(contents.path))
        sizes.add(add_level(members[-1], files, f"{folder}{number}/", ("",), inner))
    own = sizes.pop()
    if sizes or type(dim) is not int or not 0 <= dim <= len(own):
        raise ValueError("the members of a lazy stack do not agree on the batch size")
    add_stacked(contents, key, members, dim, own if inner is None else inner)
    if not folder and files.archive is None:
        contents.stacked = (dim, [f"{files.path}/{number}" for number in range(count)])
    return (*own[:dim], count, *own[dim:])


def check(arranged: Arrangement) -> dict[Key, str]:
    """The keys that this format cannot hold, and why."""
    schema, refused = arranged.schema, {}
    owners: dict[Key, Key] = {}
    for key in (*schema.fields, *schema.groups):
        field, stem = schema.fields.get(key), escaped(key[-1])
        files = [stem] if field is None or field.text else [f"{stem}.memmap"]
        if field and field.varying_dims and not field.text:
            files.append(f"{stem}.shape.memmap")
            if len(schema.batch_size or ()) != 1:
                refused[key] = "varies in size, which needs exactly one batch dim"
        if field and field.dtype == "bytes":
            refused[key] = "is bytes, which only a pickle could hold"
        elif field and field.varying_dims and 0 in (schema.batch_size or ()):
            refused[key] = "is text or varies in size, and has no rows"
        elif key[-1] in _RESERVED or files == [META] or len(files[-1].encode()) > 255:
            refused[key] = "has a name that is reserved or too long"
        for name in files:
            if (owner := owners.setdefault((*key[:-1], name), key)) != key:
                refused[key] = f"would have the same file as {show(owner)}"
    return refused


def write(arranged: Arrangement, path: str, copier: EntryCopier) -> None:
    if not path.lower().endswith(".tdz"):
        _write_directory(arranged, path, copier)
        return
    _write_directory(arranged, f"{path}.tree", copier)
    with open(path, "xb") as target, zipfile.ZipFile(target, "w") as archive:
        for folder, _, names in os.walk(f"{path}.tree"):
            for name in sorted(names, key=lambda name: name != META):
                info = zipfile.ZipInfo(os.path.relpath(f"{folder}/{name}", f"{path}.tree"))
                # An extra field pads the header (30 bytes, the name, and 20 for zip64), so that the data is aligned.
                padding = -(target.tell() + 30 + len(info.filename.encode()) + 4 + 20) % 64
                info.extra = struct.pack("<HH", 0x4246, padding) + bytes(padding)
                with open(f"{folder}/{name}", "rb") as source, archive.open(info, "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member, STEP)
                removal.remove_file(f"{folder}/{name}")


def _write_directory(arranged: Arrangement, path: str, copier: EntryCopier) -> None:
    schema = arranged.schema
    levels: dict[Key, dict[str, Any]] = {key: {} for key in ((), *schema.groups)}

    def place(key: Key) -> str:
        return "/".join([path, *map(escaped, key)])

    for key in levels:
        os.mkdir(place(key))
    for key, leaf in arranged.leaves.items():
        for depth in range(1, len(key)):
            levels[key[: depth - 1]][key[depth - 1]] = {"type": "TensorDict"}
        levels[key[:-1]][key[-1]] = _write_leaf(leaf, place(key), copier)
    for key in schema.groups:
        levels[key[:-1]][key[-1]] = {"type": "TensorDict"}
    if schema.attrs or any(schema.groups.values()) or notes.has_extras(schema):
        levels[()][_NOTE] = notes.write_note(schema)
    for key, meta in levels.items():
        with open(f"{place(key)}/{META}", "x", encoding="ascii") as file:
            json.dump({**meta, "shape": schema.batch_size or (), "device": "cpu", "_type": _TENSORDICT}, file)


def _write_leaf(leaf: Dense | Varying, stem: str, copier: EntryCopier) -> dict[str, Any]:
    """Write its files, and return its entry in `meta.json`."""
    if isinstance(leaf, Dense):
        if leaf.nbytes:
            with system.File(f"{stem}.memmap", os.O_RDWR | os.O_CREAT | os.O_EXCL) as file:
                copier.write(leaf, file, 0)
        return {"device": "cpu", "shape": leaf.shape, "dtype": f"torch.{leaf.dtype}", "is_nested": False}
    field = leaf.field
    if field.text:
        os.mkdir(stem)
        with open(f"{stem}/{META}", "x", encoding="ascii") as meta:
            return {"type": _write_texts(json_as_text(leaf), meta, copier)}
    with open(f"{stem}.memmap", "xb") as values, open(f"{stem}.shape.memmap", "xb") as table:
        for block in copier.blocks(leaf):
            shapes = np.tile(np.array([size or 0 for size in field.shape], INT64), (len(block), 1))
            shapes[:, list(field.varying_dims)] = block.sizes
            values.write(as_bytes(block.values).data)
            table.write(shapes.tobytes())
    shape = [*leaf.lead, len(field.shape)]
    return {"device": "cpu", "shape": shape, "dtype": f"torch.{field.dtype}", "is_nested": True}


def _write_texts(leaf: Varying, meta: IO[str], copier: EntryCopier) -> str:
    """Write nested lists of strings an item at a time, and return the name of the class that loads them."""
    kind = "NonTensorStack" if leaf.lead else "NonTensorData"
    own = '"stack_dim": 0, "device": null' if leaf.lead else '"_metadata": null, "_is_non_tensor": true'
    meta.write(f'{{"_type": "<class \'tensordict.tensorclass.{kind}\'>", {own}, "data": {"[" * len(leaf.lead)}')
    spans = [math.prod(leaf.lead[dim:]) for dim in range(1, len(leaf.lead))]
    for at, item in enumerate(item for block in copier.blocks(leaf) for item in items_of(block)):
        if at:
            ended = sum(at % span == 0 for span in spans)
            meta.write(f"{']' * ended}, {'[' * ended}")
        meta.write(json.dumps(item))
    meta.write(f"{']' * len(leaf.lead)}}}")
    return kind
