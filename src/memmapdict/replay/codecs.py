"""The `codec=` argument of a buffer. Until the buffer has a schema, it is kept in the settings, as `Choices`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.container.new_fields import require_extras
from memmapdict.errors import SchemaError
from memmapdict.replay import schemas
from memmapdict.replay.schemas import NEXT_OBS, OBS
from memmapdict.schema import CodecLike, Key, Schema, with_codecs
from memmapdict.schema.codec import Codec, as_codec
from memmapdict.schema.codec_choice import codecs_by_key, nearest_choice
from memmapdict.schema.keys import as_key, show

#: By leaf or group. The empty key stands for every leaf.
Choices = Mapping[Key, Codec | None]


def choices_of(codec: CodecLike) -> Choices:
    """Empty if the argument asks for no compression. Raises if it is wrong in any schema, or needs a missing extra."""
    require_extras(codec)
    choices = codecs_by_key(codec)
    return choices if any(choices.values()) else {}


def to_json(choices: Choices) -> list[Any]:
    return [[key, codec and codec.as_dict()] for key, codec in choices.items()]


def from_json(pairs: Any) -> Choices:
    return {() if key == [] else as_key(tuple(key)): as_codec(codec) for key, codec in pairs}


def with_choices(schema: Schema, choices: Choices, steps: bool) -> Schema:
    by_key = {key: codec for key, codec in choices.items() if key}
    return compressed(compressed(schema, choices.get(()), steps), by_key or None, steps)


def wants_image(choices: Choices, steps: bool, key: Key) -> bool:
    """Whether `bytes` or a path under this key is an image's file."""
    key = (OBS, *key[1:]) if steps and key[0] == NEXT_OBS else key
    codec = nearest_choice(choices, key)
    return bool(codec and codec.for_images)


def compressed(stored: Schema, codec: CodecLike, steps: bool) -> Schema:
    """The schema of a ring, with the codecs of the argument. That of `steps` has no `next_obs`, which follows `obs`."""
    if codec is None or not steps:
        return with_codecs(stored, codec)
    return schemas.for_steps(alike_in_next_obs(schemas.with_next_obs(stored), codec))


def alike_in_next_obs(schema: Schema, codec: CodecLike) -> Schema:
    """`with_codecs` for a schema whose `next_obs` is like its `obs`, and is to stay so."""
    fields = dict(with_codecs(schema, codec).fields)
    for key, field in schemas.under(fields, NEXT_OBS).items():
        fields[key] = fields[OBS, *key[1:]]
        if field.codec not in (schema.fields[key].codec, fields[key].codec):
            problem = f"{show(key)} has the codec of {show((OBS, *key[1:]))}, so it cannot be given {field.codec}"
            raise SchemaError(problem, advice="Give the codec for obs alone.")
    return Schema._of(fields, schema.groups, schema.batch_size, schema.attrs)


def check_same(path: str, stored: Schema, wanted: Schema) -> None:
    """Raise unless the argument, which has made `wanted` of `stored`, has changed nothing."""
    for key, field in wanted.fields.items():
        if (found := stored.fields[key].codec) != field.codec:
            raise ValueError(
                f"{path} has codec={found} for {show(key)}, not {field.codec}. Leave codec out, or choose another path."
            )


def check_same_choices(path: str, stored: Choices, given: Choices) -> None:
    def said(choices: Choices) -> str:
        by_key = (f"{codec} for {show(key)}" if key else str(codec) for key, codec in choices.items())
        return ", ".join(by_key) or "None"

    if given != stored:
        raise ValueError(
            f"{path} has codec={said(stored)}, not {said(given)}. Leave codec out; or to change it, remove the buffer, "
            "which has had no rows."
        )
