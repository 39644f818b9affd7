"""What a pass over a column of arrays finds: the sizes of their dims, and the numbers for their elements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from memmapdict.kernels.types import Array
from memmapdict.schema import Field
from memmapdict.tables.arrays import UNKNOWN, numbers_of
from memmapdict.tables.arrow_types import is_number, meaning_of_type, time_ints
from memmapdict.tables.categories import Categories
from memmapdict.tables.library import pa


class Sizes:
    """The least and the greatest size of each dim."""

    def __init__(self, stated: list[int | None]) -> None:
        self._stated = stated
        self._seen: list[set[int]] = [set() for _ in stated]

    def add(self, shapes: Array) -> None:
        for seen, sizes in zip(self._seen, shapes.T, strict=True):
            if len(known := sizes[sizes != UNKNOWN]):
                seen.update((int(known.min()), int(known.max())))

    def shape(self) -> tuple[int | None, ...]:
        """Lists that are all empty say nothing of those that may be added."""
        return tuple(
            None if len(seen) > 1 else max(seen, default=0) or stated
            for seen, stated in zip(self._seen, self._stated, strict=True)
        )


class Elements:
    """The innermost values of a column, as numbers."""

    def __init__(self, kind: Any, hint: Mapping[str, Any]) -> None:
        self._kind, self._meaning = kind, meaning_of_type(kind)
        self._categories = Categories(kind) if pa.types.is_dictionary(kind) else None
        self.are_numbers = bool(self._categories or self._meaning or is_number(kind))
        if pa.types.is_integer(kind) and hint.keys() & {"classes", "period"}:
            self._meaning = dict(hint)

    def add(self, values: Any) -> bool:
        """Returns whether numbers can stand for these."""
        if self._categories:
            return self._categories.add(values)
        if not pa.types.is_decimal(self._kind) or self._kind.precision <= 15:
            return True
        try:
            return bool(_floats(values).cast(pa.string()).cast(self._kind).equals(values))
        except pa.ArrowInvalid:
            return False

    def settle(self) -> tuple[str, dict[str, Any]]:
        """After the last `add`: the dtype and the meaning of the numbers."""
        if self._categories:
            return self._categories.settle()
        if pa.types.is_decimal(self._kind):
            return "float64", self._meaning
        kind = time_ints(self._kind) if pa.types.is_temporal(self._kind) else self._kind
        return np.dtype(kind.to_pandas_dtype()).name, self._meaning

    def numbers(self, values: Any, field: Field) -> Array:
        if self._categories:
            return self._categories.codes(values).astype(field.numpy)
        return numbers_of(_floats(values) if pa.types.is_decimal(self._kind) else values)


def _floats(decimals: Any) -> Any:
    """The nearest ones, which Arrow's own cast does not always give."""
    return decimals.cast(pa.string()).cast(pa.float64())
