import functools
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from support.formats import assert_holds, narrow_mat5, save_mat73

import memmapdict as md

X = np.arange(120).reshape(4, 3, 2, 5)


def save_mat5(path, variables, **options):
    def cell(value):
        if isinstance(value, dict):
            return {name: cell(item) for name, item in value.items()}
        if not isinstance(value, list):
            return value
        array = np.empty((len(value), 1), object)
        for at, item in enumerate(value):
            array[at, 0] = cell(item)
        return array

    scipy.io.savemat(path, cell(variables), **options)


@pytest.fixture(params=["v6", "v7", "v7.3", "v7.3 compressed"])
def save(request, small_blocks):
    writer, options = {
        "v6": (save_mat5, {}),
        "v7": (save_mat5, {"do_compression": True}),
        "v7.3": (save_mat73, {}),
        "v7.3 compressed": (save_mat73, {"compression": "gzip"}),
    }[request.param]
    return functools.partial(writer, "a.mat", **options)


def test_arrays_keep_their_axes_and_classes(save):
    names = ["float64", "float32", "int8", "uint16", "int64", "uint64"]
    data = {name: X.astype(name) for name in names} | {"logical": X > 9, "empty": np.zeros((4, 0), np.int16)}
    data |= {"s": {"z": X * (1 + 2j), "inner": {"z": (X * 1j).astype(np.complex64), "mask": X[:, :, 0, 0] > 9}}}
    save(data | {"title": "naïve"})
    with pytest.raises(md.FormatError, match="memmapdict convert"):
        md.open("a.mat")
    store = md.convert("a.mat", "a")
    assert_holds(store, data)
    assert (store.batch_size, store.attrs) == ((4,), {"title": "naïve"})


def test_the_rows_can_be_along_any_axis(save):
    images, labels = X.astype(np.uint8), np.arange(5.0)[:, None]
    save({"images": images, "labels": labels, "count": np.array([[5.0]])})
    store = md.convert("a.mat", "a", keys=["images", "labels"], axis={"images": -1})
    assert store.batch_size == (5,)
    assert_holds(store, {"images": np.moveaxis(images, -1, 0), "labels": labels})


def test_a_vector_of_cells_has_a_row_for_each(save):
    same = list(X[:3].astype(np.float32))
    boxes = [np.ones((2, 4), np.int16), np.zeros((0, 0)), np.ones((1, 4), np.int16)]
    save({"same": same, "boxes": boxes, "names": ["a", "", "éé"], "steps": [{"obs": one} for one in same]})
    boxes[1] = boxes[1].astype(np.int16)
    expected = {"same": np.stack(same), "boxes": boxes, "names": ["a", "", "éé"], "steps": {"obs": np.stack(same)}}
    assert_holds(md.convert("a.mat", "a", backend="numpy"), expected)


def test_struct_arrays_and_char_matrices_as_scipy_reads_them():
    steps = np.array([(X[0], "a"), (X[1], "bc")], [("obs", object), ("name", object)])
    scipy.io.savemat("a.mat", {"steps": steps, "codes": np.array(["ab", "cd"])})
    loaded = scipy.io.loadmat("a.mat")
    steps = {"obs": np.stack(loaded["steps"]["obs"][0]), "name": [name.item() for name in loaded["steps"]["name"][0]]}
    assert_holds(md.convert("a.mat", "a"), {"steps": steps, "codes": loaded["codes"].tolist()})


@pytest.mark.parametrize("order", "<>")
def test_a_double_that_is_stored_as_small_integers_stays_a_double(order):
    narrow_mat5(Path("a.mat"), "values", X, order)
    assert_holds(md.convert("a.mat", "a"), {"values": scipy.io.loadmat("a.mat", mat_dtype=True)["values"]})
    assert md.open("a").schema["values"].dtype == "float64"


def test_what_has_no_rows_of_plain_values_is_named():
    save_mat5("a.mat", {"x": X, "sparse": scipy.sparse.eye(3, format="csc"), "mixed": ["a", X]}, do_compression=True)
    with pytest.raises(md.FormatError, match=r"'sparse' is a sparse matrix.*'mixed' mixes"):
        md.convert("a.mat", "a")
    assert_holds(md.convert("a.mat", "a", keys=["x"]), {"x": X})


def test_a_wrong_checksum_is_found(small_blocks):
    scipy.io.savemat("a.mat", {"x": np.arange(4000.0).reshape(2, -1)}, do_compression=True)
    data = Path("a.mat").read_bytes()
    Path("a.mat").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(md.FormatError, match="data check"):
        md.convert("a.mat", "a")
