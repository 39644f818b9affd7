"""A field: the description of one leaf."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from memmapdict.errors import SchemaError
from memmapdict.lazy import lazy
from memmapdict.schema.codec import Codec, as_codec
from memmapdict.schema.dtypes import EXTENDED, TEXT, numpy_dtype
from memmapdict.schema.keys import Key, show


@dataclass(frozen=True)
class Field:
    """What one row of a leaf holds, as `schema[key]` gives it.

    Args:
        dtype: A canonical name, such as `"float32"` or `"str"`.
        shape: The shape of a row, without the batch dims. It has None where the size varies by row.
        max_shape: The largest row, if the size varies and is bounded. For text, its bytes.
        dims: A name for each dim of `shape`.
        doc: The user's own description.
        file: A file of raw bytes that holds the rows, relative to the schema's directory.
        offset: The bytes in `file` before the first row.
        codec: How each row is compressed, if it is. Give it as in a schema, such as `"zstd"` or
            `{"name": "jpeg", "quality": 90}`. It then has the attributes `name`, `level`, `quality` and `shuffle`.

    Example:
        >>> field = md.Schema({"boxes": "float32[null, 4]"})["boxes"]
        >>> field.dtype, field.shape, field.varying_dims
        ('float32', (None, 4), (0,))
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    max_shape: tuple[int, ...] | None = None
    dims: tuple[str, ...] | None = None
    doc: str | None = None
    file: str | None = None
    offset: int = 0
    codec: Codec | None = None

    def __post_init__(self) -> None:
        if self.codec is not None and not isinstance(self.codec, Codec):
            object.__setattr__(self, "codec", as_codec(self.codec))

    @lazy
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype of the stored elements: uint8 for text."""
        return numpy_dtype(self.dtype)

    @lazy
    def _itemsize(self) -> int:
        """The bytes in an element, without loading ml_dtypes, which takes most of a second."""
        return (2 if self.dtype == "bfloat16" else 1) if self.dtype in EXTENDED else self.numpy.itemsize

    @lazy
    def text(self) -> bool:
        """Whether a row is one `str`, `bytes` or JSON value."""
        return self.dtype in TEXT

    @lazy
    def stored_shape(self) -> tuple[int | None, ...]:
        """The shape of a row's stored elements: text is a run of bytes."""
        return (None,) if self.text else self.shape

    @lazy
    def varying_dims(self) -> tuple[int, ...]:
        """The dims of `stored_shape` whose size varies by row. Empty for a dense leaf."""
        return tuple(dim for dim, size in enumerate(self.stored_shape) if size is None)

    @property
    def varying(self) -> tuple[int, ...]:
        """Another name for `varying_dims`."""
        return self.varying_dims

    @lazy
    def fixed_items(self) -> int:
        """The product of the sizes that do not vary."""
        return math.prod(size for size in self.shape if size is not None)

    @property
    def _has_image_codec(self) -> bool:
        """Whether its rows are stored as JPEG or PNG files."""
        return self.codec is not None and self.codec.for_images

    @lazy
    def _encoding(self) -> tuple[str, bool] | None:
        """All that a decoder must know: the codec's name, and whether the bytes are shuffled."""
        if self.codec is None:
            return None
        wanted = "float" in self.dtype or "complex" in self.dtype if self.codec.shuffle is None else self.codec.shuffle
        return self.codec.name, self.codec.name == "zstd" and wanted and self._itemsize > 1

    def _shared_shape(self, other: Field) -> tuple[int | None, ...]:
        """The shape that holds rows of both fields, which have equally many dims."""
        return tuple(ours if ours == theirs else None for ours, theirs in zip(self.shape, other.shape, strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle also has whatever had been worked out, under the names of the version that wrote it."""
        self.__dict__.update({option.name: state.get(option.name) for option in fields(self)})

    def __str__(self) -> str:
        """The short form of the YAML, such as `float32[null, 4]`."""
        sizes = ", ".join("null" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]" if self.shape else self.dtype


def with_its_codec(field: Field) -> str:
    """For a message about fields that may differ in nothing else."""
    return f"{field} with {'no codec' if field.codec is None else f'the codec {field.codec}'}"


LISTS_PROBLEM = "has a list of texts or of variable rows in each row, which no leaf can hold"
LISTS_ADVICE = "Exclude it, or copy the steps: those of episodes are flatten(0, 1)."


@dataclass(frozen=True)
class ListField(Field):
    """A row is a list of texts, or of arrays of different sizes. The first dim counts them. Only a view has one."""

    @lazy
    def item(self) -> Field:
        return Field(self.dtype, self.shape[1:])


def over_time(field: Field, length: int | None, key: Key) -> Field:
    """The field of `length` rows of this one together, or of any number."""
    if isinstance(field, ListField):
        problem = f"each row of {show(key)} is a list already, and cannot have another time dim"
        raise SchemaError(problem, advice="Exclude it.")
    kind = ListField if field.varying_dims else Field
    dims = ("time", *field.dims) if field.dims and "time" not in field.dims else None
    return kind(field.dtype, (length, *field.shape), dims=dims, doc=field.doc)
