"""What the tests of the two kernels share."""

import os
import signal

import numpy as np
import pytest

from memmapdict.kernels import _native, numpy_kernels
from memmapdict.kernels.types import row_type

both = pytest.mark.parametrize("kernels", [_native, numpy_kernels], ids=["native", "numpy"])


def ints(*values):
    return np.array(values, np.int64)


def frozen(array):
    array.flags.writeable = False
    return array


def byte_table(kernels, sizes, lengths, values):
    """An address table for leaves whose rows are so many bytes."""
    leaves = tuple(row_type(np.dtype(np.uint8), (size,)) for size in sizes)
    return kernels.AddressTable(kernels.BatchFormat(leaves, None), lengths, values)


def in_child(check):
    child = os.fork()
    if not child:
        passed = False
        try:
            signal.alarm(30)
            passed = check()
        finally:
            os._exit(0 if passed else 1)
    return os.waitpid(child, 0)[1] == 0
