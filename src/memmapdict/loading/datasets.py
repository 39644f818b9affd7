"""Other libraries' datasets, as ones whose item `i` is sample `i`; and the refusal of what only looks like one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from memmapdict.batch.casts import cast, to_numpy
from memmapdict.batch.leaves import is_buffer
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_store import warn_of_lost_next_obs
from memmapdict.loading.loader import Loader
from memmapdict.schema import Key
from memmapdict.schema.dtypes import PLAIN, numpy_dtype
from memmapdict.schema.series import full_name, is_series, items_of_series, lineage


def as_dataset(dataset: Any) -> Any:
    """What gives the samples, by index or by iteration."""
    _check(dataset)
    if is_series(dataset.__class__):  # pandas indexes by label
        return items_of_series(dataset)
    if isinstance(dataset, np.matrix):  # whose rows keep both dims
        return np.asarray(dataset)
    if isinstance(dataset, MemmapDict):
        warn_of_lost_next_obs(dataset)
    if is_buffer(dataset):
        return _BufferRows(dataset)
    if (features := _features_of(dataset)) is None:
        return dataset
    return transformed(dataset, _typed, features, ())


def transformed(dataset: Any, change: Callable[..., Any], *arguments: Any) -> Any:
    """The dataset of `change(sample, *arguments)`: by index if this one has a length, and else by iteration."""
    if isinstance(dataset, Sized):
        return _ChangedRows(dataset, change, arguments)
    return (change(sample, *arguments) for sample in dataset)


def _check(dataset: Any) -> None:
    kinds, name = lineage(dataset.__class__), type(dataset).__name__
    if isinstance(dataset, str | bytes | os.PathLike):
        raise TypeError(f"a dataset gives samples by index or by iteration. For a {name}, see md.convert.")
    if isinstance(dataset, dict) or (isinstance(dataset, Mapping) and not _has_rows(dataset)):
        raise TypeError(
            f"a dataset gives samples by index or by iteration, and a {name} has keys. If its values are leaves, see "
            "md.save. If they are samples, pass dataset.values()."
        )
    batched = "torch.DataLoader" in kinds and getattr(dataset, "batch_sampler", None) is not None
    if batched or isinstance(dataset, Loader):
        raise TypeError(
            "a loader gives batches, and each would become one row. Pass its dataset, or iter(loader) if you mean that."
        )
    if any(kind.endswith(".DataFrame") for kind in kinds) and hasattr(dataset, "iloc"):  # one that imitates pandas'
        raise TypeError(
            'indexing a DataFrame gives its columns. Use md.save(path, dict(frame)), or pass frame.to_dict("records").'
        )
    if isinstance(dataset, type | FunctionType | MethodType) and not isinstance(dataset, Iterable):
        raise TypeError(f"{dataset.__name__} is not a dataset. Call it, and pass what it returns.")


def _has_rows(mapping: Mapping[Any, Any]) -> bool:
    """A TensorDict has, and so has a mapping from positions."""
    return hasattr(mapping, "batch_size") or not isinstance(next(iter(mapping), 0), str)


class _BufferRows:
    """A buffer is indexed from its oldest row, which changes when a writer evicts that."""

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._ids = buffer, buffer.row_ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Any:
        row = self._buffer[index]
        if self._buffer.row_ids.start != self._ids.start:
            raise RuntimeError(
                f"{self._buffer.path} lost rows during the build. Build from buffer.snapshot(path), and pass "
                "overwrite=True."
            )
        return row


class _ChangedRows:
    def __init__(self, dataset: Any, change: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._dataset, self._change, self._arguments = dataset, change, arguments

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._change(self._dataset[index], *self._arguments)


def _features_of(dataset: Any) -> Any:
    """Those of a Hugging Face dataset, or of a column or subset of one, unless a transform makes its samples."""
    kind = full_name(type(dataset))  # a subclass may make its own
    if kind == "torch.Subset":
        return _features_of(dataset.dataset)
    if kind == "datasets.Column":
        return None if _features_of(dataset.source) is None else dataset.features
    if kind == "datasets.Dataset":
        if _gives_tables(dataset):
            raise TypeError("in this format each sample is a table. Pass dataset.with_format(None).")
        chosen = dataset.format["type"] == "custom" or "dtype" in dataset.format["format_kwargs"]
        return None if chosen else dataset.features
    return dataset.features if kind == "datasets.IterableDataset" else None


def _format_of(dataset: Any) -> str | None:
    return dataset.format["type"] if full_name(type(dataset)) == "datasets.Dataset" else None


def _gives_tables(dataset: Any) -> bool:
    return _format_of(dataset) in ("pandas", "polars", "arrow")


def makes_tensors(dataset: Any) -> bool:
    """Whether this is a Hugging Face dataset in a format, such as torch's. Its samples have float32 for float64."""
    return _format_of(dataset) is not None and not _gives_tables(dataset)


def class_names(dataset: Any) -> dict[Key, Any]:
    """What attrs say of the `ClassLabel` features of a dataset that is read by row."""
    features = None if _gives_tables(dataset) else _features_of(dataset)
    labels = features_in(features, ()) if isinstance(features, dict) else ()
    return {key: {"classes": list(one.names)} for key, one, _ in labels if hasattr(one, "names")}


def features_in(feature: Any, key: Key, in_list: bool = False) -> Iterator[tuple[Key, Any, bool]]:
    """The innermost features by key, each with whether it is inside a list."""
    if isinstance(feature, dict):
        for name, inner in feature.items():
            yield from features_in(inner, (*key, name), in_list)
    elif isinstance(feature, list) or hasattr(feature, "feature"):
        yield from features_in(feature[0] if isinstance(feature, list) else feature.feature, key, True)
    else:
        yield key, feature, in_list


def _typed(value: Any, feature: Any, key: Key) -> Any:
    """Hugging Face gives numbers as Python's, or as int64 and float32, whatever their feature says."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: _typed(item, feature.get(name), (*key, name)) for name, item in value.items()}
    while hasattr(feature, "feature"):  # a list
        feature = feature.feature
    if value is None or (dtype := getattr(feature, "dtype", None)) not in PLAIN:
        return value
    array = to_numpy(value, key or ("data",))
    if dtype == "float64" and array.dtype == np.float32:  # its format has rounded it, so it must not pass for exact
        return array
    return cast(array, numpy_dtype(dtype), key or ("data",))
