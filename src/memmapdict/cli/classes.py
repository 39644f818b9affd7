"""The names that the numbers in a leaf stand for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from memmapdict.cli.arguments import spelt
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.meaning import classes_of

Names = dict[Key, Sequence[Any]]
_OF_CLASSES = re.compile(r"label|target|class|categor|name|mask|seg|annotation$|(^|/)(y|cls)$", re.IGNORECASE)


def class_names(schema: Schema, label: Key | None = None) -> Names:
    """For each leaf that has them. `attrs["classes"]` does not say whose it is, and is given to one leaf.

    That is `label` if it is one integer a row and has none of its own. Else it is the leaf with the fewest dims that is
    named as classes are.
    """
    attrs = schema.attrs
    integers = {key: field for key, field in schema.fields.items() if is_integer(field)}
    names: Names = {key: own for key in integers if (own := classes_of(attrs, key)) is not None}
    if isinstance(shared := attrs.get("classes"), list):
        likely = [key for key in integers if _OF_CLASSES.search(spelt(key)) and "attention" not in spelt(key)]
        if label in integers and label not in names and not integers[label].shape:
            likely = [label]
        if likely:
            names.setdefault(min(likely, key=lambda key: len(integers[key].shape)), shared)
    return names


def is_integer(field: Field) -> bool:
    return not field.text and field.numpy.kind in "iu"


def name_of(number: int, names: Sequence[Any]) -> str | None:
    return str(names[number])[:200] if 0 <= number < len(names) else None


def numbered(number: int, names: Sequence[Any]) -> str:
    """Such as `3: cat`."""
    return str(number) if (name := name_of(number, names)) is None else f"{number}: {name}"


def listed(numbers: Sequence[int], names: Sequence[Any]) -> str:
    """Such as `cat, cat, -1`."""
    return ", ".join(name_of(number, names) or str(number) for number in numbers)
