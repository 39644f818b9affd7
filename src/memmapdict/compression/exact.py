"""What the codecs zstd and raw share: the way from fields and `Decoding`s to a `RowCoder` of either kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from memmapdict.compression.row_by_row import Failure, Part, Problem, RowCoder
from memmapdict.compression.rows import BadRow, Decoding
from memmapdict.kernels.types import Array
from memmapdict.schema import Field

DEFAULT_LEVEL = 3

_PROBLEMS: dict[int, str] = {
    Problem.IMPOSSIBLE: "its entry has an impossible size",
    Problem.WRONG_CHECKSUM: "its bytes do not match their checksum",
    Problem.WRONG_SIZE: "its bytes are not of the size that its entry gives",
    Problem.NO_FRAME: "its bytes are not a valid zstd frame",
    Problem.NO_DICTIONARY: "it needs a dictionary that the leaf does not have",
}


def unit_and_group(field: Field) -> tuple[int, int]:
    itemsize, encoding = field._itemsize, field._encoding
    return field.fixed_items * itemsize, itemsize if encoding and encoding[1] else 1


def level_of(field: Field) -> int:
    return DEFAULT_LEVEL if field.codec is None or field.codec.level is None else field.codec.level


def encode(kernel: RowCoder, field: Field, values: Any, sizes: Array, dictionary: Any) -> tuple[Array, Array]:
    unit, group = unit_and_group(field)
    return kernel.encode(values, sizes, unit, group, level_of(field), dictionary)


def read(method: Callable[[Sequence[Part]], Failure | None], decodings: Sequence[Decoding]) -> None:
    """Call a kernel's `decode` or `check`."""
    if failure := method([decoding[1:] + unit_and_group(decoding.field) for decoding in decodings]):
        part, row, problem = failure
        raise BadRow(decodings[part], row, _PROBLEMS[problem])
