"""Well-known formats that have no reader here. They are not raw bytes, so each is named, with a way to get its data."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable

from memmapdict.errors import FormatError
from memmapdict.formats import places
from memmapdict.formats.blobs import Blob
from memmapdict.remote.errors import ADDRESS_ADVICE
from memmapdict.system.paths import is_url

#: How much of a file is looked at.
START_BYTES = 4096
#: How many of the files under a folder are looked at, by name.
_SOME_FILES = 100
_UNPACK = "Unpack it, and open what it holds."


def _built(data: str) -> str:
    return f"To make a store of it: md.build(store_path, {data})"


_LFS = (rb"version https://git-lfs", "a Git LFS pointer, not the data", "Fetch that with `git lfs pull`.")
_PAGE = (
    rb"(?i)(\xef\xbb\xbf)?\s*(<!--.*?-->\s*|<\?xml [^>]*>\s*)?<(!doctype html|html|head)[\s>]",
    "a web page, not the data",
    "Download it again, from the address of the file itself.",
)
#: By how a file starts: what it is, and what to do. The first that matches counts.
_FILES = (
    _LFS,
    _PAGE,
    (rb"PK\x03\x04", "a zip archive of other files than arrays", _UNPACK),
    (rb"\x1f\x8b\x08", "compressed with gzip", _UNPACK),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (
        rb"\x80[\x04\x05]\x95|\x80[\x02\x03](c[a-z_]+[\w.]*\n|[\]}]q\0)",
        "a pickle, which is never loaded",
        "Load it yourself, and give it to md.save().",
    ),
    (  # five int32 in either byte order (type, rows, columns, whether complex, the length of the name), and the name
        rb"(..\0\0.{8}[\0\1]\0{3}.\0{3}|\0\0.{10}\0{3}[\0\1]\0{3}.)[A-Za-z]\w*\0",
        "a MATLAB file of version 4",
        "Save it as version 5, which converts: scipy.io.savemat(new_path, scipy.io.loadmat(path))",
    ),
    (rb"\x89PNG\r\n|\xff\xd8\xff[\xe0\xe1\xdb]", "an image", _built("[PIL.Image.open(path)]")),
    (rb"CDF[\1\2\5]", "a classic NetCDF file", "Load its arrays yourself, and give them to md.save()."),
    (rb"\x0e\x03\x13\x01", "an HDF4 file", "Load its arrays yourself, and give them to md.save()."),
    (rb"SQLite format 3\0", "an SQLite database", "Query it yourself, and give its columns to md.save()."),
    (
        rb'\{"[^"]+":',
        "not a store, but JSON text",
        "If it has a record on each line: md.save(store_path, pyarrow.json.read_json(path))",
    ),
    (
        rb"(?=.*[\n,])([\t\r\n -~]|[\xc2-\xf4]([\x80-\xbf]+|\Z))+\Z|\xff\xfe([ -~]\0){4}",  # UTF-8, or UTF-16
        "not a store, but text",
        "If it is CSV with a header line: md.save(store_path, pandas.read_csv(path, dtype_backend='numpy_nullable'))",
    ),
)


def refuse(path: str) -> None:
    """Raise if a file, or a directory as a whole, is in one of these formats."""
    if not os.path.isdir(path):
        _refuse(path, start_of(path), _FILES)
    elif found := _of_directory(path):
        raise FormatError(f"{path} is {found[0]}", advice=found[1])


def refuse_stand_in(path: str, start: bytes | None = None) -> None:
    """Raise if a file only stands for the data: Git has not fetched that, or a server sent a page."""
    start = start_of(path) if start is None else start
    _refuse(path, start, [(*kind[:2], ADDRESS_ADVICE) if is_url(path) else kind for kind in (_LFS, _PAGE)])


def start_of(path: str) -> bytes:
    return Blob.whole(places.version_of(path)).read(START_BYTES)


def _of_directory(path: str) -> tuple[str, str] | None:
    if is_laid_out_as_minari(path):
        what = "laid out as a Minari dataset, but has no metadata.json that counts its episodes"
        return what, "Was its writing or its copy interrupted? If an old Minari wrote it, download it again."
    if (suffix := _commonest_suffix(path)).lower() in (".jpg", ".jpeg", ".png"):
        files = f"sorted(pathlib.Path(path).rglob('*{suffix}'))"
        return "not a store, but a folder of images", _built(f"{files}, codec='jpeg'")
    return None


def _commonest_suffix(folder: str) -> str:
    names = (name for _, _, files in itertools.islice(os.walk(folder), _SOME_FILES) for name in files)
    counts = Counter(os.path.splitext(name)[1] for name in itertools.islice(names, _SOME_FILES))
    return max(counts, key=counts.__getitem__, default="")


def is_laid_out_as_minari(path: str) -> bool:
    return _is_minari_data(path) or _is_minari_data(f"{path}/data")


def _is_minari_data(path: str) -> bool:
    layouts = (["main_data.hdf5"], *(["0/metadata.json", f"0/part-0.{kind}"] for kind in ("arrow", "parquet")))
    return any(all(os.path.isfile(f"{path}/{name}") for name in names) for names in layouts)


def _refuse(path: str, start: bytes, kinds: Iterable[tuple[bytes, str, str]]) -> None:
    for pattern, what, advice in kinds:
        if re.match(pattern, start, re.DOTALL):
            raise FormatError(f"{path} is {what}", advice=advice)
