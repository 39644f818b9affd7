"""`.npz`: a zip of `.npy` files."""

from __future__ import annotations

import zipfile
from typing import IO

import numpy as np

from memmapdict.batch.numpy_backend import items_of
from memmapdict.disk.npy import descr_of
from memmapdict.errors import SchemaError
from memmapdict.formats import notes, npy
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.blobs import STEP, Archive
from memmapdict.formats.derived_entries import json_as_text
from memmapdict.formats.entries import Contents, Dense, Refused, Varying
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.schema import Key
from memmapdict.schema.dtypes import EXTENDED
from memmapdict.schema.keys import show

#: The note is the archive's comment, which NumPy does not list. One that is too long for that is this member.
_NOTE_MEMBER = f"{notes.NAME}.yaml"
_MOST_COMMENT_BYTES = 65535


def read(contents: Contents) -> None:
    archive = Archive(contents.files[0], contents.closing, checked=True)
    note = archive.zip.comment if archive.zip.comment.startswith(b"format: memmapdict") else None
    for name in archive.members:
        if name == _NOTE_MEMBER:
            note = archive.read(name)
        elif name.endswith(".npy"):
            npy.add_file(contents, (name.removesuffix(".npy"),), archive.blob(name))
        else:
            contents.add((name,), Refused("is not a .npy file"))
    notes.apply_note(contents, note and note.decode(), "/")


def check(arranged: Arrangement) -> dict[Key, str]:
    """The leaves that this format cannot hold, and why."""
    _, refused = notes.flat_names(arranged.schema, "/")
    for key, field in arranged.schema.fields.items():
        if field.varying_dims and not field.text:
            refused[key] = "varies in size"
        elif field.dtype in EXTENDED:
            refused[key] = f"is {field.dtype}"
        elif any("\0" in name for name in key) or len("/".join(key).encode()) > 65000:
            refused[key] = "has a name that a zip cannot hold"
    return refused


def write(arranged: Arrangement, path: str, copier: EntryCopier) -> None:
    names, _ = notes.flat_names(arranged.schema, "/")
    with zipfile.ZipFile(path, "x") as archive:
        for key, leaf in arranged.leaves.items():
            with archive.open(zipfile.ZipInfo(f"{names[key]}.npy"), "w", force_zip64=True) as member:
                if isinstance(leaf, Dense):
                    _write_header(member, descr_of(leaf.dtype), leaf.shape)
                    for piece in copier.stream(leaf):
                        member.write(piece.data)
                else:
                    _write_texts(member, key, json_as_text(leaf), copier)
        note = (notes.write_note(arranged.schema) or "").encode()
        if len(note) <= _MOST_COMMENT_BYTES and b"PK\x05\x06" not in note:
            archive.comment = note
        else:
            archive.writestr(_NOTE_MEMBER, note)


def _write_header(member: IO[bytes], descr: str, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(member, {"descr": descr, "fortran_order": False, "shape": shape})


def _write_texts(member: IO[bytes], key: Key, leaf: Varying, copier: EntryCopier) -> None:
    """As NumPy holds text: every row padded with zeros to the longest."""
    width = 1
    for block in copier.blocks(leaf, counted=False):
        items = items_of(block)
        if any(item[-1:] in ("\0", b"\0") for item in items):
            raise SchemaError(f".npz cannot hold {show(key)}: a row ends in a zero byte, which NumPy would drop")
        width = max(width, *map(len, items), 1)
    dtype = np.dtype(f"{'<U' if leaf.field.dtype == 'str' else 'S'}{width}")
    _write_header(member, dtype.str, leaf.lead)
    step = max(STEP // dtype.itemsize, 1)
    for block in copier.blocks(leaf):
        items = items_of(block)
        for start in range(0, len(items), step):
            member.write(np.array(items[start : start + step], dtype).tobytes())
