"""A column of Hugging Face's images, as JPEG and PNG files."""

from __future__ import annotations

import importlib
import io
from collections.abc import Callable, Iterable
from typing import Any

from memmapdict.batch.ragged import Ragged
from memmapdict.compression import pixels
from memmapdict.compression.image_headers import BadImage, read_header
from memmapdict.schema import Field, Key
from memmapdict.schema.codec import Codec
from memmapdict.tables.arrays import text_rows
from memmapdict.tables.arrow_types import bare, part_of
from memmapdict.tables.image_survey import ImageSurvey
from memmapdict.tables.library import pa

FILES = Field("bytes")


def holds_images(kind: Any) -> bool:
    """Whether a plain type is that of files, or of Hugging Face's structs of `bytes` and `path`."""
    if not pa.types.is_struct(kind):
        return bool(kind == pa.binary())
    return {part.name for part in kind} in ({"bytes"}, {"bytes", "path"}) and kind["bytes"].type in (
        pa.binary(),
        pa.null(),
    )


class ImageColumn:
    """Files of other formats, and those that have other channels than `mode`, become PNGs of the same pixels."""

    def __init__(self, kind: Any, mode: str | None, read_path: Callable[[str], bytes] | None) -> None:
        self._kind, self._mode, self._read_path = kind, mode, read_path

    def survey(self, key: Key, arrays: Iterable[Any]) -> tuple[Field, int, int]:
        """The field of the pictures, their pixels in all, and how many rows are null. Raises `BadImage`."""
        survey, row, nulls = ImageSurvey(), 0, 0
        for array in arrays:
            try:
                for data in self.given(array):
                    if data is not None:
                        survey.add(self._kept(data))
                    row, nulls = row + 1, nulls + (data is None)
            except BadImage as error:
                error.row = row
                raise
        if not survey.examples:
            return Field("uint8", (None, None, 3), codec=Codec("png")), 0, nulls
        codec = "jpeg" if all(read_header(data).codec == "jpeg" for data in survey.examples.values()) else "png"
        return survey.field(key, Codec(codec)), survey.pixels, nulls

    def files(self, array: Any) -> Ragged:
        """A null row has no bytes."""
        return text_rows(FILES, pa.array([self._kept(data or b"") for data in self.given(array)], pa.large_binary()))

    def nulls(self, array: Any) -> list[bool]:
        return [data is None and path is None for data, path in self._rows(array)]

    def given(self, array: Any) -> Iterable[bytes | None]:
        """The files as the table has them."""
        for data, path in self._rows(array):
            if data is None and path is not None:
                if self._read_path is None:
                    advice = "Load the table with `datasets`, which finds those files, and give that to md.save."
                    raise BadImage(f"it has no bytes, but only the path {path!r:.80}", advice=advice)
                data = self._read_path(path)
            yield data

    def starts_with_own_file(self, arrays: Iterable[Any]) -> bool:
        """Whether the first image, if there is one, lies in the table and is kept as it is."""
        rows = (row for array in arrays for row in self._rows(array) if row != (None, None))
        return (first := next(rows, None)) is None or self._is_kept(first[0] or b"")

    def _is_kept(self, data: bytes) -> bool:
        try:
            return self._mode in (read_header(data).mode, None)
        except BadImage:
            return False

    def _rows(self, array: Any) -> Iterable[tuple[bytes | None, str | None]]:
        if not pa.types.is_struct(self._kind):
            return ((data, None) for data in bare(array, self._kind).to_pylist())
        return zip(*(part_of(array, self._kind, name).to_pylist() for name in ("bytes", "path")), strict=True)

    def _kept(self, data: bytes) -> bytes:
        if not data or self._is_kept(data):
            return data
        pixels.require("png")
        try:
            with importlib.import_module("PIL.Image").open(io.BytesIO(data)) as image:
                if image.mode in ("I", "F") and not self._mode:
                    raise ValueError("its pixels have 32 bits, which neither JPEG nor PNG holds")
                picture = pixels.upright(image.convert(self._mode) if self._mode else image)
                picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's parsers raise many kinds
            cause = str(error) if isinstance(error, ValueError) else "it is damaged, or in no format that Pillow reads"
            advice = "Leave that row out, or cast the column to a struct of `bytes` and `path`, to keep the files."
            raise BadImage(cause, advice=advice) from None
        return file.getvalue()
