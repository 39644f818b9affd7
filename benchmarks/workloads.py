"""The data that the rows read, and the other libraries' copies of it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import memmapdict as md

CONTROL = {
    "obs": "float32[17]",
    "action": "float32[6]",
    "next": {"obs": "float32[17]", "reward": "float32[1]", "done": "bool[1]", "terminated": "bool[1]"},
}
random = np.random.default_rng(0)


def noise(schema: md.Schema, rows: int) -> dict[tuple[str, ...], np.ndarray]:
    """Rows that are neither zero nor compressible."""
    leaves = {}
    for key, field in schema.fields.items():
        shape = (rows, *field.shape)
        if field.dtype.startswith("float"):
            leaves[key] = random.random(shape, np.float32).astype(field.dtype, copy=False)
        else:
            leaves[key] = random.integers(0, 2 if field.dtype == "bool" else 256, shape, np.uint8).astype(field.dtype)
    return leaves


def filled(path: Path, fields: dict[str, Any], rows: int) -> md.MemmapDict:
    """A store of noise, flushed and open read-only."""
    with md.create(path, fields) as store:
        row_bytes = sum(
            math.prod(field.shape) * np.dtype(field.dtype).itemsize for field in store.schema.fields.values()
        )
        step = max((1 << 26) // row_bytes, 1)
        for start in range(0, rows, step):
            store.extend(noise(store.schema, min(step, rows - start)))
    return md.open(path)


def tensordict_of(store: md.MemmapDict, path: Path) -> Any:
    from tensordict import TensorDict

    like = store[[0]][0].expand(*store.batch_size).memmap_like(path)
    start = 0
    for block in store.blocks():
        like[start : start + len(block)] = block.read()
        start += len(block)
    del like
    os.sync()
    return TensorDict.load_memmap(path)


def npy_files(store: md.MemmapDict) -> dict[str, np.ndarray]:
    """The store's own files, as one who maps them by hand has them."""
    names = ("/".join(key) for key in store.schema.fields)
    return {name: np.asarray(np.load(store.path / f"{name}.npy", mmap_mode="r")) for name in names}


def h5py_reader(store: md.MemmapDict, path: Path) -> Callable[[np.ndarray], Any]:
    """Contiguous datasets. h5py takes only increasing indices."""
    import h5py

    with h5py.File(path, "w") as file:
        for name, array in npy_files(store).items():
            file[name] = array
    file = h5py.File(path, "r")
    sets = [file[name] for name in npy_files(store)]

    def read(index: np.ndarray) -> Any:
        unique, inverse = np.unique(index, return_inverse=True)
        return [dataset[unique][inverse] for dataset in sets]

    return read


def zarr_reader(store: md.MemmapDict, path: Path) -> Callable[[np.ndarray], Any]:
    """Uncompressed chunks of about 1 MB, as its manual advises, or of one row if that is larger than 100 KB."""
    import zarr

    arrays = []
    for number, array in enumerate(npy_files(store).values()):
        rows = 1 if array[0].nbytes > 100_000 else 1_000_000 // array[0].nbytes
        chunks = (min(rows, len(array)), *array.shape[1:])
        made = zarr.create_array(
            path / str(number), shape=array.shape, dtype=array.dtype, chunks=chunks, compressors=None
        )
        for start in range(0, len(array), rows * 64):
            made[start : start + rows * 64] = array[start : start + rows * 64]
        arrays.append(made)
    return lambda index: [array.oindex[index] for array in arrays]


def write_lance(store: md.MemmapDict, path: Path, packed: bool = False) -> None:
    """A fixed-size list column for each leaf, or one packed struct of them, which keeps a row's bytes together."""
    import lance
    import pyarrow as pa

    arrays = list(npy_files(store).values())
    if packed:  # it cannot pack bits
        arrays = [array.view(np.uint8) if array.dtype == bool else array for array in arrays]
    step = max((1 << 26) // sum(array[0].nbytes for array in arrays), 1)

    def batch(start: int) -> Any:
        parts = [array[start : start + step] for array in arrays]
        columns = [pa.FixedSizeListArray.from_arrays(pa.array(part.ravel()), part[0].size) for part in parts]
        rows = pa.record_batch(columns, [f"c{number}" for number in range(len(columns))])
        if packed:
            field = pa.field("row", pa.struct(rows.schema), metadata={"lance-encoding:packed": "true"})
            return pa.record_batch([rows.to_struct_array()], pa.schema([field]))
        return rows

    lance.write_dataset(map(batch, range(0, len(store), step)), path, schema=batch(0).schema)


def lance_reader(store: md.MemmapDict, path: Path) -> Callable[[np.ndarray], Any]:
    """The result is left as an Arrow table."""
    import lance

    write_lance(store, path)
    return lance.dataset(path).take


CONTEXT = {"h5py": h5py_reader, "zarr": zarr_reader, "Lance": lance_reader}
