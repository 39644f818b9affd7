"""A value that already lies in stores, as the layers below `Leaf` see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from memmapdict.batch.encoded import Encoded
from memmapdict.batch.ragged import Ragged
from memmapdict.kernels.types import Array
from memmapdict.schema import Field


class Stored(ABC):
    """A value that lies in stores: a `Leaf`."""

    __slots__ = ()

    _field: Field

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, ...]: ...

    @abstractmethod
    def tolist(self) -> Any: ...

    @abstractmethod
    def _window(self) -> Array | None:
        """The whole of a dense value as one array on its file, if it can be. For reading only."""

    @abstractmethod
    def _read(self, piece: tuple[Any, ...]) -> Array:
        """A part of a dense value."""

    @abstractmethod
    def _ragged_blocks(self) -> Iterator[Ragged]:
        """The rows of a variable value, in order."""

    @abstractmethod
    def _encoded_blocks(self) -> Iterator[Encoded]:
        """The rows of a value whose field has a codec, in order, as they are stored."""

    @abstractmethod
    def _is_at(self, plan: Any, rows: Any) -> bool:
        """Whether it is this very `Selection` of the leaf of this plan."""

    @abstractmethod
    def _inodes(self) -> Iterable[int]:
        """Those of the files of the stores that it lies in."""


def batch_of(value: Stored) -> Any:
    return value.shape[: len(value.shape) - len(value._field.shape)]
