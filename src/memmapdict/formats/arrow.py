"""Arrow files, and folders of them."""

from __future__ import annotations

from memmapdict.formats import table_export
from memmapdict.formats.arrangement import Arrangement
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.formats.table_entries import read_files as read
from memmapdict.formats.table_export import check
from memmapdict.tables.library import pa

__all__ = ["check", "read", "write"]


def write(arranged: Arrangement, path: str, copier: EntryCopier) -> None:
    """Uncompressed, so that it can be mapped. `.arrows` is the suffix of a stream."""
    opener = pa.ipc.new_stream if path.lower().endswith(".arrows") else pa.ipc.new_file
    table_export.write(arranged, copier, lambda schema: opener(path, schema))
