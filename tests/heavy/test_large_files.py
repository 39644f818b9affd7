"""Files of 4 GB convert within 500 MB of private memory. The sources are holes but for a few rows."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support.formats import WATCH_MEMORY, sparse_pt

import memmapdict as md

SHAPE = (65536, 128, 128)
ROWS = {number: np.arange(128 * 128, dtype=np.float32).reshape(128, 128) + number for number in (0, 2673, 55555, 65535)}


def npy(path, **options):
    array = np.lib.format.open_memmap(path, "w+", np.float32, SHAPE, **options)
    for number, row in ROWS.items():
        array[number] = row


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("data", SHAPE, "f4", **options)
        for number, row in ROWS.items():
            dataset[number] = row


SOURCES = {
    "tensor.pt": lambda path: sparse_pt(path, SHAPE, ROWS),
    "rows.npy": npy,
    "fortran.npy": lambda path: npy(path, fortran_order=True),
    "contiguous.h5": hdf5,
    "chunked.h5": lambda path: hdf5(path, chunks=(2048, 8, 8), compression="gzip"),
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "fortran.npy")) for name in SOURCES]
)
def test_four_gigabytes_convert_in_bounded_memory(name, folder):
    SOURCES[name](folder / name)
    code = f"{WATCH_MEMORY}\nimport memmapdict as md\nmd.convert({name!r}, 'store')\nprint(most[0] + peak())"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, stdout=subprocess.PIPE, check=True)
    print(f"{name}: {int(done.stdout) / 1e6:.0f} MB")
    assert int(done.stdout) < 500e6
    data = md.open(folder / "store", backend="numpy")["data"]
    assert data.shape == SHAPE
    assert np.array_equal(data[list(ROWS)], list(ROWS.values()))
    assert not data[[1, 2672, 2674, 65534]].any()
