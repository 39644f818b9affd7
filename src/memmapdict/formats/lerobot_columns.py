"""The columns of LeRobot's Parquet files as entries: numbers, texts and encoded images."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memmapdict.batch.blocks import BLOCK_BYTES
from memmapdict.batch.ragged import Ragged
from memmapdict.compression.image_headers import BadImage, read_header
from memmapdict.errors import FormatError
from memmapdict.formats.blobs import FileVersion, Scratch, parsing
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import Box, Dense, Entry, Refused, Varying
from memmapdict.kernels.types import Array, Shape
from memmapdict.schema import Field

try:
    import pyarrow as pa
    from PIL import Image

    from memmapdict.formats.table_files import open_parquet
    from memmapdict.tables.arrays import numbers_of, text_rows, unnested
    from memmapdict.tables.arrow_types import is_number, plain_type
except ImportError as error:
    raise ImportError("LeRobot datasets need pyarrow and Pillow: pip install 'memmapdict[lerobot]'") from error

Blocks = Generator[Array, None, None]
#: The most rows that are read at a time. The size of a text is not known beforehand.
_MOST_ROWS = 1 << 14


@contextlib.contextmanager
def parquet(path: str) -> Iterator[Any]:
    """What goes wrong with the file is a `FormatError`."""
    with parsing(path), pa.OSFile(path) as file:
        yield open_parquet(path, file, "Was the copy interrupted, or did the recording end without finalize()?")


def streamed(shape: Shape, dtype: str, blocks: Callable[[], Blocks], closing: contextlib.ExitStack) -> Dense:
    """An array whose rows can only be had in order, some at a time. Reading earlier rows starts again."""
    source, block, first = blocks(), np.empty(0), 0
    closing.callback(lambda: source.close())

    def read(box: Box, _: Scratch) -> Array:
        nonlocal source, block, first
        start, stop = box[0].start, box[0].stop
        if start < first:
            source.close()
            source, block, first = blocks(), np.empty(0), 0
        rows, at = np.empty((stop - start, *shape[1:]), dtype), start
        while at < stop:
            while at >= first + len(block):
                first, block = first + len(block), next(source)
            part = block[at - first : stop - first]
            rows[at - start : at - start + len(part)] = part
            at += len(part)
        return rows[:, *box[1:]]

    return Dense(shape, dtype, read, unit=(1, *shape[1:]))


class Columns:
    """Parquet files, end to end. Each is open only while it is read."""

    def __init__(self, files: Sequence[FileVersion], closing: contextlib.ExitStack) -> None:
        self.files, self.closing = files, closing
        self.rows: list[int] = []
        #: The files that have each column.
        self.names: dict[str, set[FileVersion]] = {}
        for file in files:
            with parquet(file.path) as opened:
                self.rows.append(opened.metadata.num_rows)
                for name in opened.schema_arrow.names:
                    self.names.setdefault(name, set()).add(file)

    def entry(self, name: str) -> Entry:
        """The dtype and the shape are those of the first row. What `info.json` says of them is not always true."""
        if lacking := [file for file in self.files if file not in self.names.get(name, ())]:
            return Refused(f"is not in {lacking[0].path}", minor=name not in self.names)
        with contextlib.closing(self._batches(name, 1)) as batches:
            path, first = next(batches)
        try:
            if pa.types.is_string(first.type) or pa.types.is_large_string(first.type):
                return self._texts(name, first.nbytes)
            if not pa.types.is_struct(first.type) or first.type.get_field_index("bytes") < 0:
                return self._arrays(name, _numbers, next(_numbers(first)))
            frames = self._arrays(name, _images, next(_images(first)))
            with contextlib.suppress(BadImage):  # no leaf keeps files of other formats
                read_header(first[0]["bytes"].as_py())
                return replace(frames, files=self._image_files(name, math.prod(frames.shape[1:])))
            return frames
        except ValueError as error:
            return Refused(f"{error} in {path}")

    def _batches(self, name: str, rows: int) -> Generator[tuple[str, Any], None, None]:
        for file in self.files:
            with file.open(), parquet(file.path) as opened:
                for batch in opened.iter_batches(rows, columns=[name], use_threads=False):
                    column = batch.column(name)
                    column.validate(full=True)
                    yield file.path, getattr(column, "storage", column)  # importing `datasets` adds extension types

    def _texts(self, name: str, usual_bytes: int) -> Entry:
        def blocks(_: Scratch) -> Iterator[Ragged]:
            for path, column in self._batches(name, rows_at_once(usual_bytes)):
                if column.null_count:
                    raise FormatError(f"{path}: {name!r} has a null")
                yield text_rows(Field("str"), column)

        return Varying((sum(self.rows),), Field("str"), blocks, usual_bytes * sum(self.rows))

    def _image_files(self, name: str, frame_bytes: int) -> Varying:
        def items(_: Scratch) -> Iterator[bytes]:
            for path, column in self._batches(name, rows_at_once(frame_bytes)):
                for item in column.to_pylist():
                    if not item or not item["bytes"]:
                        raise FormatError(f"{path}: {name!r} has a row with no image")
                    yield item["bytes"]

        return of_items((sum(self.rows),), Field("bytes"), items, 0)

    def _arrays(self, name: str, decode: Callable[[Any], Iterator[Array]], first: Array) -> Dense:
        def blocks() -> Blocks:
            for path, column in self._batches(name, rows_at_once(first.nbytes)):
                try:
                    for block in decode(column):
                        if (block.dtype, block.shape[1:]) != (first.dtype, first.shape[1:]):
                            raise ValueError(f"has a row of {_told(block)}, and its first is of {_told(first)}")
                        yield block
                except ValueError as error:
                    raise FormatError(f"{path}: {name!r} {error}") from None

        return streamed((sum(self.rows), *first.shape[1:]), first.dtype.name, blocks, self.closing)


def rows_at_once(row_bytes: int) -> int:
    return max(min(BLOCK_BYTES // max(row_bytes, 1), _MOST_ROWS), 1)


def _told(rows: Array) -> str:
    return f"{rows.dtype}{list(rows.shape[1:])}"


def _numbers(column: Any) -> Iterator[Array]:
    """Numbers, or lists of them at any depth."""
    kind = plain_type(pa.field("", column.type), (), {})
    values, shapes, nulls = unnested(column, kind)
    if nulls is not None:
        raise ValueError("has a null")
    if not is_number(values.type):
        raise ValueError(f"has the type {str(values.type)!r:.80}, which no leaf can have,")
    if len(odd := np.argwhere(shapes != shapes[0])):
        raise ValueError(f"has lists of {shapes[0, odd[0, 1]]:,} and of {shapes[*odd[0]]:,} values")
    yield numbers_of(values).reshape(len(column), *shapes[0].clip(0))


def _images(column: Any) -> Iterator[Array]:
    """A row for each image, as `[height, width, channels]`."""
    for item in column.to_pylist():
        if not item or not item["bytes"]:
            raise ValueError("has a row with no image")
        try:
            with Image.open(io.BytesIO(item["bytes"])) as image:
                pixels = np.asarray(image.convert("RGB") if image.mode == "P" else image)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"has an image that cannot be decoded ({type(error).__name__})") from None
        yield pixels.reshape(1, *pixels.shape[:2], math.prod(pixels.shape[2:]))
