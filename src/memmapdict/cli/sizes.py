"""How large the leaves are, raw and as they are stored, in a time that does not grow with the store."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from memmapdict.batch.leaves import leaves_of
from memmapdict.container.display import human_bytes
from memmapdict.container.leaf_bytes import nbytes_of, stored_nbytes_of
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.engine.storage import storage_of
from memmapdict.remote.store import AnyStore
from memmapdict.schema import Key
from memmapdict.schema.codec import RAW, Codec

#: The size of a variable or compressed leaf takes a pass over its rows' entries. This many are spent on each kind.
_MOST_ENTRIES = 1 << 21
#: Past that, compressed leaves are judged by so many evenly spaced runs of so many rows.
_RUNS, _RUN_ROWS = 256, 128


class Size(NamedTuple):
    """A size is None if it was not measured."""

    raw: int | None
    stored: int | None
    #: Those of the stores that hold the leaf, with None for no codec. Empty if none of them has one.
    codecs: tuple[Codec | None, ...] = ()
    estimated: bool = False
    #: The leaf whose files it reads, if that one is counted too.
    tied_to: Key | None = None

    @property
    def ratio(self) -> float | None:
        return self.raw / self.stored if self.raw and self.stored else None

    def stored_text(self) -> str:
        return f"{'about ' * self.estimated}{human_bytes(self.stored or 0)} stored"

    def ratio_text(self) -> str:
        return f"{self.ratio:.1f}x" if self.ratio else ""


def sizes_of(store: MemmapDict) -> dict[Key, Size]:
    try:
        return _measured(store, False)
    except IndexError:  # a writer has evicted the oldest rows of a ring meanwhile
        return _measured(store, True)


def _measured(store: MemmapDict, newest_only: bool) -> dict[Key, Size]:
    fields, leaves, rows = store.schema.fields, leaves_of(store)[0], math.prod(store.batch_size)
    codecs = _codecs_of(store)
    variable = [key for key, field in fields.items() if field.varying_dims and key not in codecs]
    skipped = set(variable if newest_only or rows * len(variable) > _MOST_ENTRIES else ())
    sample, count = leaves, rows
    if newest_only:
        count = min((rows + 1) // 2, _RUNS * _RUN_ROWS)
        sample = leaves_of(store.flatten()[rows - count :])[0]
    elif rows * len(codecs) > _MOST_ENTRIES and rows > _RUNS * _RUN_ROWS:
        starts = np.linspace(0, rows - _RUN_ROWS, _RUNS, dtype=np.int64)
        numbers = np.add.outer(starts, np.arange(_RUN_ROWS)).ravel()
        sample, count = leaves_of(store.flatten().subset(numbers))[0], len(numbers)
    sizes = {}
    for key, field in fields.items():
        if key in codecs:
            raw, stored = (measure(sample[key]) * rows // max(count, 1) for measure in (nbytes_of, stored_nbytes_of))
            entries = rows * 8 * math.prod(storage_of(field).slot_shape) if field.codec else 0
            sizes[key] = Size(raw, stored + entries, codecs[key], count < rows)
        else:
            size = None if key in skipped else nbytes_of(leaves[key])
            sizes[key] = Size(size, size)
    for key, owner in _ties_of(store):
        if key in sizes and owner in sizes:
            sizes[key] = Size(sizes[key].raw, 0, sizes[key].codecs, tied_to=owner)
    return sizes


def total_of(sizes: dict[Key, Size]) -> Size:
    """Of those that were measured."""
    raw, stored, codecs, estimated, _ = zip(*sizes.values(), Size(0, 0), strict=True)
    return Size(sum(filter(None, raw)), sum(filter(None, stored)), max(codecs, key=len), any(estimated))


def total_text(sizes: dict[Key, Size]) -> str:
    total, is_partial = total_of(sizes), any(size.raw is None for size in sizes.values())
    raw = "over " * is_partial + human_bytes(total.raw or 0)
    if not (total.codecs or total.stored != total.raw) or not total.ratio:
        return raw
    return f"{raw}, {total.stored_text()} ({total.ratio_text()})"


def _ties_of(store: MemmapDict) -> set[tuple[Key, Key]]:
    """Those that all the stores have."""
    return set.intersection(
        *(set(table.identity.tied if isinstance(table, AnyStore) else ()) for table in tables_of(store))
    )


def _codecs_of(store: MemmapDict) -> dict[Key, tuple[Codec | None, ...]]:
    """Of the leaves that are compressed in any of the stores."""
    found: dict[Key, dict[Codec | None, None]] = {key: {} for key in store.schema.fields}
    for fields in {id(table.schema.fields): table.schema.fields for table in tables_of(store)}.values():
        for key in found.keys() & fields.keys():
            found[key][None if fields[key].codec == RAW else fields[key].codec] = None
    return {key: tuple(codecs) for key, codecs in found.items() if any(codecs)}
