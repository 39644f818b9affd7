"""The `codec=` argument of the writers: which leaves it gives which codec."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from memmapdict.errors import SchemaError, inside
from memmapdict.schema.codec import OPTIONS, RAW, Codec, as_codec
from memmapdict.schema.field import Field
from memmapdict.schema.image_layout import image_layout
from memmapdict.schema.keys import Key, as_key, is_key, show, suggestion
from memmapdict.schema.limits import MAX_DEPTH
from memmapdict.schema.nodes import brief
from memmapdict.schema.schema import Schema
from memmapdict.schema.spec import check_codec

#: One codec, or a dict of them by key or group.
CodecLike = str | Codec | Mapping[Any, Any] | None
#: An entry and a frame's header add 33 bytes to a row, so a row has to be several times that to come out smaller.
_LEAST_BYTES = 128
#: An array with a shorter side is more likely a table than a picture.
_LEAST_SIDE = 8
_WORDS = {"name"}.union(*OPTIONS.values())
#: What can be the value of an option, and cannot be a codec.
_SETTING = re.compile(r"-?[0-9.]+|true|false", re.IGNORECASE)


def with_codecs(schema: Schema, codec: CodecLike) -> Schema:
    """The schema with the codecs of a `codec=` argument. Leaves that it says nothing of keep theirs.

    A leaf that is named gets its codec, or is an error. One codec for a group, or for all, goes on the leaves that it
    suits, and the most specific wins.
    """
    if codec is None:
        return schema
    known = {**schema.fields, **schema.groups}.keys()
    chosen = _by_key(codec, (), known)
    check_named(chosen, known)
    fields = dict(schema.fields)
    unused = {place: choice for place, choice in chosen.items() if choice and choice.for_images}
    for key, field in schema.fields.items():
        for place in _places(key, chosen):
            choice = chosen[place]
            if place == key or choice is None or _suits(choice, field):
                fields[key] = dataclasses.replace(field, codec=choice)
            if fields[key]._has_image_codec:
                unused.pop(place, None)
        try:
            check_codec(fields[key])
        except SchemaError as error:
            raise inside(_place(key), error) from None
    for place, choice in unused.items():
        kind = "a colour image" if choice.name == "jpeg" else "an image"
        advice = (
            "An image is a uint8 array, or a file as a Path or bytes. "
            f'Name any other leaf that is to have it, as in codec={{"image": "{choice.name}"}}.'
        )
        raise SchemaError(f"no leaf is plainly {kind} for {choice.name}", place=_place(place), advice=advice)
    return schema if fields == schema.fields else Schema._of(fields, schema.groups, schema.batch_size, schema._attrs)


def codec_for(codec: CodecLike, key: Key) -> Codec | None:
    """What a `codec=` argument asks for one leaf, by name or through a group, for a caller that has no schema yet."""
    return nearest_choice(codecs_by_key(codec, {key[:depth] for depth in range(1, len(key) + 1)}), key)


def nearest_choice(chosen: Mapping[Key, Codec | None], key: Key) -> Codec | None:
    """Of what `codecs_by_key` gave, that for the leaf itself or else for the innermost of its groups."""
    return chosen[places[-1]] if (places := _places(key, chosen)) else None


def codecs_by_key(codec: CodecLike, known: Collection[Key] = ()) -> dict[Key, Codec | None]:
    """A `codec=` argument by flat key, whether those keys exist or not. The empty key stands for every leaf."""
    return {} if codec is None else _by_key(codec, (), known)


def check_named(named: Iterable[Key], known: Collection[Key]) -> None:
    for key in named:
        if key and key not in known:
            raise SchemaError(f"there is no key {show(key)}", place="codec", advice=suggestion(key, known))


def _places(key: Key, chosen: Collection[Key]) -> list[Key]:
    """What was said of a leaf, from the least specific on."""
    return [key[:depth] for depth in range(len(key) + 1) if key[:depth] in chosen]


def _place(key: Key) -> str:
    return f"codec for {show(key)}" if key else "codec"


def _by_key(node: object, path: Key, known: Collection[Key]) -> dict[Key, Codec | None]:
    if not isinstance(node, Mapping) or _is_one_codec(node, path, known) or len(path) > MAX_DEPTH:
        try:
            codec = as_codec(node)
        except SchemaError as error:
            raise inside(_place(path), error) from None
        return {path: None if codec == RAW else codec}
    chosen: dict[Key, Codec | None] = {}
    for name, child in node.items():
        if not is_key(name):
            raise SchemaError(f"a key is a string or a tuple of strings, found {brief(name)}", place=_place(path))
        for key, codec in _by_key(child, path + as_key(name), known).items():
            if chosen.setdefault(key, codec) != codec:
                raise SchemaError("it is given twice", place=_place(key))
    return chosen


def _is_one_codec(node: Mapping[Any, Any], path: Key, known: Collection[Key]) -> bool:
    """Whether a mapping is a name and options. `{"name": "zstd"}` is by key only if there is such a key."""
    if any(isinstance(value, numbers.Number | str) and _SETTING.fullmatch(str(value)) for value in node.values()):
        return "name" in node or node.keys() <= _WORDS
    given = {name for name, value in node.items() if value is not None or name not in _WORDS}
    return given == {"name"} and isinstance(node["name"], str) and (*path, "name") not in known


def _suits(codec: Codec, field: Field) -> bool:
    """Whether a codec that was given for many leaves goes on this one."""
    if field.file is not None:
        return False
    if codec.for_images:
        return _is_picture(codec, field)
    if field._has_image_codec:  # zstd would make a photograph many times larger.
        return False
    largest = field.max_shape or field.stored_shape
    return None in largest or math.prod(size or 0 for size in largest) * field._itemsize >= _LEAST_BYTES


def _is_picture(codec: Codec, field: Field) -> bool:
    """A grey one may be a mask or a map of labels, which jpeg would spoil."""
    layout = image_layout(codec.name, field.dtype, field.shape)
    if layout is None or field.dtype != "uint8" or layout.channels not in ((3,) if codec.name == "jpeg" else (1, 3, 4)):
        return False
    return all(size is None or size >= _LEAST_SIDE for dim, size in enumerate(field.shape) if dim != layout.channel_dim)
