"""Stores to copy, and ways to compare them."""

import warnings
from pathlib import Path

import numpy as np

import memmapdict as md

FROZEN = sorted(
    path.parent
    for path in (Path(__file__).parents[1] / "stores").glob("*/*/state")
    if not path.parts[-3].startswith("pickles") and path.parent.name != "updating"
)


def rows(start, stop):
    numbers = np.arange(start, stop)
    return {"x": numbers, "Next": {"a+b": numbers * 2.0}, "text": [f"row {number}" for number in numbers]}


def make(path, count=5, **more):
    md.save(path, rows(0, count) | more, backend="numpy", sync=False).close()
    return path


def writing(path):
    return md.open(path, "r+", backend="numpy")


def append(path, count=3):
    with writing(path) as store:
        store.extend(rows(len(store), len(store) + count))


def change(path, value=-1):
    """Two leaves, in place."""
    with writing(path) as store:
        store["x"][0] = value
        store["Next", "a+b"][0] = value


def contents(path, **options):
    """All that a store holds, in a form that can be compared."""

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, np.ndarray | np.generic):
            return value.shape, str(value.dtype), value.tobytes()
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    with warnings.catch_warnings(action="error"):
        store = md.open(path, backend="numpy", **options)
    found = [store[row] for row in range(len(store))] if store.batch_size else [store[()]]
    return store.schema, [plain(row.to_dict() if hasattr(row, "to_dict") else row) for row in found]


def files_in(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}
