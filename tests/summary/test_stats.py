import json
import statistics
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import memmapdict as md
from memmapdict.schema.dtypes import EXTENDED, PLAIN
from memmapdict.summary import stats as module
from memmapdict.summary.quantiles import Sketch

SHARES = (0.01, 0.1, 0.5, 0.9, 0.99)
NOISE = np.random.default_rng(0).standard_normal((24, 5, 3))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    for name, value in {"BLOCK_BYTES": 96, "_BAND": 2, "_CHUNK": 16}.items():
        monkeypatch.setattr(module, name, value)


def save(data, path="data", backend="numpy", **options):
    return md.save(path, data, sync=False, backend=backend, **options)


def check(found, values):
    """`values` is `[n]` or `[n, columns]`."""
    values = np.asarray(values, np.float64)
    assert found["count"] == len(values)
    for name in ("mean", "std", "min", "max"):
        assert found[name] == pytest.approx(getattr(values, name)(axis=0).tolist(), rel=1e-12, abs=1e-14), name
    assert found["quantiles"] == {str(share): np.quantile(values, share, axis=0).tolist() for share in SHARES}


def rank_errors(values, found, shares):
    """How far each share is from those that the figure found for it has among the finite values."""
    ordered = np.sort(values[np.isfinite(values)])
    below, upto = (ordered.searchsorted(found, side) / len(ordered) for side in ("left", "right"))
    return np.maximum(below - shares, shares - upto).clip(0)


VIEWS = {
    "store": lambda store: store,
    "reversed": lambda store: store[::-2],
    "subset": lambda store: store.subset([3, 3, 20, 1]),
    "one row": lambda store: store[7],
    "concat": lambda store: md.concat([store[:9], store[15:]]),
    "stack": lambda store: md.stack([store[:9], store[15:]]),
    "torch": lambda store: md.open(store.path, backend="torch"),
}


@pytest.mark.parametrize("name", VIEWS)
def test_every_view_and_kind_of_leaf_equals_numpy(name, small_pieces):
    boxes = [NOISE[row, : row % 5] for row in range(24)]
    data = {"n": np.arange(24), "next": {"x": NOISE}, "boxes": boxes, "flat": [each.ravel() for each in boxes]}
    view = VIEWS[name](save(data | {"text": ["a"] * 24}))
    rows, found = np.asarray(view["n"]).ravel(), md.stats(view)
    assert list(found) == list(data)
    check(found["n"], rows)
    check(found["next"]["x"], NOISE[rows].reshape(-1, 3))
    check(found["boxes"], np.concatenate([boxes[row] for row in rows]))
    check(found["flat"], np.concatenate([boxes[row] for row in rows]).ravel())


def test_episodes_count_as_their_steps_and_windows_as_what_they_read(small_pieces):
    boxes, x = [NOISE[row, : row % 5] for row in range(24)], NOISE[:, 0]
    data = {"g": {"x": x}, "n": np.arange(24), "boxes": boxes, "text": ["a"] * 24, "episode": np.arange(24) // 5}
    store = save(data | {"turned": [each.T for each in boxes]})
    episodes = store.episodes()
    for view, rows in (episodes, slice(None)), (episodes[2], slice(10, 15)), (episodes[:0], slice(0)):
        assert md.stats(view) == md.stats(store[rows])
    assert md.stats(episodes["g"], dim=0) == md.stats(store["g"])
    check(md.stats(episodes.subset([4, 0]))["g"]["x"], x[[20, 21, 22, 23, 0, 1, 2, 3, 4]])
    windows = episodes.windows({"g": [-1, 0], "boxes": [-1, 0], "turned": [-1, 0], "text": [0, 1]}, edge="repeat")
    found, rows = md.stats(windows), [row for step in range(24) for row in (step - (step % 5 > 0), step)]
    check(found["g"]["x"], x[rows])
    check(found["n"], np.arange(24))
    check(found["is_pad"]["g"], [[step % 5 == 0, False] for step in range(24)])
    check(found["boxes"], np.concatenate([boxes[row] for row in rows]))
    check(md.stats(windows, "turned", dim=-2)["turned"], np.concatenate([boxes[row] for row in rows]))
    assert md.stats(windows, "boxes", dim=0) == md.stats(windows, "boxes", dim=None)


def test_files_batch_dims_and_rings():
    np.save("plain.npy", NOISE)
    check(md.stats(md.open("plain.npy", backend="numpy"))["data"], NOISE.reshape(-1, 3))
    check(md.stats(save({"x": NOISE}, batch_size=[24, 5, 3]))["x"], NOISE.ravel())
    ring = md.ReplayBuffer("ring", 10, backend="numpy")
    for row in NOISE[:, 0]:
        ring.add({"x": row})
    check(md.stats(md.open("ring", backend="numpy"))["x"], NOISE[-10:, 0])
    with pytest.raises(TypeError, match=r"md\.open\(buffer\.path\)"):
        md.stats(ring)


@pytest.mark.parametrize("dim", [0, -3, 1, 2, None])
@pytest.mark.parametrize("subset", [False, True])
def test_any_row_dim_can_have_the_columns(dim, subset, small_pieces):
    images = NOISE.reshape(2, 3, 4, 15)
    store = save({"x": images, "sized": [images[0], images[1, :, :2, :7]], "n": [1, 2]})
    found = md.stats(store.subset([0, 1]) if subset else store, dim=dim)
    axis = None if dim is None else dim % 3 + 1
    check(found["x"], images.ravel() if dim is None else np.moveaxis(images, axis, -1).reshape(-1, images.shape[axis]))
    sized = np.concatenate([images[0].reshape(3, -1), images[1, :, :2, :7].reshape(3, -1)], axis=1).T
    check(found["sized"], sized if axis == 1 else sized.ravel())
    check(found["n"], [1, 2])


def test_every_dtype():
    values = np.array([[1, 2], [4, 1], [2, 2]])
    names = [name for name in (*PLAIN, *EXTENDED) if name != "bool"]
    data = {name: values.astype(getattr(ml_dtypes, name, name)) for name in names}
    found = md.stats(save(data | {"bool": values > 1, "turned": values * -1j}))
    check(found.pop("bool"), values > 1)
    for figures in found.values():
        check(figures, values)


def test_each_column_is_accurate_on_its_own_scale(small_pieces):
    noise = np.sort(NOISE.ravel())
    growing = noise * np.logspace(-300, 300, len(noise))
    floats = np.stack([1e15 + noise, noise * 4e307, noise * 1e-300, noise * 0 + 0.1, growing, growing[::-1]], axis=1)
    whole = (noise * 9).astype(np.int64)
    data = {"f": floats, "i": np.stack([whole - (2**63 - 100), whole + 2**62, whole * 2**57 + 1], axis=1)}
    for key, found in md.stats(save(data)).items():
        columns = data[key].T.tolist()
        assert (found["min"], found["max"]) == (list(map(min, columns)), list(map(max, columns)))
        assert found["mean"] == pytest.approx(list(map(statistics.mean, columns)), rel=1e-13, abs=0)
        assert found["std"] == pytest.approx(list(map(statistics.pstdev, columns)), rel=1e-13, abs=0)
    assert md.stats(save({"x": [-1.5e308, 1.5e308]}, "ends"))["x"]["quantiles"]["0.5"] == 0


def test_what_is_not_finite_is_counted_and_left_out(small_pieces):
    values = NOISE.reshape(-1, 3).copy()
    values[:50, 0], values[60, 0], values[61:63, 0], values[:, 2] = np.nan, np.inf, -np.inf, np.nan
    found = md.stats(save({"x": values}))["x"]
    assert (found["count"], found["nan"], found["inf"]) == (120, [50, 0, 120], [3, 0, 0])
    for column in range(2):
        finite = values[np.isfinite(values[:, column]), column]
        own = {name: found[name][column] for name in ("mean", "std", "min", "max")}
        quantiles = {name: figures[column] for name, figures in found["quantiles"].items()}
        check(own | {"count": len(finite), "quantiles": quantiles}, finite)
    assert {figures[2] for figures in (*map(found.get, ("mean", "std", "min")), *found["quantiles"].values())} == {None}


@pytest.mark.parametrize("rows", [0, 2])
def test_attrs_give_back_the_same(rows):
    fields = {"x": "float32[2]", "a": {"mean": "uint64", "none": "int8[3, 0]"}, "v": "bool[null, 2]", "text": "str"}
    store = md.create("data", fields, rows, backend="numpy")
    store["x"], store["a", "mean"] = [np.nan, 1e-7], 2**64 - 1
    store.attrs["stats"] = found = md.stats(store)
    assert md.open("data", backend="numpy").attrs["stats"] == found == json.loads(json.dumps(found, allow_nan=False))
    assert (found["x"]["count"], found["a"]["mean"]["max"]) == (rows, 2**64 - 1 if rows else None)
    assert (found["a"]["none"]["mean"], found["v"]["quantiles"]["0.5"]) == ([], [None, None])


def test_keys_and_quantiles_are_chosen():
    store = save({"x": [3, 1, 2], "g": {"y": [1, 2, 3], "text": list("abc")}})
    assert [list(md.stats(store, keys)) for keys in ("x", ("g", "y"), ["g", "x"], [])] == [["x"], ["g"], ["x", "g"], []]
    assert list(md.stats(store, "g")["g"]) == ["y"]
    assert md.stats(store, quantiles=np.array([1, 0.25, 0]))["x"]["quantiles"] == {"1.0": 3, "0.25": 1.5, "0.0": 1}
    assert md.stats(store, quantiles=())["x"]["quantiles"] == {}


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"keys": "z"}, KeyError, "'z'"),
        ({"keys": ["x", "text"]}, TypeError, "'text' holds text"),
        ({"dim": 1}, IndexError, r"'x' is int64\[2\], which has no dim 1"),
        *(({"quantiles": wrong}, ValueError, "from 0 to 1") for wrong in (0.5, [1, 99], [np.nan], "0.5")),
    ],
)
def test_refusals(options, kind, message):
    with pytest.raises(kind, match=message):
        md.stats(save({"x": [[1, 2]], "text": ["a"]}), **options)


def orders(count):
    rng, steps = np.random.default_rng(1), np.arange(count, dtype=np.float64)
    noise = rng.standard_normal(count)
    columns = [noise, steps, -steps, noise + steps / 1000, steps % 256, rng.standard_cauchy(count), noise.round()]
    columns += [np.where(rng.random(count) < share, noise, np.nan) for share in (0.001, 0.02, 0.55)]
    return np.stack([*columns, np.where(steps > count * 0.9, steps, np.nan)])


@pytest.mark.parametrize("count", [257, 1100, 4097, 100_003])
def test_the_smallest_sketch_keeps_its_bound_in_any_order(count):
    columns, shares = orders(count), np.linspace(0, 1, 101)
    sketch = Sketch(len(columns), columns.dtype, 256)
    for chunk in np.array_split(columns, 7, axis=1):
        sketch.add(chunk)
    for column, found in zip(columns, sketch.quantiles(shares).T, strict=True):
        finite = column[np.isfinite(column)]
        if len(finite) > 128:
            assert rank_errors(column, found, shares).max() < (5 if len(finite) == count else 10) / 256
        elif len(finite):
            assert np.array_equal(found, np.quantile(finite, shares))


def test_quantiles_are_exact_up_to_the_stated_count_and_close_beyond():
    columns = orders(300_000)[:8]
    store = save({"x": columns.T})
    check(md.stats(save({"x": columns[0, :65_536]}, "exact"))["x"], columns[0, :65_536])
    found = md.stats(store)["x"]["quantiles"]
    assert found == md.stats(md.concat([store[:1234], store[1234:]]))["x"]["quantiles"]
    for column, figures in zip(columns[:7], np.array(list(found.values())).T, strict=False):
        assert rank_errors(column, figures, np.array(SHARES)).max() < 5 / 65_536
    assert [figures[7] for figures in found.values()] == np.nanquantile(columns[7], SHARES).tolist()


def test_wide_leaves_have_columns_up_to_what_attrs_hold():
    values = np.random.default_rng(2).standard_normal((3, 65_537), np.float32)
    store = save({"wide": values[:, :600], "wider": values})
    with pytest.warns(RuntimeWarning, match="'wider' has 65,537 columns"):
        found = md.stats(store)
    check(found["wide"], values[:, :600])
    assert found["wider"] == md.stats(store, "wider", dim=None)["wider"]
    assert found["wider"]["mean"] == pytest.approx(values.mean(dtype=np.float64))


def test_a_large_leaf_takes_little_memory():
    store = md.create("large", {"x": "float32[4]"}, 1 << 22, sparse=True, backend="numpy")
    tracemalloc.start()
    try:
        assert md.stats(store)["x"]["count"] == 1 << 22
        assert tracemalloc.get_traced_memory()[1] < store.nbytes / 6
    finally:
        tracemalloc.stop()
