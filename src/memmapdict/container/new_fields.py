"""What `codec=` means for leaves whose fields are yet to be inferred from their values."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from memmapdict.batch.image_files import has_files, image_stand_in, is_picture, join_image_dicts, listed, naming
from memmapdict.batch.stored import Stored
from memmapdict.compression.coders import coder_of
from memmapdict.compression.image_headers import BadImage, codec_of
from memmapdict.schema import CodecLike, Field, Key, Schema, codec_for, codecs_by_key, with_codecs
from memmapdict.schema.codec import Codec
from memmapdict.schema.codec_choice import check_named
from memmapdict.schema.infer import describe
from memmapdict.schema.limits import MAX_DIMS
from memmapdict.tables.image_survey import ImageSurvey

#: That of a leaf of files, until `codec=` gives it another. It holds JPEG files too, and later writes to it are exact.
_FOR_FILES = Codec("png")


def require_extras(codec: CodecLike) -> None:
    """Raise for a `codec=` argument that is misspelt or not installed, before there are fields to try it on."""
    for choice in filter(None, codecs_by_key(codec).values()):
        coder_of(choice.name).require(Field("uint8", (None, None, 3), codec=choice))


def with_own_codecs(schema: Schema, values: Mapping[Key, Any]) -> Schema:
    """A leaf that is copied from a store keeps its codec, if its rows stay what they are."""
    own = {
        key: value._field.codec
        for key, value in values.items()
        if isinstance(value, Stored) and value._field.codec and value._field.shape == schema.fields[key].shape
    }
    return with_codecs(schema, own or None)


class ImageKeys:
    """Tells which values are image files, by the `codec=` argument or by a schema that has its codecs already."""

    def __init__(self, codec: CodecLike, schema: Schema | None = None) -> None:
        if schema is not None:
            codec = {key: field.codec for key, field in schema.fields.items() if field._has_image_codec}
        self._chosen = codecs_by_key(codec)
        self._codec = codec if any(choice and choice.for_images for choice in self._chosen.values()) else None
        self._unchecked = schema is None
        self._wanted: dict[Key, bool] = {}

    @property
    def asked(self) -> bool:
        """Whether an image codec is asked for any key."""
        return self._codec is not None

    def __call__(self, key: Key) -> bool:
        """Whether an image codec is asked for this key, by name or among others."""
        if key not in self._wanted:
            self._wanted[key] = (choice := codec_for(self._codec, key)) is not None and choice.for_images
        return self._wanted[key]

    def are_files(self, key: Key, value: Any) -> bool:
        """A codec for many leaves passes over captions, and over bytes that start as no image does."""
        if not self(key) or (isinstance(value, Stored) and value._field.dtype != "bytes"):
            return False
        named = key in self._chosen and (isinstance(value, Stored) or has_files(value, MAX_DIMS))
        return named or _starts_with_image(value)

    def whole(self, leaves: dict[Key, Any]) -> dict[Key, Any]:
        """Flat leaves, with Hugging Face's `{"bytes": ..., "path": ...}` as one value where it is an image."""
        if self._codec is None:
            return leaves
        if self._unchecked:  # or a slip in a key would be reported as a file that cannot be stored
            check_named(self._chosen, {key[: depth + 1]: None for key in leaves for depth in range(len(key))})
            self._unchecked = False
        return join_image_dicts(
            leaves, lambda key: self(key) and (key in self._chosen or _starts_with_image(leaves.get((*key, "bytes"))))
        )


def field_of_files(key: Key, value: Any, batch_dims: int) -> tuple[Field, tuple[int, ...]]:
    """As `describe`, for image files. Only their headers are looked at."""
    if isinstance(value, Stored):
        survey = ImageSurvey()
        for row, data in enumerate(bytes(data) for block in value._ragged_blocks() for data in block.rows()):
            with naming(key, f"row {row}", data):
                codec_of(data)  # which refuses an empty row
                survey.add(data)
        return survey.field(key, _FOR_FILES), value.shape  # type: ignore[return-value]
    field, batch = describe(image_stand_in(key, value, batch_dims), batch_dims)
    return Field(field.dtype, field.shape, codec=_FOR_FILES), batch


def _starts_with_image(value: Any) -> bool:
    while isinstance(value := listed(value), list | tuple) or (isinstance(value, Stored) and value.shape):
        if not len(value):  # type: ignore[arg-type]
            return False
        value = value[0]  # type: ignore[index]
    data = value.get("bytes") if isinstance(value, Mapping) else value
    if not isinstance(data, bytes | bytearray):
        return isinstance(value, os.PathLike) or is_picture(value)
    try:
        return bool(codec_of(bytes(data[:16])))
    except BadImage:
        return False
