"""Which codec each leaf of a converted store gets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from memmapdict.formats.arrangement import Arrangement, Part
from memmapdict.formats.encoded_images import holds_files, image_fields
from memmapdict.schema import CodecLike, Field, Key, Schema, codec_for, with_codecs
from memmapdict.schema.codec import Codec
from memmapdict.schema.keys import as_key, is_key


def with_own_codecs(arranged: Arrangement) -> Arrangement:
    """With the codecs that its leaves have in the store that they come from."""
    fields = arranged.schema.fields
    own = {key: replace(fields[key], codec=leaf.codec) for key, leaf in arranged.leaves.items() if leaf.codec}
    return arranged._replace(schema=_with_fields(arranged.schema, own))


def chosen_schema(schema: Schema, codec: CodecLike, parts: Iterable[Part], episodic: bool) -> Schema:
    """The source's schema with `convert`'s `codec`. `parts` is read only for the headers of images."""
    if codec is None:
        return schema
    if isinstance(codec, Mapping):  # the empty key has the codec for all the others
        for_all, by_key = codec.get(()), _spelt_out(codec, schema, episodic)
    else:
        for_all, by_key = codec, {}
    named = set(map(as_key, filter(is_key, by_key)))

    def asked_for(key: Key) -> Codec | None:
        is_covered = for_all is None or any(key[: len(name)] == name for name in named)
        return codec_for(by_key if is_covered else for_all, key)

    wanted = {key: asked_for(key) for key, field in schema.fields.items() if holds_files(field)}
    found = image_fields({key: one for key, one in wanted.items() if one and one.for_images}, named, parts)
    images = {key: replace(field, doc=schema.fields[key].doc) for key, field in found.items()}
    return with_codecs(with_codecs(_with_fields(schema, images), for_all), by_key)


def _with_fields(schema: Schema, fields: Mapping[Key, Field]) -> Schema:
    return Schema._of({**schema.fields, **fields}, schema.groups, schema.batch_size, schema.attrs) if fields else schema


def _spelt_out(codec: Mapping[Any, Any], schema: Schema, episodic: bool) -> dict[Any, Any]:
    """With keys for paths such as "a/b". Among steps, what is said of `obs` goes for `next_obs` too."""
    known = {*schema.fields, *schema.groups}
    paths = {"/".join(key): key for key in sorted(known, key=len, reverse=True) if len(key) > 1}
    spelt: dict[Any, Any] = {}
    for name, one in codec.items():
        if isinstance(name, str) and (name,) not in known:
            spelt[paths.get(name.strip("/"), name.strip("/"))] = one
        elif name != ():
            spelt[name] = one
    named = {as_key(name): one for name, one in spelt.items() if is_key(name)}
    for (top, *rest), one in named.items() if episodic else ():
        if (following := (f"next_{top}", *rest)) in known and all(key[0] != following[0] for key in named):
            spelt[following] = one
    return spelt
