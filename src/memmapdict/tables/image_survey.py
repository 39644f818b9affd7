"""The field that holds the pictures of many JPEG and PNG files, from their headers."""

from __future__ import annotations

from typing import Any

from memmapdict.batch.image_files import image_stand_in
from memmapdict.compression.image_headers import Bytes, Header, read_header
from memmapdict.schema import Field, Key
from memmapdict.schema.codec import Codec
from memmapdict.schema.infer import describe


class ImageSurvey:
    """A few of a leaf's files, which differ in every way that all of them do."""

    def __init__(self) -> None:
        self.examples: dict[Any, bytes] = {}
        #: In all the files.
        self.pixels = 0
        self._first: Header | None = None
        self._has_empty = False

    def add(self, data: Bytes) -> None:
        if not data:
            self._has_empty = True
            return
        header = read_header(data)
        self.pixels += header.height * header.width
        first = self._first = self._first or header
        kind = (header.codec, header.mode, header.bits, (header.height, header.width) == (first.height, first.width))
        if kind not in self.examples:
            self.examples[kind] = bytes(data)

    def field(self, key: Key, codec: Codec) -> Field:
        field, _ = describe(image_stand_in(key, list(self.examples.values()), 1), 1)
        return Field(field.dtype, (None, None, *field.shape[2:]) if self._has_empty else field.shape, codec=codec)
