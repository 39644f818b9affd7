"""One list of classes for a column whose parts each have a dictionary of their own."""

from __future__ import annotations

from typing import Any

import numpy as np

from memmapdict.kernels.types import INT64, Array
from memmapdict.tables.arrow_types import describe_type
from memmapdict.tables.json_rows import to_json
from memmapdict.tables.library import pa

#: With more, a dictionary is only a way to save space, and its values are stored. Attrs are read at every `open`.
MOST_CLASSES = 1 << 15


class Categories:
    """The classes are in the order in which the dictionaries bring them."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        #: By their `repr`, since some are dicts.
        self._classes: dict[str, Any] = {}
        #: The order of each dictionary, if that means something.
        self._orders: set[tuple[str, ...]] = set()
        self._codes: dict[str, int] = {}
        self._last: Any = None
        self._recoded = np.empty(0, INT64)

    def add(self, array: Any) -> bool:
        """Returns whether there are still few enough."""
        if len(array.dictionary) > MOST_CLASSES:
            return False
        if found := self._changed(array):
            self._classes.update(found)
            self._orders.update([tuple(name for name, _ in found)] * self._kind.ordered)
        return len(self._classes) <= MOST_CLASSES

    def settle(self) -> tuple[str, dict[str, Any]]:
        """After the last `add`: the dtype of the codes, and their meaning."""
        longest = max([(), *self._orders], key=len)
        order = {name: code for code, name in enumerate(longest)}
        places = ([order.get(name, -1) for name in other] for other in self._orders)
        ordered = self._kind.ordered and all(-1 not in own and own == sorted(own) for own in places)
        self._codes = order if ordered else {name: code for code, name in enumerate(self._classes)}
        self._last = None
        meaning: dict[str, Any] = {"type": "category", "classes": [self._classes[name] for name in self._codes]}
        meaning |= {"ordered": True} if ordered else {}
        if not pa.types.is_string(self._kind.value_type):
            meaning["of"] = describe_type(self._kind.value_type, (), {})
        bits = max(self._kind.index_type.bit_width, np.min_scalar_type(-len(self._codes)).itemsize * 8)
        return f"int{bits}", meaning

    def codes(self, array: Any) -> Array:
        """Of an array that has no nulls."""
        if (found := self._changed(array)) is not None:
            self._recoded = np.array([self._codes[name] for name, _ in found], INT64)
        return np.asarray(self._recoded[array.indices.to_numpy()])

    def _changed(self, array: Any) -> list[tuple[str, Any]] | None:
        """The array's classes, unless they are those of the last."""
        if self._last is not None and self._last.equals(array.dictionary):
            return None
        self._last = array.dictionary
        return [(repr(value), value) for value in to_json(array.dictionary, self._kind.value_type)]
