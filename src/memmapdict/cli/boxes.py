"""Which leaf has bounding boxes, which has their classes, and how their four numbers are meant."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from memmapdict.cli.arguments import spelt
from memmapdict.cli.classes import Names, is_integer
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key, Schema
from memmapdict.schema.meaning import meaning_of

#: For each format, the matrix that takes a box to its corners: left, top, right and bottom.
FORMATS = {
    "xyxy": np.eye(4),
    "xywh": np.kron([[1, 1], [0, 1]], np.eye(2)),
    "cxcywh": np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)),
}
_BOXES = re.compile(r"box|xyxy|xywh|cxcywh", re.IGNORECASE)
_RECORDS = re.compile(r"object|annot|instance|detection", re.IGNORECASE)
_CLASSES = re.compile(r"label|class|categor|name|(^|[/_])cls$", re.IGNORECASE)
#: Boxes may reach this far past the edges, as a share of the image, and still speak for their format.
_SLACK = 0.02
#: With no number above this, boxes are fractions of the image.
_LARGEST_FRACTION = 1.5


class Boxes(NamedTuple):
    """Those of one row."""

    #: float64 `[boxes, 4]`.
    numbers: Array
    #: An int or a text for each, or None.
    classes: list[Any]


class BoxKeys(NamedTuple):
    key: Key
    #: The leaf with a class for each box, if there is one. Records have their own.
    classes: Key | None
    names: Sequence[Any]
    format: str = "xyxy"
    guessed: bool = False
    fractions: bool = False

    def __str__(self) -> str:
        units = "fractions" if self.fractions else "pixels"
        return f"{spelt(self.key)} ({'guessed to be ' * self.guessed}{self.format}, in {units})"

    def read(self, row: MemmapDict) -> Boxes:
        """Without the boxes that only pad a row: those that are not finite, or are all 0 or all -1."""
        numbers, classes = _boxes_in(row, self.key)
        if self.classes is not None:
            classes = _classes_in(row, self.classes, len(numbers)) or classes
        real = np.isfinite(numbers).all(axis=1) & (numbers > 0).any(axis=1)
        return Boxes(numbers[real], [classes[at] for at in np.flatnonzero(real)])

    def corners(self, numbers: Array, width: int, height: int) -> Array:
        """As fractions of an image of this size."""
        with np.errstate(all="ignore"):
            return numbers @ FORMATS[self.format] / (1 if self.fractions else np.maximum([width, height] * 2, 1))


def find_boxes(rows: Sequence[MemmapDict], others: Sequence[Key | None]) -> Key | None:
    """The first leaf that is named as boxes are and holds them, judging by these rows. `others` are taken."""
    for key, field in rows[0].schema.fields.items():
        if key in others:
            continue
        if field.dtype == "json":
            try:
                if _search(key, _BOXES, _RECORDS) and any(len(_boxes_in(row, key).numbers) for row in rows):
                    return key
            except ValueError:
                continue
        elif _search(key, _BOXES) and _holds_boxes(field):
            return key
    return None


def box_keys(rows: Sequence[MemmapDict], key: Key, labels: Sequence[Key], names: Names) -> BoxKeys:
    """With the leaf that has a class for each box in these rows: one of the `labels`, or else the nearest."""
    schema = rows[0].schema
    field = schema.fields[key]
    if field.dtype != "json" and not _holds_boxes(field):
        raise ValueError(f"a row of {spelt(key)!r} is {field}, and boxes are [N, 4], [4] or records in a json leaf")
    found = [_boxes_in(row, key) for row in rows]
    if not labels and any(own is not None for boxes in found for own in boxes.classes):
        return BoxKeys(key, None, _names_in_records(meaning_of(schema.attrs, key)))
    likely = [other for other in schema.fields if other != key and (other in names or _CLASSES.search(other[-1]))]
    for other in (*labels, *sorted(likely, key=lambda other: other[:-1] != key[:-1])):
        theirs = schema.fields[other]
        dims = 0 if field.shape == (4,) else 1
        if theirs.dtype == "json" or ((is_integer(theirs) or theirs.dtype == "str") and len(theirs.shape) == dims):
            counts = (len(boxes.numbers) for boxes in found)
            if all(_classes_in(row, other, count) is not None for row, count in zip(rows, counts, strict=True)):
                return BoxKeys(key, other, names.get(other, ()))
    return BoxKeys(key, None, _names_in_records(meaning_of(schema.attrs, key)))


def with_format(keys: BoxKeys, schema: Schema, given: str | None, rows: Sequence[tuple[Array, int, int]]) -> BoxKeys:
    """`rows` has the boxes, the width and the height of some images. A guess is what keeps most boxes inside them."""
    rows, field = [(np.empty((0, 4)), 1, 1), *rows], schema.fields[keys.key]
    numbers = np.concatenate([boxes for boxes, _, _ in rows])
    fractions = bool(numbers.size and not is_integer(field) and numbers.max() <= _LARGEST_FRACTION)
    keys = keys._replace(fractions=fractions)
    said = f"{spelt(keys.key)} {field.doc} {schema.attrs.get('box_format')}"
    stated = set(re.findall(rf"(?<![a-z])(?:{'|'.join(FORMATS)})", said.lower()))
    if given or len(stated) == 1:
        return keys._replace(format=given or stated.pop())

    def inside(name: str) -> int:
        corners = np.concatenate([keys._replace(format=name).corners(*row) for row in rows])
        low, high = corners[:, :2], corners[:, 2:]
        return int(((low >= -_SLACK) & (low < high) & (high <= 1 + _SLACK)).all(axis=1).sum())

    usual = ("xyxy", "cxcywh", "xywh") if fractions else ("xyxy", "xywh", "cxcywh")
    return keys._replace(format=max(usual, key=inside), guessed=True)


def _search(key: Key, *patterns: re.Pattern[str]) -> bool:
    return any(pattern.search(spelt(key)) for pattern in patterns)


def _holds_boxes(field: Field) -> bool:
    return len(field.shape) <= 2 and field.shape[-1:] == (4,) and field.numpy.kind not in "bc"


def _boxes_in(row: MemmapDict, key: Key) -> Boxes:
    """A json row is a list of boxes, or of records with a box and perhaps a class, or a record of such lists."""
    value: Any = row[key]
    classes = None
    if isinstance(value, dict):
        value, classes = _member(value, _BOXES, list) or [], _member(value, _CLASSES, list)
    elif value is None or isinstance(value, list):
        value = [item for item in value or () if item is not None]
        if all(isinstance(item, dict) for item in value):
            value = [item for item in value if _member(item, _BOXES, list) is not None]
            classes = [_member(item, _CLASSES, int | str) for item in value]
            value = [_member(item, _BOXES, list) for item in value]
    try:
        numbers = np.asarray(value).astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.zeros(())
    if numbers.size and (numbers.ndim > 2 or numbers.shape[-1:] != (4,)):
        raise ValueError(f"a row of {spelt(key)!r} is not a list of boxes, each of 4 numbers: {value!r:.60}")
    return Boxes(numbers.reshape(-1, 4), _one_each(classes, numbers.size // 4) or [None] * (numbers.size // 4))


def _member(record: Mapping[str, Any], pattern: re.Pattern[str], kind: Any) -> Any:
    return next((value for name, value in record.items() if pattern.search(name) and isinstance(value, kind)), None)


def _classes_in(row: MemmapDict, key: Key, count: int) -> list[Any] | None:
    value = row[key]
    return _one_each(value.tolist() if hasattr(value, "tolist") else value, count)


def _one_each(value: Any, count: int) -> list[Any] | None:
    """The classes of so many boxes, or None if that is not what the value is."""
    items = [] if value is None else value if isinstance(value, list) else [value]
    return items if len(items) == count and all(isinstance(item, int | str | None) for item in items) else None


def _names_in_records(meaning: Mapping[str, Any]) -> Sequence[Any]:
    """A table's list of structs keeps the names of a member's classes in its type."""
    members: Any = meaning
    for name in ("arrow", "list", "struct"):
        members = members.get(name) if isinstance(members, Mapping) else None
    described = _member(members, _CLASSES, Mapping) if isinstance(members, Mapping) else None
    return names if described and isinstance(names := described.get("classes"), list) else ()
