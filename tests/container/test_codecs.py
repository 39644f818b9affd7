"""Compressed leaves in handles and views, where the test against NumPy cannot tell: loss, files, refusals and cost."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import container as c

import memmapdict as md
from memmapdict.compression import images, zstd
from memmapdict.container.leaf_bytes import stored_nbytes_of

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 2, 3, 3), np.uint8).repeat(4, 1).repeat(4, 2)


def saved(path, codec, rows=PIXELS, **options):
    data = {"image": rows, "episode": np.arange(len(rows)) // 3}
    return md.save(path, data, sync=False, codec={"image": codec}, **options)


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows in each call of zstd's decoder."""
    counts, decode = [], zstd.decode

    def counting(decodings):
        counts.append(sum(len(decoding.entries) for decoding in decodings))
        decode(decodings)

    monkeypatch.setattr(zstd, "decode", counting)
    return counts


def round_trip(field, rows):
    """What the codec alone makes of some rows."""
    data, entries = images.encode(field, rows, np.empty((len(rows), 0), np.int64))
    images.decode([images.Decoding(field, data, entries, out := np.empty_like(rows))])
    return out


def test_every_view_of_a_jpeg_leaf_gives_what_the_codec_does(tmp_path, backend):
    store = saved(tmp_path / "jpeg", "jpeg", backend=backend)
    lossy, leaf = round_trip(store.schema["image"], PIXELS), store["image"]
    assert (lossy != PIXELS).any() and isinstance(leaf, md.Leaf) and leaf.nbytes == lossy.nbytes
    for index in np.s_[3, ..., [4, 0, 4], ::-2, (3, slice(2, 5)), (slice(None), 0), (..., 1), ([1, 2], [3, 4])]:
        c.assert_leaf(leaf[index], lossy[index])
    c.assert_leaf(list(leaf), list(lossy))
    c.assert_leaf(pickle.loads(pickle.dumps(leaf[:, 1])), lossy[:, 1])
    c.assert_leaf(md.open(store.path, io="pread")[[5, 1]]["image"], lossy[[5, 1]])
    c.assert_leaf(store.select("image").flatten(0, 1)[[9, 47]]["image"], lossy.reshape(48, 12, 3)[[9, 47]])
    c.assert_leaf(store.episodes()[1]["image"], lossy[3:])
    c.assert_leaf(store.episodes().windows(2)[[1, 2]]["image"], lossy[[[1, 2], [3, 4]]])
    both = md.concat([store, saved(tmp_path / "plain", None, backend=backend)])
    c.assert_leaf(both[[7, 1]]["image"], np.stack([PIXELS[1], lossy[1]]))
    assert md.stats(store, "image")["image"]["mean"] == pytest.approx(lossy.mean((0, 1, 2)))


@pytest.mark.parametrize("rows", [PIXELS, [PIXELS[0], PIXELS[1, :4]]], ids=["dense", "variable"])
def test_a_part_of_a_jpeg_row_cannot_be_written(tmp_path, rows):
    store = saved(tmp_path / "jpeg", "jpeg", rows)
    files = store.encoded("image").tolist()
    for handle in (store, md.concat([store, saved(tmp_path / "png", "png", rows)])):
        with pytest.raises(PermissionError, match="would lose quality in the rest"):
            handle["image"][1, :2] = 0
        with pytest.raises(PermissionError, match="would lose quality in the rest"):
            handle.select("image").flatten(0, 1)[0] = 0
    assert store.encoded("image").tolist() == files
    store["image"][1] = PIXELS[2] * 0
    assert not store[1]["image"].any()


@pytest.mark.parametrize("rows", [PIXELS, [PIXELS[0], PIXELS[1, :4]]], ids=["dense", "variable"])
def test_one_row_is_a_real_array_that_refuses_writes(tmp_path, backend, rows):
    store = saved(tmp_path / "zstd", "zstd", rows, backend=backend)
    for row in (store[1]["image"], store["image"][1], store.windows({"episode": 1})[1]["image"]):
        assert isinstance(row, torch.Tensor if backend == "torch" else np.ndarray)
        c.assert_leaf(row, rows[1])
        with pytest.raises((PermissionError, ValueError), match=r"Assign to the leaf|read-only"):
            row[0] += 1
    with pytest.raises(TypeError, match="not one tensor on a file"):
        store[1].as_tensordict()


def test_operators_in_place_reach_the_store(tmp_path, backend):
    store, expected = saved(tmp_path / "png", "png", backend=backend), PIXELS.copy()
    for leaf in (store["image"], expected):
        leaf += 1
        leaf[3, 2:5] *= 2
        leaf[:, 0] -= 3
        leaf[[4, 1], :, 2] //= 2
        leaf[:, 1][2:, ::2][..., 0] = 9
    c.assert_leaf(md.open(store.path)["image"], expected)


def test_parts_of_a_row_that_a_join_has_twice_are_all_written(tmp_path):
    store = md.save(tmp_path / "store", {"x": np.zeros((2, 3), int)}, sync=False, codec={"x": "zstd"})
    md.concat([store, md.open(store.path, "r+")])["x"][[0, 2, 2, 0], [0, 1, 2, 2]] = [1, 2, 3, 4]
    assert store["x"].tolist() == [[1, 2, 4], [0, 0, 0]]


@pytest.mark.parametrize("size", [40, None])
def test_threads_that_write_other_parts_of_a_row_lose_nothing(tmp_path, size):
    store = md.create(tmp_path / "store", {"x": {"dtype": "int64", "shape": [size], "codec": "zstd"}}, 1)
    store[0] = {"x": np.zeros(40, int)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda at: store["x"].__setitem__((0, at), at), range(40)))
    assert store[0]["x"].tolist() == list(range(40))


@pytest.mark.parametrize("varies", [False, True])
def test_a_batch_of_tokens_decodes_each_row_once(tmp_path, decoded, varies):
    rows = [np.arange(8.0).reshape(4, 2) + 10 * row for row in range(5)]
    schema = {"x": {"dtype": "float64", "shape": [None if varies else 4, 2], "codec": "zstd"}}
    with md.ReplayBuffer(tmp_path / "ring", 4, schema) as buffer:
        buffer.extend({"x": rows})
    tokens = md.open(tmp_path / "ring").flatten(0, 1)
    c.assert_leaf(tokens[[15, 0, 13, 2, 15]]["x"], np.concatenate(rows[1:])[[15, 0, 13, 2, 15]])
    assert decoded == [2]
    assert [len(steps) for steps in tokens.episodes()["x"]] == [4] * 4
    md.ReplayBuffer(tmp_path / "ring").add({"x": rows[0]})
    with pytest.raises(IndexError, match="overwritten after it was opened"):
        tokens[[0]]


def test_tokens_notice_a_row_of_another_length(tmp_path):
    store = md.save(tmp_path / "store", {"x": [[1, 2], [3]]}, sync=False, codec={"x": "zstd"})
    tokens = store.flatten(0, 1)
    store[0] = {"x": [4]}
    assert tokens[[2]]["x"].tolist() == [3]
    with pytest.raises(md.SchemaError, match="Call flatten again"):
        tokens[[0]]


def test_flattened_views_join_with_any_others(tmp_path):
    x = np.arange(12).reshape(3, 4)
    packed, plain = (
        md.save(tmp_path / str(codec), {"x": x}, sync=False, codec={"x": codec}) for codec in ("zstd", None)
    )
    joined = md.concat([plain.flatten(0, 1), packed[1:].flatten(0, 1)])
    assert joined[[19, 0, 12]]["x"].tolist() == [11, 0, 4]
    assert [len(steps) for steps in joined.episodes()["x"]] == [4] * 5
    with pytest.raises(PermissionError, match="Join first"):
        joined[0] = 1
    episodes = packed.flatten(0, 1).episodes(ends=[5, 7]).subset([2, 0])
    assert [len(steps) for steps in episodes.flatten(0, 1).episodes()["x"]] == [5, 5]


def test_episodes_and_windows_have_no_codec_but_their_steps_do(tmp_path):
    store = saved(tmp_path / "store", "png")
    episodes = store.episodes()
    views = episodes, episodes.windows(2), episodes.windows({"episode": 2}), episodes.flatten(0, 1)
    assert [view.schema["image"].codec for view in views] == [None, None, None, store.schema["image"].codec]
    assert episodes.subset([1, 0]).flatten(0, 1).encoded("image")[0] == store[3].encoded("image")


@pytest.mark.parametrize("codecs", [["zstd", "zstd"], ["zstd", "zstd", None]], ids=["alike", "mixed"])
def test_a_join_of_stores_with_dictionaries_of_their_own(tmp_path, codecs):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (len(codecs), 1, 128), np.uint8).repeat(2000, 1)
    data[..., :4] = rng.integers(0, 256, (len(codecs), 2000, 4))
    stores = [md.save(tmp_path / str(n), {"x": data[n]}, sync=False, codec=codec) for n, codec in enumerate(codecs)]
    first, second = (np.load(store.path / "x@dictionary.npy").tobytes() for store in stores[:2])
    assert first and second and first != second
    joined, expected = md.concat(stores)["x"], data.reshape(-1, 128)
    for leaf in (joined, expected):
        leaf[[-1, 1999, 2000, 0], 100] = 7
        leaf[1990:2010] = leaf[2009:1989:-1]
    c.assert_leaf(joined, expected)


def test_encoded_gives_the_files_of_any_view(tmp_path, backend):
    jpeg, png = (saved(tmp_path / codec, codec, backend=backend) for codec in ("jpeg", "png"))
    leaf = jpeg.encoded("image")
    files = leaf.tolist()
    assert (type(leaf), leaf.shape, leaf.dtype) == (md.Leaf, (6,), bytes)
    assert b"".join(files) == np.load(jpeg.path / "image@values.npy").tobytes()
    assert leaf[[4, 1]] == [files[4], files[1]] and leaf[2] == files[2] and leaf[[]] == []
    assert jpeg[::-2].encoded("image").tolist() == pickle.loads(pickle.dumps(leaf[::-2])).tolist() == files[::-2]
    both = md.stack([jpeg, png], 1).subset([5, 0]).encoded("image")
    assert both.tolist() == [[files[row], png[row].encoded("image")] for row in (5, 0)]
    assert both[0, 1].startswith(b"\x89PNG") and both[[]] == []
    copy = md.save(tmp_path / "files", {"file": leaf}, sync=False)
    assert copy.schema["file"].dtype == "bytes" and copy["file"].tolist() == files
    with pytest.raises(PermissionError, match="encoded images are read-only"):
        leaf[0] = files[1]


def test_a_copy_has_the_same_files(tmp_path, monkeypatch):
    store = saved(tmp_path / "jpeg", "jpeg")
    files = store.encoded("image").tolist()
    c.lower(monkeypatch, BLOCK_BYTES=1000, BLOCK_ROWS=4)
    copy = md.save(tmp_path / "copy", md.concat([store[::-1], store]).select("image"), sync=False)
    copy[6:] = copy[:6]
    assert copy.encoded("image").tolist() == files[::-1] * 2


def test_a_file_can_be_assigned_in_any_way(tmp_path):
    store = saved(tmp_path / "jpeg", "jpeg")
    file = store[5].encoded("image")
    store[0]["image"] = {"bytes": file, "path": None}
    store.set_at_("image", {"bytes": file, "path": "a.jpg"}, 1)
    store["image"][2] = store[3]["image"] = file
    store["image"][4] = {"bytes": file, "path": None}
    assert store.encoded("image").tolist() == [file] * 6


def test_encoded_checks_each_row(tmp_path):
    store = saved(tmp_path / "jpeg", "jpeg")
    np.load(store.path / "image@values.npy", mmap_mode="r+")[-9] ^= 1
    for handle in (store, md.concat([store, saved(tmp_path / "png", "png")])):
        assert len(handle.encoded("image")[[0, 4]]) == 2
        with pytest.raises(md.FormatError, match="row 5 of 'image' is damaged"):
            handle.encoded("image")[[0, 5]]


def test_encoded_says_why_a_leaf_has_no_files(tmp_path):
    png, packed = saved(tmp_path / "png", "png"), saved(tmp_path / "zstd", "zstd")
    for handle, key, why in [
        (png, "episode", "it has no codec"),
        (packed, "image", "need the store's dictionary"),
        (md.concat([png, packed]), "image", "in a member of this join"),
        (png.episodes(), "image", r"flatten\(0, 1\)"),
        (md.save(tmp_path / "nested", {"g": png}, sync=False), "g", "is a group"),
    ]:
        with pytest.raises(TypeError, match=why):
            handle.encoded(key)
    with pytest.raises(KeyError, match="Did you mean 'image'"):
        png.encoded("imag")


def test_stored_sizes(tmp_path):
    store, plain = saved(tmp_path / "png", "png"), saved(tmp_path / "plain", None)
    sizes = list(map(len, store.encoded("image")))
    for view, size in [
        (store, sum(sizes)),
        (store.subset([1, 1]), 2 * sizes[1]),
        (store.episodes()[1:], sum(sizes[3:])),
        (md.concat([store, plain]), sum(sizes) + PIXELS.nbytes),
        (plain, PIXELS.nbytes),
    ]:
        assert stored_nbytes_of(view._lazy_leaves()[0]["image",]) == size
    assert store.nbytes == plain.nbytes


def test_the_codec_is_shown_and_follows_its_key(tmp_path):
    store = saved(tmp_path / "store", "zstd")
    old = store["image"][:, 0]
    assert "uint8[6, 8, 12, 3] zstd" in repr(store) and "zstd" in store._repr_html_()
    store.rename_key_("image", ("next", "image"))
    assert repr(store["next", "image"]) == "Leaf(('next', 'image'), uint8[6, 8, 12, 3] zstd)"
    c.assert_leaf(md.open(store.path)["next", "image"], PIXELS)
    del store["next"]
    assert not list(store.path.rglob("image*"))
    with pytest.raises(KeyError, match="removed or renamed"):
        old.tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_decodes_into_its_buffers(tmp_path, workers):
    store = md.concat([saved(tmp_path / "zstd", "zstd"), saved(tmp_path / "png", "png")])
    for view, expected in [
        (store, PIXELS[[*range(6)] * 2]),
        (store.select("image").flatten(0, 1)[:12], PIXELS.reshape(48, 12, 3)[:12]),
    ]:
        numbered = md.save(tmp_path / "numbers", {"n": np.arange(12)}, overwrite=True, sync=False)
        order = [batch["n"] for batch in md.Loader(numbered, 5, shuffle=True, seed=1, block=2)]
        buffers = [view[[0] * 5].share_memory_() for _ in range(3)]
        loader = md.Loader(view, 5, shuffle=True, seed=1, block=2, workers=workers, buffers=buffers)
        for batch, rows in zip(loader, order, strict=True):
            c.assert_leaf(batch["image"], expected[rows.numpy()])


def test_torch_collates_compressed_rows(tmp_path):
    stores = [saved(tmp_path / str(codec), codec) for codec in ("zstd", None)]
    (batch,) = torch.utils.data.DataLoader(torch.utils.data.ConcatDataset(stores), 12)
    c.assert_leaf(batch["image"], PIXELS[[*range(6)] * 2])
    c.assert_leaf(torch.utils.data.default_collate([row.to_dict() for row in stores[0]])["image"], PIXELS)
