"""JPEG and PNG files among a source's entries, on their way into a leaf with an image codec as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from memmapdict.batch.encoded import Encoded
from memmapdict.compression import images, pixels
from memmapdict.compression.image_headers import BadImage
from memmapdict.errors import SchemaError
from memmapdict.formats.arrangement import Part
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import Dense, Varying
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key
from memmapdict.schema.codec import Codec
from memmapdict.schema.keys import show
from memmapdict.tables.image_survey import ImageSurvey

_JPEG_END = b"\xff\xd9"


def holds_files(field: Field) -> bool:
    """Whether each row is a run of bytes, and so could be a file."""
    return field.dtype == "bytes" or (field.dtype == "uint8" and len(field.shape) == 1)


def unpadded(path: str, padded: Dense) -> Varying:
    """JPEGs that lie along the last dim, without the zeros that make them equally long."""
    *lead, length = padded.shape
    whole = replace(padded, unit=(*[1] * len(lead), length), order=())

    def items(_: Scratch) -> Iterator[Array]:
        for _box, block in EntryCopier(path, None).tiles(whole):
            for row in block.reshape(-1, length):
                data = row.tobytes().rstrip(b"\0")
                yield np.frombuffer(data, np.uint8) if data.endswith(_JPEG_END) else row

    return of_items(tuple(lead), Field("uint8", (None,)), items, padded.nbytes)


def files_for(path: str, leaf: Dense | Varying, own: Field, field: Field) -> Varying | None:
    """The files that `field` takes as they are, from a leaf whose rows are `own`. None if it is to be encoded."""
    if not field.codec or not field.codec.for_images:
        return None
    if holds_files(own):
        return _as_files(path, leaf)
    is_original = leaf.codec is None or (leaf.files and leaf.files.original)
    return leaf.files if is_original or pixels.keeps_files(field.codec, leaf.codec or field.codec) else None


def packed_files(copier: EntryCopier, key: Key, field: Field, files: Varying) -> Iterator[Encoded]:
    """Each is checked against the field. A row of no bytes is empty, or black if the shape is fixed."""
    blank, first = np.broadcast_to(np.zeros((), field.numpy), [size or 0 for size in field.shape]), 0
    for block in copier.blocks(files, counted=False):
        try:
            rows = images.pack(field, [row.data if row.size else blank for row in block.rows()])
        except BadImage as error:
            raise _misfit(copier.source, key, first + error.row, error) from None
        yield Encoded.of(field, *rows)
        first += len(block)


def image_fields(wanted: Mapping[Key, Codec], named: Container[Key], parts: Iterable[Part]) -> dict[Key, Field]:
    """The fields that hold these leaves' pictures, from a pass over all their headers.

    A leaf that starts with something else is left out, unless it is `named`.
    """
    surveys = {key: ImageSurvey() for key in wanted}
    for contents, arranged in parts if surveys else ():
        for key, survey in list(surveys.items()):
            blocks = EntryCopier(contents.path, None).blocks(_as_files(contents.path, arranged.leaves[key]))
            with contextlib.closing(blocks):
                for number, row in enumerate(row for block in blocks for row in block.rows()):
                    try:
                        survey.add(row.data)
                    except BadImage as error:
                        if survey.examples or key in named:
                            raise _misfit(contents.path, key, number, error) from None
                        del surveys[key]
                        break
        if not surveys:
            break
    return {key: survey.field(key, wanted[key]) for key, survey in surveys.items() if survey.examples}


def _as_files(path: str, leaf: Dense | Varying) -> Varying:
    return unpadded(path, leaf) if isinstance(leaf, Dense) else leaf


def _misfit(path: str, key: Key, row: int, error: BadImage) -> SchemaError:
    return SchemaError(error.problem, place=f"{path}: {show(key)}, row {row:,}", advice=error.advice)
