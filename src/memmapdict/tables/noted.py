"""What Hugging Face and pandas note in a schema's metadata. Other programs keep it, so it may be out of date."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from memmapdict.schema import Key
from memmapdict.tables.arrow_types import Hints


def feature_hints(schema: Any) -> Hints:
    match _note(schema, b"huggingface"):
        case {"info": {"features": features}}:
            return dict(_hints(features, ()))
    return {}


def _hints(feature: Any, key: Key) -> Iterator[tuple[Key, dict[str, Any]]]:
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            yield key, {"classes": names}
        case {"_type": "Image"}:
            yield key, {"type": "image", "mode": feature.get("mode")}
        case {"_type": "Json"}:
            yield key, {"type": "json"}
        case {"_type": str(), "feature": inner} | [inner]:
            yield from _hints(inner, key)
        case dict() if not isinstance(feature.get("_type"), str):
            for name, inner in feature.items():
                yield from _hints(inner, (*key, name))


def range_index(schema: Any, rows: int) -> tuple[str, range] | None:
    """A DataFrame's index that has a name and counts evenly, for which pandas writes no column."""
    match _note(schema, b"pandas"):
        case {"index_columns": [{"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}]}:
            if step and len(numbers := range(start, stop, step)) == rows and name not in schema.names:
                return name, numbers
    return None


def _note(schema: Any, name: bytes) -> Any:
    try:
        return json.loads((schema.metadata or {}).get(name, b"null"))
    except ValueError:
        return None
