"""The codecs that new leaves get from their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.batch.values import Stored
from memmapdict.compression.coders import coder_of
from memmapdict.schema import CodecLike, Field, Key, Schema, codecs_by_key, with_codecs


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
