"""Which of a user's objects are tables. No library is imported for one that is not."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from memmapdict.schema.series import ARROW_TABLES, full_name, lineage

if TYPE_CHECKING:
    from memmapdict.tables.table import MemoryTable


_TABLES = {*ARROW_TABLES, "pandas.DataFrame", "datasets.Dataset"}
_SPLITS = {"datasets.DatasetDict", "datasets.IterableDatasetDict"}


def is_table(data: Any) -> bool:
    """Raises for several tables, which would else pass for a dict of leaves."""
    kinds = lineage(data.__class__)
    if kinds & _SPLITS:
        name, split = type(data).__name__, next(iter(data), "")
        raise TypeError(f"a {name} holds several datasets. Pass one, such as dataset[{split!r}].")
    return not kinds.isdisjoint(_TABLES)


def as_table(data: Any) -> MemoryTable | None:
    """Of what `is_table`. None for a Hugging Face dataset whose rows are not what its table holds."""
    kinds = lineage(data.__class__)
    if "pandas.DataFrame" in kinds:
        from memmapdict.tables.frames import table_of_frame

        return table_of_frame(data)
    if not (kinds & ARROW_TABLES or _has_own_rows(data)):
        return None
    from memmapdict.tables.library import pa
    from memmapdict.tables.table import MemoryTable

    if kinds & ARROW_TABLES:
        return MemoryTable(pa.Table.from_batches([data]) if "pyarrow.RecordBatch" in kinds else data)
    shown = data.format["columns"]
    names = [name for name in data.column_names if shown is None or name in shown or data.format["output_all_columns"]]
    # Nothing public gives the rows that `shuffle`, `select` and `filter` chose, but by a loop over them.
    indices = None if data._indices is None else data._indices.column(0).to_numpy().astype(np.int64)
    columns = data.data.table.select(names).replace_schema_metadata(data.features.arrow_schema.metadata)
    table = MemoryTable(columns, indices)
    table.read_path = read_path
    return table


def _has_own_rows(data: Any) -> bool:
    """Whether this is a Hugging Face dataset with no transform, and no dtype in its format. A subclass may have one."""
    if full_name(type(data)) != "datasets.Dataset":
        return False
    return data.format["type"] != "custom" and "dtype" not in data.format["format_kwargs"]


def read_path(path: str) -> bytes:
    """A file that a Hugging Face dataset names. It may lie in an archive."""
    with importlib.import_module("datasets.utils.file_utils").xopen(path, "rb") as file:
        return bytes(file.read())
