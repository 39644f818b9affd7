"""Which format a path is in. Its name says what it should be, and its first bytes what it is."""

from __future__ import annotations

import contextlib
import errno
import glob
import importlib
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

from memmapdict import system
from memmapdict.disk import names, npy
from memmapdict.disk.discovery import Pattern, find_members, is_native, warn_of_series
from memmapdict.errors import FormatError
from memmapdict.formats import folder, lookalikes, places, table_folder, zarr_tree
from memmapdict.formats.blobs import open_zip, parsing
from memmapdict.formats.entries import Contents
from memmapdict.formats.places import Url
from memmapdict.formats.table_folder import ARROW_SUFFIXES, PARQUET_SUFFIXES
from memmapdict.schema.keys import KeyLike, natural
from memmapdict.system.paths import relative


class Format(NamedTuple):
    """`module` has `read(contents)`, and for a format that can be exported, `check(arranged)` and `write`."""

    title: str
    module: str
    suffixes: tuple[str, ...] = ()
    #: Why no file of this format can be mapped.
    obstacle: str | None = None
    #: Whether its arrays may be overwritten where they lie, as its own library allows.
    writable: bool = False
    #: Whether its shards are read as one source, with all of them in `contents.files`, so that they get one schema.
    serial: bool = False

    def load(self) -> ModuleType:
        return importlib.import_module(f"memmapdict.formats.{self.module}")


NPY = Format("a .npy file", "npy", (".npy",), writable=True)
NPZ = Format("a .npz archive", "npz", (".npz",), "the arrays in a .npz are compressed, or lie unaligned")
PT = Format("a torch.save file", "pt", (".pt", ".pth"))
LEGACY_PT = PT._replace(obstacle="it is in the format of torch before 1.6, whose tensors lie unaligned")
SAFETENSORS = Format("a safetensors file", "safetensors", (".safetensors",))
TENSORDICT = Format("a tensordict archive", "tensordict", (".tdz",))
CONSOLIDATED = Format("a consolidated tensordict", "consolidated", (".tdz", ".pt", ".pth"))
HDF5 = Format("an HDF5 file", "hdf5", (".h5", ".hdf5", ".hdf"), "HDF5 keeps arrays in chunks, often compressed")
MAT5 = Format("a MATLAB file", "mat5", (".mat",), "MATLAB keeps arrays in column order, usually compressed")
MAT73 = MAT5._replace(module="mat73", suffixes=(".mat", *HDF5.suffixes))
TORCHRL = Format("a TorchRL dump", "torchrl", (), "it is a TorchRL ring, with unused slots or its rows out of order")
FOLDER = Format("a folder of .npy files", "folder", writable=True)
MINARI = Format("a Minari dataset", "minari", (), "it keeps each episode apart")
LEROBOT = Format("a LeRobot dataset", "lerobot", (), "its rows are in Parquet files and videos")
ZARR = Format("a Zarr store", "zarr", (".zip",), "Zarr keeps arrays in chunks, as a rule compressed")
PARQUET = Format("a Parquet table", "parquet", PARQUET_SUFFIXES, "Parquet keeps columns in encoded pages", serial=True)
ARROW = Format("an Arrow table", "arrow", ARROW_SUFFIXES, "Arrow keeps columns in batches", serial=True)
TABLES = (PARQUET, ARROW)
WEBDATASET = Format("a tar archive", "webdataset", (".tar",), "it keeps each sample in files of its own", serial=True)
SHARDED = Format("a sharded checkpoint", "weight_index")

_NAMED = (NPY, NPZ, PT, SAFETENSORS, TENSORDICT, HDF5, MAT5, PARQUET, ARROW)
_BY_SUFFIX = {suffix: kind for kind in _NAMED for suffix in kind.suffixes}
#: These say less than a suffix: many a `checkpoint.pth.tar` is a torch.save file.
_TAR_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
#: Which files of a folder are its data, the lowest first. Tables often lie beside shards, to describe them.
_RANKS = {WEBDATASET: 1, PARQUET: 2, ARROW: 2}
#: A pickle of torch's magic number, in any binary protocol.
_LEGACY = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46|L119547037146038801333356L", re.DOTALL)
_SAFETENSORS_START = re.compile(rb'.{4}\0{4}\s*\{\s*["}]', re.DOTALL)
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
#: The start of a file of each format, for telling one that is too short from one that is something else.
_STARTS = (npy.MAGIC, b"PK\x03\x04", _HDF5_MAGIC, b"MATLAB", b"PAR1", b"ARROW1", b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46")


class Series(NamedTuple):
    """Shards of a `serial` format."""

    paths: Sequence[str]
    kind: Format


def series_of(paths: Sequence[str]) -> Series | None:
    kind = detect(paths[0]) if not is_native(paths[0]) and is_foreign(paths[0]) else None
    alike = TABLES if kind in TABLES else (kind,)
    if kind and kind.serial and all(not is_native(path) and detect(path) in alike for path in paths[1:]):
        return Series(paths, kind)
    return None


def by_suffix(path: str) -> Format | None:
    return _BY_SUFFIX.get(os.path.splitext(path)[1].lower())


def is_named(path: str) -> bool:
    """Whether its name is that of a file of some format."""
    return by_suffix(path) is not None or path.endswith(_TAR_ENDINGS + folder.INDEX_ENDINGS)


def is_foreign(path: str) -> bool:
    """Whether a path is in another format, or is named as if it were."""
    if places.is_folder(path):
        return _of_directory(path) is not None
    try:
        return is_named(path) or _of_file(path) is not None
    except (FormatError, OSError):
        return False


def members_of(pattern: Pattern) -> list[str]:
    """The paths that a pattern stands for. If it matches only what cannot be read, the error says what that is."""
    try:
        found = find_members(pattern, is_foreign)
    except FileNotFoundError as error:
        try:
            for path in [pattern.path] * os.path.isdir(pattern.path) + sorted(pattern.matches(), key=natural)[:1]:
                if os.path.exists(path):
                    lookalikes.refuse(path)
        except FormatError as cause:
            raise FileNotFoundError(f"{error}. {cause}") from None
        raise
    if len({os.path.splitext(path)[1] for path in found}) == 1:
        return found
    ranks = {path: _rank(path) for path in found}
    best = min(ranks.values())
    warn_of_series(pattern.path, (path for path in found if ranks[path] > best), is_foreign)
    return [path for path in found if ranks[path] == best]


def _rank(path: str) -> int:
    try:
        kind = _of_directory(path) if os.path.isdir(path) else by_suffix(path) or _of_file(path) or WEBDATASET
        return _RANKS.get(kind, 0) if kind and not is_native(path) else 0
    except (FormatError, OSError):
        return 0


def detect(path: str) -> Format:
    if not isinstance(path, Url) and not os.path.exists(path):
        hint = " (md.concat and md.stack take a prefix)" if glob.glob(f"{glob.escape(path)}*[0-9]*") else ""
        raise FileNotFoundError(errno.ENOENT, f"no such store or file{hint}", path)
    if places.is_folder(path):
        if kind := _of_directory(path):
            return kind
        raise _unknown_remote_folder(path) if isinstance(path, Url) else _unknown_directory(path)
    named, kind = by_suffix(path), _of_file(path)
    if kind is None:
        raise _unknown_file(path, named or (WEBDATASET if path.endswith(_TAR_ENDINGS) else None))
    if named and os.path.splitext(path)[1].lower() not in kind.suffixes:
        raise FormatError(
            f"{path} is named as {named.title}, but is {kind.title}. Give it the suffix {kind.suffixes[0]}."
        )
    return kind


def _unknown_directory(path: str) -> FormatError:
    lookalikes.refuse(path)
    inside = sorted(glob.glob(f"{glob.escape(path)}/*"), key=natural)
    first = next((one for one in inside if is_native(one) or by_suffix(one)), None)
    return FormatError(
        f"{path} is not a store: it has no {names.SCHEMA}, and is neither a tensordict directory nor a folder of "
        ".npy files",
        advice=f"Open one thing in it, such as {first}, or join them with md.concat or md.stack." if first else "",
    )


def _unknown_remote_folder(url: Url) -> Exception:
    if not (inside := sorted((item.path for item in places.listing(url)), key=natural)):
        hint = "" if places.can_list(url) else " (a web server lists no folders, so give the address of each file)"
        return FileNotFoundError(f"no such store or file{hint}: {url}")
    first = next(filter(is_named, inside), inside[0])
    return FormatError(
        f"{url} is not a store, and is neither a sharded checkpoint nor a folder of .npy files",
        advice=f"Open one thing in it, such as {first}, or join them with md.concat or md.stack. {places.DOWNLOAD}",
    )


def _unknown_file(path: str, named: Format | None) -> FormatError:
    start = lookalikes.start_of(path)
    begun = len(start) < 128 and any(magic.startswith(start[: len(magic)]) for magic in _STARTS)
    if named and (begun or (named is SAFETENSORS and len(start) < 10)):
        problem = f"is named as {named.title}, but has only {len(start)} bytes"
        return FormatError(f"{path} {problem}", advice="Was the copy interrupted?")
    lookalikes.refuse_stand_in(path, start)
    if isinstance(path, Url) and named not in (NPY, SAFETENSORS):
        raw = "" if named else ' If it is raw bytes, describe them: md.open(url, schema={"data": "float32[128]"}).'
        problem = f"is named as {named.title}" if named else "is no .npy or safetensors file"
        return FormatError(f"{path} {problem}", advice=places.DOWNLOAD + raw)
    lookalikes.refuse(path)
    problem = "is not a store, and is in no known format"
    return FormatError(
        f"{path} is named as {named.title}, but does not start as one does" if named else f"{path} {problem}",
        advice='If it is raw bytes, describe them: md.open(path, schema={"data": "float32[128]"}).',
    )


@contextlib.contextmanager
def reading(
    path: str, kind: Format, others: Sequence[str] = (), keys: Sequence[KeyLike] | str | None = None
) -> Iterator[Contents]:
    """What lies at a path, and in the `others` of its series, with whatever is needed to read it held open."""
    contents = Contents(f"{path} (and {len(others):,} more)" if others else path, sources=(path, *others), wanted=keys)
    with contents.closing:
        if not any(map(places.is_folder, contents.sources)):
            contents.files.extend(map(places.version_of, contents.sources))
        elif kind is FOLDER:
            ignored = (item.path for item in places.listing(path) if by_suffix(item.name) not in (None, NPY))
            warn_of_series(path, ignored, is_foreign)
        module = kind.load()
        try:
            with parsing(contents.path):
                module.read(contents)
        except FormatError:
            for file in contents.files[-1:]:
                lookalikes.refuse_stand_in(file.path)
            raise
        yield contents


def _of_directory(path: str) -> Format | None:
    if isinstance(path, Url):
        return SHARDED if folder.indexes_in(path) else FOLDER if folder.has_arrays(path) else None
    if any(os.path.isfile(f"{path}/{name}") for name in zarr_tree.MARKS):
        return ZARR
    if _is_lerobot(path):
        return LEROBOT
    if _is_minari(f"{path}/data") or _is_minari(path):
        return MINARI
    if any(os.path.isfile(f"{path}/{name}") for name in ("storage/storage_metadata.json", "storage_metadata.json")):
        return TORCHRL
    if os.path.isfile(f"{path}/meta.json"):
        with system.File(f"{path}/meta.json") as file:
            end = file.read(1 << 20, max(file.stat.st_size - (1 << 20), 0))
        if re.search(rb'"_type"\s*:\s*"<class ', end) or any(name.endswith(".memmap") for name in os.listdir(path)):
            return TENSORDICT
    if os.path.isfile(f"{path}/meta.pt") and any(name.endswith(".memmap") for name in os.listdir(path)):
        return TENSORDICT
    if folder.indexes_in(path):
        return SHARDED
    return FOLDER if folder.has_arrays(path) else _of_table_folder(path)


def _of_table_folder(path: str) -> Format | None:
    """Tables that lie beside stores or other data only describe those. A dataset's own are part of that."""
    if table_folder.is_saved_dataset(path):
        return ARROW
    if lookalikes.is_laid_out_as_minari(path):
        return None
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        if any(map(_is_other_data, entries)) or not (first := table_folder.first_file(path)):
            return None
        top, slash, _ = relative(first, path).partition("/")
        if slash:
            return kind if (kind := _of_directory(f"{path}/{top}")) in TABLES else None
        return ARROW if by_suffix(first) is ARROW else PARQUET
    return None


def _is_other_data(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir():
        return is_native(entry.path) or any(os.path.isfile(f"{entry.path}/{name}") for name in zarr_tree.MARKS)
    return by_suffix(entry.name) not in (None, *TABLES) or entry.name.endswith(_TAR_ENDINGS)


def _is_lerobot(path: str) -> bool:
    """Anyone may have a `meta/info.json`. Two signs of three will do, so that a damaged dataset is still known."""
    if not os.path.isfile(info := f"{path}/meta/info.json"):
        return False
    has_steps = any(glob.iglob("data/*/*.parquet", root_dir=path))
    return _has_text(info, b'"codebase_version"') + has_steps + (not folder.has_arrays(path)) >= 2


def _is_minari(path: str) -> bool:
    if not _has_text(metadata := f"{path}/metadata.json", b'"total_episodes"'):
        return False
    has_steps = os.path.lexists(f"{path}/main_data.hdf5") or any(glob.iglob("0/part-0.*", root_dir=path))
    return has_steps or _has_text(metadata, b'"minari_version"')


def _has_text(path: str, text: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with system.File(path) as file:
        return text in file.read(1 << 26)


def _of_file(path: str) -> Format | None:
    if path.endswith(folder.INDEX_ENDINGS):
        return SHARDED
    if isinstance(path, Url):
        start = lookalikes.start_of(path)
        return NPY if start.startswith(npy.MAGIC) else SAFETENSORS if _SAFETENSORS_START.match(start[:128]) else None
    with system.File(path) as file:
        size = file.stat.st_size
        start, end = file.read(128), file.read(9, max(size - 9, 0))
        if start.startswith(npy.MAGIC):
            return NPY
        if start[:4] in (b"PK\x03\x04", b"PK\x05\x06"):
            return _of_archive(path)
        if start.startswith(b"PAR1"):
            return PARQUET
        if re.match(rb"ARROW1|FEA1|\xff{4}...\0\x10\0\0\0", start, re.DOTALL):
            return ARROW
        is_named = path.endswith(".tar") and (any(start) or size == tarfile.RECORDSIZE)  # old, or empty: no magic
        may_be_tar = is_named or re.match(rb"\x1f\x8b|BZh|\xfd7zXZ", start)
        if file.read(5, 257) == b"ustar" or (may_be_tar and _opens_as_tar(path)):
            return WEBDATASET
        if _LEGACY.match(start):
            return LEGACY_PT
        if start.startswith(b"MATLAB") and start[124:] in (b"\0\1IM", b"\1\0MI", b"\0\2IM"):
            return MAT73 if start[125] == 2 else MAT5
        if any(file.read(8, at) == _HDF5_MAGIC for at in (0, *(1 << step for step in range(9, size.bit_length())))):
            return HDF5
        length = int.from_bytes(end[1:], "little")
        is_json_end = end[:1] in (b"}", b" ")  # tensordict pads it since 0.16
        if is_json_end and length <= size - 8 and file.read(6, size - 8 - length) == b'{"cls"':
            return CONSOLIDATED
    return SAFETENSORS if _SAFETENSORS_START.match(start) else None


def _opens_as_tar(path: str) -> bool:
    with parsing(path):
        return tarfile.is_tarfile(path)


def _of_archive(path: str) -> Format | None:
    with parsing(path), open_zip(path) as archive:
        members = archive.namelist()
    if any(name.endswith("/data.pkl") and name.count("/") == 1 for name in members):
        return PT
    if "meta.json" in members and not any(name.endswith(".npy") for name in members):
        return TENSORDICT
    if not members or any(name.endswith(".npy") for name in members):
        return NPZ
    return None if zarr_tree.root_of(members) is None else ZARR
