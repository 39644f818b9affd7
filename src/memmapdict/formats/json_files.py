"""The JSON in which other formats describe themselves."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from memmapdict.formats.blobs import Blob, FileVersion, parsing


def parse_json(data: bytes) -> dict[str, Any]:
    """A JSON object. A name that is given twice is damage, since one of its values would be lost."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("its JSON gives a name twice")
        return found

    with contextlib.suppress(RecursionError):
        if isinstance(found := json.loads(data, object_pairs_hook=unique), dict):
            return found
    raise ValueError("its JSON is not an object")


def read_json(file: FileVersion) -> dict[str, Any]:
    """The object that a whole file holds. An error names the file."""
    with parsing(file.path):
        return parse_json(Blob.whole(file).read())
