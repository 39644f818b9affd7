"""Fields that were inferred from the first rows, and turn out too narrow for later ones."""

from __future__ import annotations

from collections.abc import Iterator

from memmapdict.batch.ragged import Column
from memmapdict.batch.values import value_for
from memmapdict.container.view import View
from memmapdict.schema import Field, Key


def rows_as(store: View, key: Key, field: Field) -> Iterator[Column]:
    """The rows of a leaf as those of a wider field, in bounded memory. An image keeps its file."""
    if field._has_image_codec and store.schema.fields[key]._has_image_codec:
        yield from value_for(key, field, store.encoded(key), store.batch_size).stream()
        return
    for block in store.select(key).blocks():
        yield from value_for(key, field, block[key], block.batch_size).stream()
