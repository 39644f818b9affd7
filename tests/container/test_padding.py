"""Padding on the left, and the sizes of variable rows."""

import numpy as np
import pytest
import torch

import memmapdict as md
from memmapdict.schema import Field


def left_padded(rows, room, fill):
    return [
        np.pad(row, [(gap, 0) for gap in np.subtract(room, row.shape)], constant_values=fill).tolist() for row in rows
    ]


@pytest.mark.parametrize("shape", [(None,), (None, 2), (2, None), (None, None)])
def test_left_padding_goes_before_the_values(tmp_path, backend, shape):
    rows = [
        np.arange(1, 19).reshape(6, 3)[: shape[0] or a, : shape[-1] or b] for a, b in [(3, 1), (0, 0), (1, 3), (6, 2)]
    ]
    rows = [row[:, 0] if row.size else row.ravel() for row in rows] if len(shape) == 1 else rows
    md.create(tmp_path / "s", {"x": Field("int64", shape)}).extend({"x": rows})
    store, picked = md.open(tmp_path / "s", backend=backend), [2, 1, 0]
    right, left = store.read(picked, pad=-1), store.read(picked, pad={"x": -1}, padding_side="left")
    assert left["x"].tolist() == left_padded([rows[at] for at in picked], right["x"].shape[1:], -1)
    assert left["sizes"]["x"].tolist() == right["sizes"]["x"].tolist()
    out = store.read([3, 2, 3], pad=7)
    store.read(picked, out=out, pad=-1, padding_side="left")
    assert out["x"].tolist() == left_padded([rows[at] for at in picked], out["x"].shape[1:], -1)
    assert out["sizes"]["x"].tolist() == right["sizes"]["x"].tolist()
    assert len(store.read([], pad=0, padding_side="left")["x"]) == 0


def test_left_padded_episodes_end_together_and_their_sizes_follow(tmp_path):
    steps = md.save(tmp_path / "s", {"r": [1, 2, 3], "t": [[1], [2, 3], [4]], "episode": [0, 0, 1]}, sync=False)
    episodes = steps.episodes().exclude("episode")
    batch = episodes.read(pad=0, padding_side="left")
    assert batch["r"].tolist() == [[1, 2], [0, 3]]
    assert batch["t"].tolist() == [[[0, 1], [2, 3]], [[0, 0], [0, 4]]]
    assert batch["sizes", "t"].tolist() == [[[1], [2]], [[0], [1]]]
    episodes.read([1, 1], out=batch, pad=9, padding_side="left")
    assert batch["t"][0].tolist() == [[9, 9], [9, 4]] and batch["sizes", "t"][0].tolist() == [[0], [1]]
    windows = steps.episodes().windows({"t": [-1, 0]}, edge=0).read([0, 1], pad=9, padding_side="left")
    assert windows["t"].tolist() == [[[9, 9], [9, 1]], [[9, 1], [2, 3]]]
    assert windows["is_pad", "t"].tolist() == [[True, False], [False, False]]


def test_a_side_that_cannot_be(mixed):
    with pytest.raises(ValueError, match='must be "right" or "left", not \'both\''):
        mixed.read(pad=0, padding_side="both")
    with pytest.raises(ValueError, match="needs `pad`"):
        mixed.read(padding_side="left")
    with pytest.raises(md.SchemaError, match="cannot be padded with -1"):
        mixed.read(pad=-1, padding_side="left")


def test_sizes_of_each_kind_of_leaf(mixed, backend):
    store = md.open(mixed.path, backend=backend)
    sizes = store["tokens"].sizes
    assert type(sizes) is (np.ndarray if backend == "numpy" else torch.Tensor) and "int64" in str(sizes.dtype)
    assert sizes.tolist() == [[2], [0], [3], [1]]
    assert store["mask"].sizes.tolist() == [[1, 4], [2, 3], [3, 2], [4, 1]]
    assert store["g", "text"].sizes.tolist() == [[1], [0], [3], [1]]
    assert store[::-1]["n"].sizes.shape == (4, 0) and store[:0]["mask"].sizes.shape == (0, 2)
    sizes[:] = 9
    assert store["tokens"].sizes[0] == 2


def test_sizes_are_those_of_a_padded_batch_through_every_view(tmp_path):
    data = {"x": [np.ones((row % 3 + 1, 5 - row), "uint8") for row in range(5)], "episode": [0, 0, 0, 1, 1]}
    plain, packed = (md.save(tmp_path / str(codec), data, codec=codec, sync=False) for codec in (None, {"x": "png"}))
    both = md.concat([packed, plain])
    ring = md.ReplayBuffer(
        tmp_path / "ring", 3, schema=md.Schema({"x": Field("uint8", (None, None), max_shape=(3, 5))})
    )
    ring.extend({"x": data["x"][:2]})
    ring.extend({"x": data["x"][2:]})
    views = [packed, both, both[::-3], both.subset([[9, 0], [4, 4]]), md.stack([plain, packed], 1), md.open(ring.path)]
    views += [both.episodes().flatten(0, 1), both.episodes().windows({"episode": [0, 1]}, edge=0)]
    for view in views:
        assert view["x"].sizes.tolist() == view.read(pad=0)["sizes", "x"].tolist()
    for edge in (0, "repeat"):
        windows = both.episodes().windows({"x": [1, 2]}, edge=edge)
        assert windows["x"].sizes.tolist() == windows.read(pad=0)["sizes", "x"].amax(1).tolist()
    assert both.episodes()[1:3]["x"].sizes.tolist() == [[2, 2, 2], [3, 3, 5]]
    assert both.episodes()["episode"].sizes.tolist() == [[3], [2], [3], [2]]
    assert packed.encoded("x").sizes.tolist() == [[len(file)] for file in packed.encoded("x")]


def test_sizes_decode_nothing(tmp_path):
    store = md.save(tmp_path / "s", {"x": [np.arange(40), np.arange(7)]}, codec="zstd", sync=False)
    (values,) = store.path.glob("**/*values*")
    with values.open("r+b") as file:
        file.seek(-8, 2)
        file.write(b"damaged!")
    with pytest.raises(md.FormatError):
        store.read()
    assert store["x"].sizes.tolist() == [[40], [7]]
