"""Adding leaves to a store, from values whose fields are inferred."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.batch.casts import to_numpy
from memmapdict.batch.leaves import with_dtype
from memmapdict.batch.values import value_for
from memmapdict.container.new_fields import with_own_codecs
from memmapdict.disk import changes
from memmapdict.disk.store import Store
from memmapdict.errors import BatchDimsError, SchemaError, reworded
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import show


def add_leaves(store: Store, given: Mapping[Key, Any], groups: list[Key]) -> None:
    """Add leaves, each with a value for every row or a scalar, and empty groups."""
    batch = store.rows.shape
    fields = {}
    given = {key: with_dtype(key, value) for key, value in given.items()}
    for key, value in given.items():
        if isinstance(value, str | bytes | int | float | complex) or getattr(value, "ndim", None) == 0:
            fields[key] = Schema.infer({key: value}, 0).fields[key]
            continue
        if not hasattr(value, "dtype") and hasattr(value, "__array__"):
            value = to_numpy(value, key)
        try:
            schema = Schema.infer({key: value}, len(batch))
        except BatchDimsError as error:
            raise reworded(error, advice=f"A new leaf must start with the store's batch size, {list(batch)}.") from None
        if (schema.batch_size or ()) != batch:
            raise SchemaError(
                f"{show(key)}: a new leaf must start with the store's batch size, {list(batch)}, and this starts with "
                f"{list(schema.batch_size or ())}"
            )
        fields[key] = schema.fields[key]
    fields = dict(with_own_codecs(Schema._of(fields), given).fields)
    contents = {key: value_for(key, field, given[key], batch).stream() for key, field in fields.items()}
    changes.add_leaves(store, fields, dict.fromkeys(groups), contents, batch[0] if batch else 1)
