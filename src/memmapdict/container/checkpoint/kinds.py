"""What the value of a leaf was given as, and making it that again. A kind is one of a fixed set of names."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from memmapdict.batch.backends import get_backend
from memmapdict.batch.casts import is_tensor
from memmapdict.schema.dtypes import PLAIN
from memmapdict.schema.series import full_name

#: For each depth of a value: the kind of all that is there, or of each in turn.
Levels = list[str | list[str]]
#: The kind of whatever has no other, and of a leaf that has no note.
TENSOR = "tensor"
#: The most items at one depth whose kinds are listed. More than that all get the first of theirs in `_WIDEST`.
MOST_MIXED = 1000
_WIDEST = (TENSOR, "array", "list", "tuple", "plain")
_NUMBERS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "complex": complex}
_BY_CLASS: dict[str, Any] = {
    "scalar": np.generic,  # first, since NumPy's float64 is a float
    **_NUMBERS,
    "plain": str | bytes | None,
    "bytearray": bytearray,
    "range": range,
    "list": list,
    "tuple": tuple,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "dict": dict,
}
MAPPINGS: dict[str, Any] = {name: _BY_CLASS[name] for name in ("dict", "OrderedDict", "Counter")}
#: Whether each is a parameter, and requires a gradient.
_TENSORS = {TENSOR: (False, False), "grad": (False, True), "frozen": (True, False), "parameter": (True, True)}
_TENSOR_KINDS = {traits: name for name, traits in _TENSORS.items()}


def _object_array(items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items))


def _size(items: list[Any]) -> Any:
    import torch

    return torch.Size(items)


SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "Size": _size,
    "objects": _object_array,
}
_CONTAINERS = {*SEQUENCES, *MAPPINGS}
_AS_IN_JSON = {*_NUMBERS, "plain", "list", "dict"}


def kind_of(value: Any) -> str:
    if kind := _kind_of_class(value.__class__):
        return kind
    if isinstance(value, np.ndarray):
        return "objects" if value.ndim == 1 and value.dtype.kind == "O" else "array"
    if is_tensor(value):
        return _TENSOR_KINDS[isinstance(value, sys.modules["torch"].nn.Parameter), value.requires_grad]
    return TENSOR


@functools.lru_cache(maxsize=256)
def _kind_of_class(cls: type) -> str | None:
    if full_name(cls) == "torch.Size":
        return "Size"
    return next((kind for kind, base in _BY_CLASS.items() if issubclass(cls, base)), None)


def levels_of(value: Any, in_json: bool) -> Levels:
    """The kinds in a value that a leaf has taken. As a rule, no Python runs for each item."""
    if (kind := kind_of(value)) not in _CONTAINERS:
        return [kind]
    levels: Levels = [kind]
    named = _with_dtype if in_json else kind_of

    def at(depth: int) -> Iterable[Any]:
        if not depth:
            return (value,)
        outer, kinds = at(depth - 1), levels[depth - 1]
        if kinds not in ("list", "tuple"):
            outer = map(_members, outer)
        return itertools.chain.from_iterable(outer)

    while True:
        depth = len(levels)
        found = {_kind_of_class(cls) for cls in set(map(type, at(depth)))}
        kinds = (
            set(map(named, at(depth))) if None in found or (in_json and "scalar" in found) else set(filter(None, found))
        )
        if len(kinds) == 1:
            levels += kinds
        elif len(each := list(map(named, itertools.islice(at(depth), MOST_MIXED + 1)))) <= MOST_MIXED:
            levels += [each] if each else []
        else:
            levels.append(
                "plain" if kinds <= _AS_IN_JSON else next((kind for kind in _WIDEST if kind in kinds), TENSOR)
            )
            if levels[-1] not in SEQUENCES or not kinds <= SEQUENCES.keys():
                return levels
        if kinds.isdisjoint(_CONTAINERS):
            return levels


def _with_dtype(value: Any) -> str:
    """JSON does not keep that of NumPy's numbers."""
    kind = kind_of(value)
    return f"{kind} {value.dtype.name}" if kind in ("scalar", "array") and value.dtype.name in PLAIN else kind


def _members(value: Any) -> Iterable[Any]:
    kind = kind_of(value)
    return value.values() if kind in MAPPINGS else value if kind in SEQUENCES else ()


def is_plain(levels: Levels) -> bool:
    """Whether a json leaf gives all of it back without a note."""
    return all(_AS_IN_JSON.issuperset([level] if isinstance(level, str) else level) for level in levels)


def are_numbers(levels: Levels) -> bool:
    """Whether a value is lists of Python's own numbers, all of one kind."""
    return levels[-1] in tuple(_NUMBERS) and len(levels) > 1 and all(kind in ("list", "tuple") for kind in levels[:-1])


def as_given(data: Any, levels: Levels, backend: str) -> Any:
    """`data` is a leaf's array, or its rows in lists. A kind that later writes have outdated is ignored."""
    if levels and levels[-1] in (*_NUMBERS, "plain") and levels[:-1] == ["list"] * (len(levels) - 1):
        return _in_python(data)
    kinds: list[Iterator[str]] = [itertools.repeat(each) if isinstance(each, str) else iter(each) for each in levels]

    def made(item: Any, depth: int) -> Any:
        kind = next(kinds[depth], "plain") if depth < len(kinds) else "plain" if levels else TENSOR
        if isinstance(item, dict):
            return MAPPINGS.get(kind, dict)({name: made(member, depth + 1) for name, member in item.items()})
        if kind in SEQUENCES and (isinstance(item, list) or getattr(item, "shape", None)):
            rows = item if isinstance(item, list) else (item[row, ...] for row in range(len(item)))
            return SEQUENCES[kind]([made(row, depth + 1) for row in rows])
        return _single(item, kind, backend)

    return made(data, 0)


def _in_python(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_in_python, data))
    return data.tolist() if isinstance(data, np.ndarray) else data


def _single(item: Any, kind: str, backend: str) -> Any:
    if kind in _TENSORS:
        return _tensor(item, kind, backend)
    kind, _, dtype = kind.partition(" ")
    if kind in ("array", "scalar"):
        try:
            array = np.asarray(item, dtype if dtype in PLAIN else None)
        except (ValueError, TypeError, OverflowError):  # rows of several sizes, or another JSON value by now
            return item
        if dtype and array.tolist() != item and item == item:
            return item
        return array[()] if kind == "scalar" else array
    item = _in_python(item)
    if kind in _NUMBERS and isinstance(item, int | float | complex):  # one of a list that has wider ones
        with contextlib.suppress(ValueError, OverflowError):
            if (narrow := _NUMBERS[kind](item.real)) == item or (kind == "float" and not item.imag):
                return item if kind == "complex" else narrow
    if kind == "range" and isinstance(item, list) and all(type(number) is int for number in item):
        step = item[1] - item[0] if len(item) > 1 else 1
        found = range(item[0], item[-1] + step, step) if item and step else range(0)
        return found if len(found) == len(item) and list(found) == item else item
    return bytearray(item) if kind == "bytearray" and isinstance(item, bytes) else item


def _tensor(item: Any, kind: str, backend: str) -> Any:
    if isinstance(item, list):
        return [_tensor(row, kind, backend) for row in item]
    if not isinstance(item, np.ndarray) or backend == "numpy":
        return item
    tensor = get_backend(backend).column(item, ())
    is_parameter, wants_grad = _TENSORS[kind]
    return sys.modules["torch"].nn.Parameter(tensor, wants_grad) if is_parameter else tensor.requires_grad_(wants_grad)
