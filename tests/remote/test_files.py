"""`.npy` and safetensors files on a web server. What the same files give on a disk is the oracle."""

import io
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save as safetensors_of
from support.server import Response

import memmapdict as md

ROWS = np.arange(60, dtype="f4").reshape(10, 2, 3)
PAGE = b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>\n"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def records(align):
    array = np.zeros(5, np.dtype([("flag", "u1"), ("x", "f8", (2,))], align=align))
    array["flag"], array["x"] = range(5), np.arange(10).reshape(5, 2)
    return array


def unaligned():
    header = {
        "a": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "b": {"dtype": "F64", "shape": [3], "data_offsets": [3, 27]},
    }
    text = json.dumps(header).encode().ljust(201)
    return len(text).to_bytes(8, "little") + text + b"\1\2\3" + np.array([0.5, 1.5, 2.5]).tobytes()


FILES = {
    "plain.npy": npy(ROWS),
    "no suffix": npy(ROWS),
    # These two go on past what is fetched with a header.
    "fortran.npy": npy(np.asfortranarray(np.arange(80_000).reshape(-1, 400))),
    "big_endian.npy": npy(np.arange(80_000, dtype=">i8")),
    "no_rows.npy": npy(ROWS[:0]),
    "scalar.npy": npy(np.float64(3)),
    "text.npy": npy(np.array(["a", "bé"])),
    "records.npy": npy(records(True)),
    "packed.npy": npy(records(False)),
    "objects.npy": npy(np.array([{}])),
    "empty.npy": b"",
    "cut_header.npy": npy(ROWS)[:40],
    "cut_data.npy": npy(ROWS)[:-1],
    "misnamed.npy": safetensors_of({"x": ROWS}),
    "rows.safetensors": safetensors_of({"x": ROWS, "y": np.arange(10)}, {"by": "me"}),
    "weights.safetensors": safetensors_of({"w": ROWS, "one": np.array(1.0), "none": np.zeros((0, 2))}),
    "long_header.safetensors": safetensors_of({"x": ROWS}, {"text": "a" * 70_000}),
    "unaligned.safetensors": unaligned(),
    "cut_header.safetensors": safetensors_of({"x": ROWS})[:30],
    "cut_data.safetensors": safetensors_of({"x": ROWS})[:-1],
    "empty.safetensors": b"",
}


def held(store):
    batch = store.read()
    return store.schema, {key: leaf.tolist() if hasattr(leaf, "dtype") else leaf for key, leaf in batch.items()}


def outcome(call):
    """What a store holds, or the error less its places."""
    try:
        return held(call())
    except md.FormatError as error:
        return type(error), re.sub(r"\S*/|memmapdict convert .*", "", str(error))


def serve(web, name, data):
    (web.folder / name).parent.mkdir(exist_ok=True)
    (web.folder / name).write_bytes(data)
    return f"{web.url}/{name}"


def test_a_file_opens_and_converts_as_on_a_disk(web):
    for name, data in FILES.items():
        url, path = serve(web, name, data), web.folder / name
        for call in (md.open, lambda source, **more: md.convert(source, "out", overwrite=True, **more)):
            assert outcome(lambda: call(url, backend="numpy")) == outcome(lambda: call(path, backend="numpy")), name  # noqa: B023


def test_only_the_rows_that_are_read_are_fetched(web):
    rows = np.arange(1 << 19).reshape(-1, 128)
    store = md.open(serve(web, "a.npy", npy(rows)), backend="numpy")
    assert np.array_equal(store[[4000, 2000]]["data"], rows[[4000, 2000]])
    assert web.totals().sent < rows.nbytes / 8
    assert np.array_equal(pickle.loads(pickle.dumps(store))[[4000, 2000]]["data"], rows[[4000, 2000]])
    assert web.totals().requests == 0


def checkpoint(web, second="model-2.safetensors"):
    serve(web, "model/model-1.safetensors", safetensors_of({"a.w": ROWS}))
    serve(web, "model/model-2.safetensors", safetensors_of({"b.w": np.arange(3)}))
    index = {"metadata": {"total_size": 264}, "weight_map": {"a.w": "model-1.safetensors", "b.w": second}}
    return serve(web, "model/model.safetensors.index.json", json.dumps(index).encode())


def test_a_sharded_checkpoint_opens_by_its_index_or_its_folder(web):
    index, expected = checkpoint(web), held(md.open(web.folder / "model", backend="numpy"))
    for url in (index, f"{web.url}/model", f"{web.url}/model/"):
        assert held(pickle.loads(pickle.dumps(md.open(url, backend="numpy")))) == expected
    for listing in (403, Response(200, {"content-type": "text/html"}, PAGE)):
        web.rule = lambda request, listing=listing: listing if request.path == "/model" else None
        assert held(md.convert(f"{web.url}/model", "out", overwrite=True, backend="numpy")) == expected
    assert np.array_equal(md.load(index, backend="numpy")["a.w"], ROWS)
    faults = {"gone.safetensors": "is missing", "../x.safetensors": "outside its folder", "x.bin": "Download"}
    for name, problem in faults.items():
        with pytest.raises(md.FormatError, match=problem):
            md.open(checkpoint(web, name))


def test_files_join_convert_and_export(web):
    urls = [serve(web, f"part-{at}.npy", npy(ROWS[at * 5 :][:5])) for at in range(2)]
    assert np.array_equal(md.concat(urls, backend="numpy")[[9, 0]]["data"], ROWS[[9, 0]])
    for source in (urls, f"{web.url}/part-{{0..1}}.npy", [urls[0], web.folder / "part-1.npy"]):
        assert np.array_equal(md.convert(source, "out", overwrite=True, backend="numpy")["data"], ROWS)
    assert md.convert(urls, "steps", episodes=True, backend="numpy")["episode"].tolist() == [0] * 5 + [1] * 5
    md.save(web.folder / "store", {"x": ROWS}, backend="numpy").close()
    assert np.array_equal(md.convert(f"{web.url}/store", "copy", backend="numpy")["x"], ROWS)
    for source, key, expected in [(urls[1], "data", ROWS[5:]), (f"{web.url}/store", "x", ROWS)]:
        md.export(source, "out.npz", overwrite=True)
        with np.load("out.npz") as arrays:
            assert np.array_equal(arrays[key], expected)


def test_raw_bytes_go_by_a_schema(web):
    url = serve(web, "raw/x.bin", ROWS.tobytes())
    serve(web, "raw/y.npy", npy(np.arange(10)))
    store = md.open(url, schema={"x": "float32[2, 3]"}, backend="numpy")
    assert np.array_equal(pickle.loads(pickle.dumps(store))[[7, 1]]["x"], ROWS[[7, 1]])
    with pytest.raises(md.FormatError, match="not a whole number"):
        md.open(url, schema={"x": "float32[7]"})
    schema = md.Schema({"x": {"dtype": "float32", "shape": [2, 3], "file": "x.bin"}, "y": "int64"})
    serve(web, "raw/schema.yaml", schema.to_yaml().encode())
    expected = held(md.open(web.folder / "raw", backend="numpy"))
    assert held(md.open(f"{web.url}/raw", backend="numpy")) == expected
    assert held(md.convert(f"{web.url}/raw", "out", backend="numpy"))[1] == expected[1]


def test_a_file_that_changes_is_an_error_until_refresh(web):
    store = md.open(serve(web, "a.npy", npy(np.zeros(100_000))), backend="numpy")
    serve(web, "a.npy", npy(np.ones(100_001)))
    with pytest.raises(md.FormatError, match=r"a\.npy.*changed"):
        store[[90_000]]
    assert len(store.refresh()) == 100_001
    assert store[[0, 90_000]]["data"].tolist() == [1, 1]


def test_what_cannot_be_read_at_a_url_says_what_to_do(web):
    refusals = {
        "a.parquet": (b"PAR1" + bytes(200), "named as a Parquet table.*Download"),
        "a.pt": (b"PK\3\4" + bytes(200), r"named as a torch\.save file.*Download"),
        "a.tar": (bytes(600), "named as a tar archive.*Download"),
        "a.bin": (bytes(range(256)), "Download.*schema="),
        "page.npy": (PAGE, "is a web page.*/resolve/"),
        "page": (PAGE, "is a web page"),
        "a.safetensors": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*/resolve/"),
    }
    for name, (data, message) in refusals.items():
        for call in (md.open, lambda url: md.convert(url, "out")):
            with pytest.raises(md.FormatError, match=message):
                call(serve(web, name, data))
    with pytest.raises(md.FormatError, match=r"is a web page.*Download it again"):
        md.open(web.folder / "page.npy")
    for call in (md.open, lambda url: md.convert(url, "out")):
        for name in ("gone.npy", "gone"):
            with pytest.raises(FileNotFoundError, match=name):
                call(f"{web.url}/{name}")
    web.rule = lambda request: Response(200, {"content-type": "text/html"}, PAGE)
    with pytest.raises(md.FormatError, match="is a web page"):
        md.open(f"{web.url}/private.safetensors")
    assert not Path("out").exists()


def test_no_secret_is_shown_and_no_url_is_written_to(web):
    url = serve(web, "a.npy", npy(np.asfortranarray(ROWS))).replace("//", "//me:hush@") + "?token=hush"
    with pytest.raises(md.FormatError, match=r"Fortran order.*convert \S+/a\.npy a\.store") as caught:
        md.open(url)
    assert "hush" not in str(caught.value)
    store = md.convert(url, "out", backend="numpy")
    assert np.array_equal(store["data"], ROWS)
    web.totals()
    for call in (md.convert, md.export):
        with pytest.raises(ValueError, match=r"output must be a path.*md\.copy") as caught:
            call(store, url)
        assert "hush" not in str(caught.value)
    assert web.totals().requests == 0
