"""What Hugging Face and pandas note in a schema's metadata. Other programs keep it, so it may be out of date."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from memmapdict.schema import Key
from memmapdict.tables.arrow_types import Hints

#: The column that pandas writes for an index with no name.
UNNAMED = "__index_level_0__"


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


def range_indexes(parts: Sequence[tuple[Any, int]]) -> list[tuple[str, range] | None]:
    """For the schemas and row counts of a table's parts: each one's index, if pandas wrote no column for it.

    There are none unless every part has that index, nor if it has no name and counts from 0 in each.
    """
    found = [_range_index(schema, rows) for schema, rows in parts]
    name = next((index[0] for index in found if index), None)
    in_all = all(index or name in schema.names for index, (schema, _) in zip(found, parts, strict=True))
    are_counts = all(index == (UNNAMED, range(rows)) for index, (_, rows) in zip(found, parts, strict=True))
    return found if in_all and not are_counts else [None] * len(parts)


def _range_index(schema: Any, rows: int) -> tuple[str, range] | None:
    match _note(schema, b"pandas"):
        case {"index_columns": [{"name": name, "start": int(start), "stop": int(stop), "step": int(step)}]}:
            name = UNNAMED if name is None else str(name)
            if step and len(numbers := range(start, stop, step)) == rows and name not in schema.names:
                return name, numbers
    return None


def index_names(schema: Any) -> dict[str, str]:
    """The columns of a DataFrame's index, each with the name that it has when the DataFrame itself is saved."""
    match _note(schema, b"pandas"):
        case {"index_columns": list(levels)}:
            names = {}
            for number, level in enumerate(levels):
                given = level.get("name") if isinstance(level, dict) else level
                if (name := UNNAMED if given is None else str(given)) in schema.names:
                    own = unnamed_level(number, len(levels))
                    names[name] = own if name == f"__index_level_{number}__" and own not in schema.names else name
            return names
    return {}


def unnamed_level(number: int, levels: int) -> str:
    return "index" if levels == 1 else f"level_{number}"


def _note(schema: Any, name: bytes) -> Any:
    try:
        return json.loads((schema.metadata or {}).get(name, b"null"))
    except ValueError:
        return None
