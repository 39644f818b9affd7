"""Which rows an export makes null. A mask is a leaf like any other, so writing a value leaves it as it was."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from memmapdict.errors import warn
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import show
from memmapdict.schema.meaning import IS_NULL


def fill_of(field: Field, meaning: Mapping[str, Any]) -> int:
    """What stands under a null, unless the leaf has floats."""
    return -1 if field.numpy.kind == "i" and ("classes" in meaning or meaning.get("null") == -1) else 0


def are_blank(values: Array, fill: int, dims: int = 1) -> Array:
    """Whether each row holds only what stands under a null. The first `dims` dims are those of the rows."""
    blank: Array = values != values
    if values.dtype.kind != "f":
        blank |= values == fill
    return blank.all(axis=tuple(range(dims, values.ndim)))  # type: ignore[return-value]


def warn_of_overwritten(keys: Iterable[Key]) -> None:
    if names := ", ".join(map(show, keys)):
        warn(
            f"some rows that are marked as null in {names} hold values, and those are exported. After writing over a "
            f"null, set its flag under {IS_NULL!r} to False."
        )
