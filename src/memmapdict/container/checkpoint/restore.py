"""A store's leaves and notes as the data that `save` was given."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict import system
from memmapdict.container.checkpoint import values
from memmapdict.container.checkpoint.kinds import SEQUENCES, as_given
from memmapdict.container.checkpoint.notes import LEAF, LONE, holds_values
from memmapdict.container.checkpoint.values import AT
from memmapdict.container.leaf import Leaf
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.engine.source import Source
from memmapdict.errors import SchemaError, warn
from memmapdict.remote.store import AnyStore
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import nest, show
from memmapdict.schema.structure import Notes, damaged, has_key, parse_notes
from memmapdict.system.paths import is_url
from memmapdict.system.private_map import own_copy
from memmapdict.workers.prefetch import side_by_side


class _ListChanged(SchemaError):
    """The keys of a group are no longer those of the list that it was."""


def restore(store: MemmapDict, backend: str) -> Any:
    """`store` is whole, and has the NumPy backend."""
    source, leaves = store._plan.source, store._lazy_leaves()[0]
    owners = dict(source.identity.tied) if isinstance(source, AnyStore) else {}
    own = {key: leaf for key, leaf in leaves.items() if key not in owners}
    data = dict(zip(own, (side_by_side if is_url(source.path) else map)(_data_of, [*own.values()]), strict=True))
    with _notes_of(source) as notes:
        return _Restorer(source.schema, notes, data, owners, backend).whole()


def check_notes(store: AnyStore) -> None:
    """Raise if `load` would find them damaged. No leaf is read."""
    if store.identity.structure is not None:
        with contextlib.suppress(SchemaError), _notes_of(store) as notes:
            _Restorer(store.schema, notes, dict.fromkeys(store.schema.fields), {}, "numpy").whole()


def warn_of_lost_values(store: MemmapDict) -> None:
    """Before the leaves of a handle are copied."""
    plan = store._plan
    noted = {table.identity.structure: table for table in tables_of(store) if isinstance(table, AnyStore)}
    for table in noted.values():
        with _notes_of(table) as notes:
            lost = {key for key, note in notes.items() if holds_values(note)}
        around = (key[:depth] for key in plan.keys for depth in range(len(plan.prefix), len(key)))
        if lost and (plan.whole or not lost.isdisjoint(around)):
            return warn(
                f"{table.path} is a checkpoint, and this copy has only its leaves, without the lists, keys and plain "
                "values around them. To copy all of it, use md.save(path, md.load(source))."
            )


@contextlib.contextmanager
def _notes_of(source: Source) -> Iterator[Notes]:
    """Whatever goes wrong while they are followed comes of damage to them."""
    path = str(source.path)
    try:
        yield parse_notes(source.identity.structure, path) if isinstance(source, AnyStore) else {}
    except _ListChanged as error:
        raise SchemaError(error.problem, place=path, advice=error.advice) from None
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
        raise damaged(path) from error


def _data_of(leaf: Leaf) -> Any:
    """An array that may be written to, or the rows of a variable leaf."""
    window = None if leaf._field.text else leaf._window()
    if window is not None and window.flags.aligned:
        return own_copy(window) if window.nbytes > system.PAGE else window.copy()
    return leaf.tolist() if leaf._field.varying_dims else np.asarray(leaf)


class _Restorer:
    def __init__(
        self, schema: Schema, notes: Notes, data: Mapping[Key, Any], owners: Mapping[Key, Key], backend: str
    ) -> None:
        self._schema, self._notes, self._data, self._owners, self._backend = schema, notes, data, owners, backend
        self._tree = nest(((key, None) for key in self._schema.fields), self._schema.groups)
        #: The keys that some note has an item for.
        self._placed: set[Key] = set()
        #: By owner and note, so that tied leaves are one object.
        self._made: dict[tuple[Key, str], Any] = {}

    def whole(self) -> Any:
        if (note := self._notes.get((), [""]))[0] != LONE:
            return self._node(())
        found = self._mapping((), ["dict", "data", note[1]])
        return found["data"] if list(found) == ["data"] else found

    def _node(self, key: Key) -> Any:
        if key in self._schema.fields:
            return self._leaf(key)
        note = self._notes.get(key, ["dict"])
        return self._sequence(key, note) if note[0] in SEQUENCES else self._mapping(key, note)

    def _leaf(self, key: Key) -> Any:
        kind, *levels = self._notes.get(key, [LEAF])
        if kind != LEAF:
            raise ValueError(kind)
        owner = self._owners.get(key, key)
        if (name := (owner, str(levels))) not in self._made:
            self._made[name] = as_given(self._data[owner], levels, self._backend)
        return self._made[name]

    def _mapping(self, key: Key, note: list[Any]) -> dict[Any, Any]:
        found, pairs = values.empty_mapping(note)
        places = [self._place(key, item) for _, item in pairs]
        for (name, item), place in zip(pairs, places, strict=True):
            if place is None or has_key(self._schema, place):
                found[name] = values.decode(item) if place is None else self._node(place)
        # A tuple of names stands for groups that were no dicts.
        passed = {place[len(key)] for place in places if place}
        for name in self._unplaced(key):
            item = self._node((*key, name))
            if name not in passed or not isinstance(item, dict) or item:
                found[name] = item
        return found

    def _sequence(self, key: Key, note: list[Any]) -> Any:
        places = [self._place(key, item) for item in note[1:]]
        lost = [place for place in places if place and not has_key(self._schema, place)]
        if odd := lost or [(*key, name) for name in self._unplaced(key)]:
            raise _ListChanged(
                f"{show(key)} was saved as a {note[0]}, and {show(odd[0])} has been {'removed' if lost else 'added'}",
                advice="Its items would not be where they were. Undo that, or read the leaves with md.open.",
            )
        items = zip(note[1:], places, strict=True)
        return SEQUENCES[note[0]](
            [values.decode(item) if place is None else self._node(place) for item, place in items]
        )

    def _place(self, key: Key, item: Any) -> Key | None:
        """The key that an item of a note stands for, if it is no plain value."""
        if not isinstance(item, list) or item[0] != AT:
            return None
        if (place := (*key, item[1], *item[2:])) in self._placed:
            raise ValueError(place)
        self._placed.add(place)
        return place

    def _unplaced(self, key: Key) -> list[str]:
        branch = self._tree
        for name in key:
            branch = branch[name]
        return [name for name in branch if (*key, name) not in self._placed]
