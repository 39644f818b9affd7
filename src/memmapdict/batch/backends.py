"""What arrays and batches look like to the user. This is the NumPy backend; the torch one loads on first need."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from memmapdict.batch.ragged import Column, Ragged
from memmapdict.engine.copier import Copier
from memmapdict.engine.source import Table
from memmapdict.errors import FormatError
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field, Key
from memmapdict.schema.keys import nest

BackendName = Literal["torch", "numpy"]
#: A nested batch, worked out once: for each name, the position of its column, or another tree.
Tree = list[tuple[str, Any]]


class Origin(NamedTuple):
    """Where a leaf that was handed out lies. The user has `array`; `shared` is it on the shared mapping."""

    table: Table
    key: Key
    heap: bool
    shared: Array
    array: Array
    writable: bool


def tree_of(names: Sequence[Key], groups: Iterable[Key] = ()) -> Tree:
    def listed(node: dict[str, Any]) -> Tree:
        return [(name, child if isinstance(child, int) else listed(child)) for name, child in node.items()]

    return listed(nest(((name, position) for position, name in enumerate(names)), groups))


class Backend:
    """Batches are nested dicts of arrays, with lists for variable leaves."""

    def dtype(self, field: Field) -> Any:
        return {"str": str, "bytes": bytes}.get(field.dtype, field.numpy)

    def mapped(self, origin: Origin) -> Any:
        """A leaf on its file."""
        origin.array.flags.writeable = origin.writable
        return origin.array

    def column(self, column: Column, shape: Shape) -> Any:
        """A leaf of a batch of this shape."""
        return in_lists(items_of(column), shape) if isinstance(column, Ragged) else column

    def batch(self, tree: Tree, columns: Sequence[Column], shape: Shape, plain: bool = False) -> Any:
        """`plain` promises that every column is an array of a dtype that both NumPy and torch have."""
        return self.assemble(tree, columns if plain else [self.column(column, shape) for column in columns], shape)

    def assemble(self, tree: Tree, leaves: Sequence[Any], shape: Shape) -> Any:
        return {name: leaves[at] if type(at) is int else self.assemble(at, leaves, shape) for name, at in tree}

    def express(self, copier: Copier, tree: Tree) -> Any:
        """A quicker way for these dense leaves, if the backend has one."""
        return None

    def to_device(self, batch: Any, device: Any, move: Callable[[Any], Any] | None = None) -> Any:
        if str(device) != "cpu":
            raise ValueError(f'the NumPy backend has no device {device!r}. Use backend="torch".')
        return batch


_loaded = {"numpy": Backend()}


def check_backend(name: object) -> None:
    if name not in ("torch", "numpy"):
        raise ValueError(f'backend must be "torch" or "numpy", not {name!r}')


def get_backend(name: str) -> Backend:
    if name not in _loaded:
        _loaded[name] = importlib.import_module("memmapdict.batch.torch_backend").TorchBackend()
    return _loaded[name]


def items_of(rows: Ragged) -> list[Any]:
    """The rows as arrays, str or bytes."""
    if not rows.field.text:
        return rows.rows()
    data, stops = rows.values.tobytes(), rows.sizes[:, 0].cumsum().tolist()
    items = [data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
    try:
        return items if rows.field.dtype == "bytes" else [item.decode() for item in items]
    except UnicodeDecodeError as error:
        raise FormatError(f"a str leaf is damaged: {error.object!r:.60} is not UTF-8") from None


def in_lists(items: list[Any], shape: Shape) -> Any:
    """Flat items as one level of list for each dim."""
    if len(shape) <= 1:
        return items if shape else items[0]
    step = math.prod(shape[1:])
    return [in_lists(items[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])]
