"""Tar shards, as webdataset and as tar write them."""

import io
import os
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from support.cli import error, load, output
from support.formats import assert_holds
from support.images import jpeg, png, seen

import memmapdict as md


def sample(number):
    return {
        "__key__": f"v1.0/é {number}",
        "jpg": jpeg(8, 8 + 8 * (number == 4), seed=number),
        "seg.png": png(4, 6, "L", seed=number),
        "cls": number,
        "txt": "é" * number,
        "json": {"tags": ["a"] * number},
        "tokens.npy": np.arange(number, dtype="i2"),
        "npy": np.full((2, 3), number, ">f4", order="F"),
        "txt.gz": "packed",
        "wav": bytes(number),
    }


def write(path, samples):
    with open(path, "wb") as file, webdataset.TarWriter(file, compress=path.endswith("gz") and "gz") as writer:
        for one in samples:
            writer.write(one)
    return path


def tar(path, files, **options):
    """A file is its bytes, or the type and the target of a link."""
    with tarfile.open(path, "w", **options) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
            else:
                info.type, info.linkname = data
                archive.addfile(info)
    return path


def convert(source, **options):
    return md.convert(source, "store", backend="numpy", overwrite=True, **options)


def listed(store, key):
    return [np.asarray(row).tolist() if hasattr(row, "dtype") else row for row in store[key][np.arange(len(store))]]


@pytest.mark.parametrize("ending", [".tar", ".tar.gz"])
def test_shards_become_one_store_however_they_are_named(ending, small_blocks):
    os.mkdir("in")
    samples = [sample(number) for number in range(6)]
    paths = [write(f"in/shard-{at + 8:03}{ending}", samples[2 * at : 2 * at + 2]) for at in range(3)]
    Path("in/shard-008.parquet").write_bytes(b"PAR1")
    store = convert(f"in/shard-{{008..010}}{ending}")
    assert {key[0]: str(field) for key, field in store.schema.fields.items()} == {
        "__key__": "str",
        "cls": "int64",
        "jpg": "uint8[null, null, 3]",
        "json": "json",
        "npy": "float32[2, 3]",
        "seg.png": "uint8[4, 6]",
        "tokens.npy": "int16[null]",
        "txt": "str",
        "txt.gz": "str",
        "wav": "bytes",
    }
    for key in samples[0]:
        found = list(store.encoded(key)[:]) if key.endswith("g") else listed(store, key)
        assert found == [one[key].tolist() if key.endswith("npy") else one[key] for one in samples], key
    for source in ("in", "in/shard-", f"in/*{ending}", paths):
        assert convert(source, keys="cls")["cls"].tolist() == list(range(6))
    output("convert", f"in/shard-{{010,008}}{ending}", "b", "--key", "cls")
    assert load("b")["cls"].tolist() == [4, 5, 0, 1]
    assert "shard-011" in error("convert", f"in/shard-{{008..011}}{ending}", "c")
    pixels = convert(paths, codec="none")
    assert_holds(pixels.select("seg.png"), {"seg.png": np.stack([seen(one["seg.png"], "L") for one in samples])})
    assert pixels.schema["jpg"].codec is None and pixels[4]["jpg"].shape == (8, 16, 3)


def test_braces_that_are_part_of_a_name():
    os.mkdir("{a,b}")
    write("{a,b}/s1.tar", [sample(1)])
    assert len(convert("{a,b}/s1.tar")) == len(convert("{a,b}/s")) == 1


def test_samples_that_lack_a_member():
    whole = {key: sample(2)[key] for key in ("__key__", "cls", "jpg", "json", "npy", "tokens.npy", "txt", "wav")}
    paths = [write("0.tar", [whole]), write("1.tar", [{"__key__": "b", "id": 7}])]
    with pytest.warns(UserWarning, match="some samples lack 'cls', 'jpg', 'npy', 'tokens.npy', 'wav', 'id'"):
        store = convert(paths)
    masks = {key: mask.tolist() for key, mask in store["is_null"].items()}
    assert masks == {**{key: [False, True] for key in ("cls", "jpg", "npy", "tokens.npy", "wav")}, "id": [True, False]}
    found = [listed(store, key)[1] for key in ("cls", "json", "tokens.npy", "txt", "wav")]
    assert found == [-1, None, [0, 0], None, b""] and listed(store, "txt")[0] == "éé"
    assert np.isnan(store["npy"][1]).all() and store.encoded("jpg")[0] == whole["jpg"] and not store[1]["jpg"].any()
    md.export(store, "a.parquet")
    whole, lacking = pq.read_table("a.parquet").to_pylist()
    assert whole["txt"] == "éé" and {key for key, value in lacking.items() if value is not None} == {"__key__", "id"}
    assert md.convert("a.parquet", "again")["cls"].tolist() == [2, -1]
    store[1] = {"jpg": store[0]["jpg"]}
    with pytest.warns(RuntimeWarning, match="null in 'jpg' hold"):
        md.export(store, "b.parquet")
    assert not pq.read_table("b.parquet")["jpg"].null_count


def test_a_byte_order_mark_is_no_part_of_a_member():
    tar("a.tar", {f"a.{suffix}": "7\r\n".encode("utf-8-sig") for suffix in ("cls", "txt", "json")})
    store = convert("a.tar")
    assert [listed(store, key) for key in ("cls", "txt", "json")] == [[7], ["7\r\n"], [7]]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "good", "bad", "dtype"),
    [
        ("id", b"1", b"n0144", "str"),
        ("cls", b"1", b"9" * 30, "str"),
        ("txt", b"a", b"\xff", "bytes"),
        ("json", b"1", b"{", "bytes"),
        ("jpg", jpeg(), b"RIFF....WEBP", "bytes"),
        ("npy", npy([1]), npy([[1]]), "bytes"),
        ("npy", npy([1]), npy([1, 2])[:-1], "bytes"),
        ("npy", npy([1]), npy(np.array([Trap()])), "bytes"),
    ],
)
def test_a_member_that_is_not_what_it_says_loses_nothing(suffix, good, bad, dtype):
    trap = pickle.dumps(Trap())
    tar("a.tar", {f"0.{suffix}": good, "0.pyd": trap, f"1.{suffix}": bad, "1.pyd": trap})
    with pytest.warns(UserWarning, match=f"'1.{suffix}' is not .* holds {dtype}"):
        store = convert("a.tar")
    assert listed(store, suffix) == [data.decode() if dtype == "str" else data for data in (good, bad)]
    assert listed(store, "pyd") == [trap, trap] and not os.path.exists("unpickled")
    assert list(convert("a.tar", keys="pyd").keys()) == ["pyd"]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_odd_names_links_and_the_files_of_macos(format):
    Path("secret").write_bytes(b"5")
    long = "../" + "x" * 200
    files = {
        "./a": (tarfile.DIRTYPE, ""),
        "./a/._0.cls": b"\0\5",
        "./a/0.CLS": b"7\n",
        "./a/.DS_Store": b"",
        "__meta__/1.cls": b"",
        "a/1.cls": (tarfile.LNKTYPE, "./a/0.CLS"),
        "a/2.cls": (tarfile.SYMTYPE, f"../{long}.cls"),
        f"{long}.cls": b"8",
        "3.cls": (tarfile.SYMTYPE, os.path.abspath("secret")),
        "4.cls": (tarfile.SYMTYPE, "4.cls"),
        "README": b"",
        "\udcff.cls": b"9",
    }
    with pytest.warns(UserWarning, match=r"are left out \(3, such as '3.cls'\)"):
        store = convert(tar("a.tar", files, format=format))
    assert listed(store, "__key__") == [b"./a/0", b"a/1", b"a/2", long.encode(), b"\xff"]
    assert listed(store, "cls") == [7, 7, 8, 8, 9]


def test_archives_that_were_joined_with_cat():
    parts = [Path(tar("a.tar", {f"{number}.cls": b"%d" % number})).read_bytes() for number in range(3)]
    Path("a.tar").write_bytes(b"".join(parts))
    assert listed(convert("a.tar"), "cls") == [0, 1, 2]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("", "no WebDataset: it has no files"),
        ("batch_1 batch_2 readme.html", "no WebDataset: its files have no suffix"),
        ("setup.py README.md a.py", "no WebDataset: .* do not make samples"),
        ("model.safetensors", "no WebDataset: .* do not make samples"),
        ("0.wav 1.wav 0.cls 1.cls", "'0.cls' does not follow .* --sort=name"),
        ("0.wav 0.WAV", "has the member 'wav' twice"),
    ],
)
def test_a_tar_that_is_no_webdataset(names, message):
    with pytest.raises(md.FormatError, match=message):
        convert(tar("a.tar", [(name, b"1") for name in names.split()]))


@pytest.mark.parametrize("path", ["s1.tar", "s1.tar.gz"])
def test_a_shard_that_is_cut_or_damaged_is_never_passed_over(path):
    samples = [{"__key__": str(number), "cls": number} for number in range(3)]
    write(path.replace("1", "0"), samples)
    data = Path(write(path, samples)).read_bytes()
    if path.endswith("gz"):
        changed = [data[:size] for size in (0, 20, len(data) // 2, len(data) - 4)] + [data[:-8] + bytes(8)]
    else:
        changed = [data[:size] for size in (0, 100, 512, 1024, 1100, 2048, 3072)] + [data[:2050] + b"!" + data[2051:]]
    for one in changed:
        Path(path).write_bytes(one)
        with pytest.raises(md.FormatError, match=path):
            convert("s")
    assert not os.path.exists("store")
