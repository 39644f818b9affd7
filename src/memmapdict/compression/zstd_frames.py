"""The kernel of zstd through zstandard's public interface. It serves where the one in C cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from memmapdict.compression import zstd_library
from memmapdict.compression.row_by_row import Problem, RowCoder, Unreadable
from memmapdict.kernels.types import Array

_MAGIC = b"\x28\xb5\x2f\xfd"
_MOST_EXPANSION = 32768  # a block of 4 bytes can stand for 128 KiB
#: In a shuffled row the bytes of each rank get a block, and so a Huffman code, of their own, if there are this many.
#: That makes 768 normal bfloat16s a tenth smaller, where shuffling alone gains nothing.
_LEAST_BLOCK_BYTES = 128
_KEPT_DECOMPRESSORS = 16


class FrameCoder(RowCoder):
    def __init__(self) -> None:
        self._zstandard = zstd_library.public()

    def compressor(self, group: int, level: int, dictionary: Any) -> Callable[[Array], bytes]:
        context = self._zstandard.ZstdCompressor(level, dictionary and dictionary.for_compressor(level))
        end_block = self._zstandard.COMPRESSOBJ_FLUSH_BLOCK

        def compress(row: Array) -> bytes:
            if group == 1 or len(row) // group < _LEAST_BLOCK_BYTES:
                return bytes(context.compress(row))
            frame, (*ranks, last) = context.compressobj(len(row)), row.reshape(group, -1)
            blocks = [frame.compress(rank) + frame.flush(end_block) for rank in ranks]
            return b"".join([*blocks, frame.compress(last), frame.flush()])

        return compress

    def stated_size(self, row: bytes) -> int:
        try:
            size: int = self._zstandard.frame_content_size(row)
        except self._zstandard.ZstdError:
            raise Unreadable(Problem.NO_FRAME) from None
        if not row.startswith(_MAGIC) or size <= 0 or size // _MOST_EXPANSION > len(row):
            raise Unreadable(Problem.NO_FRAME)
        return size

    def expander(self) -> Callable[[bytes, Any], bytes]:
        zstandard = self._zstandard

        @functools.lru_cache(_KEPT_DECOMPRESSORS)
        def context_for(dictionary: Any) -> Any:
            return zstandard.ZstdDecompressor(dictionary and dictionary.for_decompressor)

        def expand(row: bytes, dictionary: Any) -> bytes:
            try:
                wanted = zstandard.get_frame_parameters(row).dict_id
                if wanted and (not dictionary or dictionary.number != wanted or dictionary.for_decompressor is None):
                    raise Unreadable(Problem.NO_DICTIONARY)
                return bytes(context_for(dictionary if wanted else None).decompress(row, allow_extra_data=False))
            except zstandard.ZstdError:
                raise Unreadable(Problem.NO_FRAME) from None

        return expand
