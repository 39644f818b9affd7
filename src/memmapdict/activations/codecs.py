"""The `codec=` of a recording, whose keys may be patterns."""

from __future__ import annotations

from collections.abc import Mapping

from memmapdict.activations.module_names import is_under
from memmapdict.container.new_fields import require_extras
from memmapdict.schema import CodecLike, Field, Key, Schema, codecs_by_key, with_codecs


class Codecs:
    """Checks at once all that it can: the keys are known only at the first pass, and the store is made after it."""

    def __init__(self, codec: CodecLike) -> None:
        require_extras(codec)
        self._codec = codec

    def put_on(self, fields: Mapping[Key, Field]) -> Mapping[Key, Field]:
        """A name wins over a pattern that matches it, and a later pattern over an earlier one."""
        schema, chosen = Schema._of(fields), codecs_by_key(self._codec, fields)
        if () in chosen:
            return with_codecs(schema, chosen[()] or "none").fields
        matched: dict[Key, CodecLike] = {}
        named: dict[Key, CodecLike] = {}
        for pattern, choice in chosen.items():
            found = {key[: len(pattern)] for key in fields if is_under(key, pattern)}
            if found and pattern not in found:
                matched |= dict.fromkeys(found, choice)
            else:
                named[pattern] = choice
        return with_codecs(schema, matched | named).fields
