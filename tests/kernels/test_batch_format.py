"""Whatever a `BatchFormat` takes as it is gives the bytes that checking it would."""

import contextlib
import gc
import math
import pickle
import sys

import numpy as np
import pytest
import torch
from support.kernels import both, frozen, ints
from tensordict import TensorDict

import memmapdict as md
from memmapdict.batch.values import encode
from memmapdict.engine.selection import Selection
from memmapdict.kernels import _native
from memmapdict.kernels.reasons import NeedsChecking
from memmapdict.kernels.types import row_type
from memmapdict.schema import Field
from memmapdict.schema.dtypes import EXTENDED

INTS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTS, "float16", "float32", "float64", "complex64", "complex128", *sorted(EXTENDED)]
LARGEST = float(np.finfo(np.float32).max)
NUMBERS = [
    *[False, True, 0, 1, 2, -1, 2**24 + 1, 2**53 + 1, 2**60 + 2**36 + 1, 10**400, 1j],
    *[sign * 2**bits + step for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)],
    *[0.0, -0.0, 1.0, 0.1, 5e-324, 1e-45, 1e300, math.nan, math.inf, -math.inf],
    *[LARGEST, -LARGEST, math.nextafter(LARGEST, math.inf), np.float64(0.1), np.float64(1e300), np.float64(2)],
]


def format_of(kernels, *fields, tree=0):
    return kernels.BatchFormat(tuple(row_type(field.numpy, field.shape) for field in fields), tree)


def takes(kernels, field, value, shape):
    """Whether `pack` takes the value. If it does, every row has the bytes that `encode` gives."""

    def rows(column):
        data = column if type(column) is bytes else column.tobytes()
        return data * math.prod(shape) if len(data) == field.fixed_items * field.numpy.itemsize else data

    try:
        columns = [format_of(kernels, field).pack(value, shape, copy)[0][0] for copy in (False, True)]
    except NeedsChecking:
        return False
    assert list(map(rows, columns)) == [rows(encode(("x",), field, value, shape))] * 2, (field, value)
    return True


def tensor_of(array):
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(getattr(torch, array.dtype.name)).view(array.shape)


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_and_scalars(kernels, dtype):
    scalars = [np.ones((), Field(other).numpy)[()] for other in DTYPES]
    for row in [(), (1,), (2,), (0,)]:
        for shape in [(), (1,), (3,)]:
            for value in [*NUMBERS, *scalars, np.str_("1"), np.timedelta64(1, "s"), None, "1", b"\1", [1]]:
                takes(kernels, Field(dtype, row), value, shape)


@pytest.mark.parametrize("dtype", INTS)
def test_ints_are_taken_up_to_the_limits_of_the_dtype(dtype):
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    assert [takes(_native, Field(dtype), n, ()) for n in (low - 1, low, high, high + 1)] == [False, True, True, False]


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_scalar_counts_no_rows(kernels, dtype):
    with pytest.raises(NeedsChecking):
        format_of(kernels, Field(dtype)).pack(np.ones((), Field(dtype).numpy)[()], (-1,), False)


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_and_tensors_of_the_dtype_and_no_other(kernels, dtype):
    field = Field(dtype, (2, 3))
    for other in DTYPES:
        array = np.random.default_rng(0).integers(0, 3, (4, 2, 3)).astype(Field(other).numpy)
        for value in (array, array[1], pickle.loads(pickle.dumps(array)), frozen(array.copy())):
            assert takes(kernels, field, value, (4,)) is (other == dtype)
        assert takes(kernels, field, tensor_of(array)[1:], (3,)) is (other == dtype and kernels is _native)
    for shape in [(3,), (4, 1), (2, 2), ()]:
        assert not takes(kernels, field, np.ones((4, 2, 3), field.numpy), shape)


def unusual():
    """Values of shape [2, 2] whose memory is not their elements in order, and their dtypes."""
    array = np.array([[1, 2], [3, 4]], np.float32)
    tensor = torch.from_numpy(array)
    values = [array.T, array[::-1], np.broadcast_to(array[0], (2, 2)), array.astype(">f4"), np.ma.array(array, mask=1)]
    values += [tensor.T, tensor[0].expand(2, 2), tensor._neg_view(), tensor.to_sparse(), tensor.to("meta")]
    values += [torch._efficientzerotensor((2, 2)), torch._to_functional_tensor(tensor)]
    return [*[("float32", value) for value in values], ("complex64", (tensor * 1j).conj())]


@both
def test_memory_that_is_not_the_values_needs_checking(kernels):
    for dtype, value in unusual():
        assert not takes(kernels, Field(dtype, (2,)), value, (2,))
        with pytest.raises(NeedsChecking):
            format_of(kernels, Field(dtype, (2,))).buffers(value, (2,))


@both
@pytest.mark.parametrize("byte", [1, 2, 255])
def test_a_bool_is_stored_as_0_or_1(kernels, byte):
    array = np.array([0] * 99 + [byte], np.uint8).view(bool)
    assert takes(kernels, Field("bool"), array, (100,)) is (byte == 1)
    assert takes(kernels, Field("bool"), torch.from_numpy(array), (100,)) is (byte == 1 and kernels is _native)


@both
def test_keys_rows_copies_and_size(kernels):
    format = format_of(kernels, Field("int64"), Field("int64", (2,)), tree={"a": 1, "g": {"b": 0}, "e": {}})
    a, b = ints(7, 8), ints(1, 2, 3)
    batch = {"e": {}, "g": {"b": b}, "a": a}
    columns, rows = format.pack(batch, (-1,), True)
    a[:] = b[:] = 0
    assert ([np.frombuffer(column, np.int64).tolist() for column in columns], rows) == ([[1, 2, 3], [7, 8]], 3)
    assert format.pack({**batch, "g": {"b": ints()}}, (-1,), False)[1] == 0
    for wrong in [
        *[{**batch, **change} for change in ({"z": a}, {"g": b}, {"g": {"c": b}}, {"e": {"b": b}}, {"a": {}})],
        *[{**batch, "g": {"b": rows}} for rows in (np.array(1), np.zeros(1 << 16, np.int64))],
        *[{**batch, "a": np.zeros((2, 2), np.int64)}, {"a": a, "g": {"b": b}}, [a, b], None],
    ]:
        with pytest.raises(NeedsChecking):
            format.pack(wrong, (-1,), False)
    with pytest.raises(NeedsChecking):
        kernels.BatchFormat((), None).pack({}, (1,), False)


def test_a_tensordict_is_a_batch_and_an_out():
    format = format_of(_native, Field("int64"), tree={"g": {"b": 0}})
    batch = TensorDict({"g": {"b": torch.arange(3)}}, [3])
    assert format.pack(batch, (-1,), False) == ([np.arange(3).tobytes()], 3)
    assert format.buffers(batch, (3,))[0] is batch["g", "b"]


@both
def test_an_out_is_exact_writable_and_no_mapped_file(kernels, tmp_path):
    format, out = format_of(kernels, Field("int64", (2,))), np.zeros((4, 2), np.int64)
    for good in (out[:3], out[1:].copy()):
        assert format.buffers(good, (3,))[0] is good
    md.save(tmp_path / "store", {"x": out[:3]})
    mapped = np.load(tmp_path / "store" / "x.npy", "r+")
    leaf, tensor = (md.open(tmp_path / "store", "r+", backend=backend)["x"] for backend in ("numpy", "torch"))
    for bad in [
        *[out, out[0], out[:3].view(np.uint64), frozen(out[:3]), 0, np.int64(0)],
        *[mapped, np.asarray(mapped)[:], leaf, np.asarray(leaf)[:], tensor, tensor.numpy(), np.asarray(tensor)],
    ]:
        with pytest.raises(NeedsChecking):
            format.buffers(bad, (3,))


@both
def test_no_call_keeps_or_drops_a_reference(kernels):
    dtype, tree = pickle.loads(pickle.dumps(np.dtype(np.int64))), {"g": {"x": 0}}
    array, tensor, far, found = ints(0, 1, 2), torch.arange(3), ints(0, 1, 9), np.zeros((3, 3), np.int64)
    selection, shape, leaves = Selection.run((3,), 0, ints(2, 1, 0)), (3,), (row_type(dtype, ()),)
    values = [
        array,
        tensor,
        far,
        array[::-1],
        np.int64(1),
        1000.5,
        10**30,
        [0, 1000],
        slice(1, None),
        array.astype("f"),
    ]
    batches = [{"g": {"x": value}} for value in values] + [TensorDict({"g": {"x": tensor}}, [3])]
    watched = [dtype, tree, tree["g"], selection, selection.base, selection.shape, found, leaves, *values, *batches]

    def use():
        format = kernels.BatchFormat(leaves, tree)
        table = kernels.AddressTable(format, [3, 1], 0)
        table.attach(0, [found[0].view(np.uint8).reshape(3, 8)], [])
        calls = [(format.pack, batch, shape, copy) for batch in batches for copy in (False, True)]
        calls += [(format.buffers, batch, shape) for batch in batches]
        for value in values:
            calls += [(kernels.pick, selection, value), (table.gather, value, None, True), (table.prefetch, value)]
            calls += [(table.gather, far % 3, [value]), (table.scatter, far % 3, [value])]
            calls += [(kernels.find_runs, ints(0, 3), ints(0, 0), 2, value, found)]
            calls += [(kernels.copy_spans, array, ints(0, 0, 0), value, found, ints(0, 0, 0))]
        for function, *arguments in calls:
            with contextlib.suppress(Exception):
                function(*arguments)

    def counts():
        # Python's cache of attributes keeps thousands of the strings that NumPy's C code looks them up by.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        return [sys.getrefcount(item) for item in watched], sys.getallocatedblocks()

    for _ in range(100):
        use()
    references, blocks = counts()
    for _ in range(200):
        use()
    after = counts()
    assert after[0] == references
    assert after[1] - blocks < 150
