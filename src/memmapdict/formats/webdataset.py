"""WebDataset: tar archives in which `a/b.jpg` and `a/b.cls` are the members `jpg` and `cls` of the sample `a/b`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from memmapdict.errors import FormatError, warn
from memmapdict.formats.arrangement import listing, some_of
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import of_items
from memmapdict.formats.entries import Contents
from memmapdict.formats.tar_files import Archives
from memmapdict.formats.webdataset_columns import Column, kind_of, spool
from memmapdict.schema import Field
from memmapdict.schema.keys import as_key
from memmapdict.schema.meaning import IS_NULL

KEY = "__key__"
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
#: WebDataset's own `__name__`, and hidden files such as the `._name` and `.DS_Store` of macOS.
_IGNORED = re.compile(r"__[^/]*__($|/)|(.*/)?(\.[^/]*$|__MACOSX/)", re.DOTALL)
_MOST_SUFFIXES = 256
#: How many samples back a key is remembered, to see that its members do not follow one another.
_REMEMBERED = 1 << 17
_ADVICE = "Unpack it, and open what it holds or give its samples to md.build()."


def read(contents: Contents) -> None:
    """All of `contents.files` are the shards of one dataset."""
    samples = _Samples(contents)
    for number in range(len(contents.files)):
        samples.add_shard(number)
    samples.check()
    contents.batch_size = (samples.rows,)
    contents.add((KEY,), of_items(contents.batch_size, samples.key_field, samples.keys, samples.rows))
    if masked := [column.key for column in samples.columns.values() if column.finish(samples.rows)]:
        problem = f"some samples lack {some_of(masked)}, so the group {IS_NULL!r} says which rows have none"
        warn(f"{contents.path}: {problem}", UserWarning)
    if samples.strays:
        problem = "files that have no suffix, and links that lead to no file in their shard, are left out"
        warn(f"{contents.path}: {problem} ({samples.strays:,}, such as {samples.first_stray!r})", UserWarning)


class _Samples:
    def __init__(self, contents: Contents) -> None:
        self._contents, self._archives = contents, Archives(contents.files)
        contents.closing.callback(self._archives.close)
        self._keys = contents.closing.enter_context(spool())
        self.columns: dict[str, Column] = {}
        self.rows, self.key_field, self.strays, self.first_stray = 0, Field("str"), 0, ""

    def add_shard(self, number: int) -> None:
        path, current = self._archives.files[number].path, None
        seen: dict[str, set[str]] = {}
        for name, place in self._archives.walk(number):
            if _IGNORED.match(name):
                continue
            if not (found := _MEMBER.fullmatch(name)) or place is None:
                self.strays, self.first_stray = self.strays + 1, self.first_stray or name
                continue
            key, suffix = found[1], found[2].lower().encode(errors="backslashreplace").decode()
            if key != current:
                if key in seen and suffix not in seen[key]:
                    problem = f"{name!r} does not follow the other files of its sample"
                    raise FormatError(problem, place=path, advice="Make the archive with `tar --sort=name`.")
                if len(seen) > _REMEMBERED:
                    seen.clear()
                current, seen[key] = key, set()
                self._add_key(key)
            if suffix in seen[key]:
                raise FormatError(f"the sample {key!r} has the member {suffix!r} twice", place=path)
            seen[key].add(suffix)
            self._column(suffix).add(self.rows - 1, name, place)

    def _add_key(self, key: str) -> None:
        if re.search("[\udc80-\udcff]", key):  # how Python has the bytes of a name that are not UTF-8
            self.key_field = Field("bytes")
        data = key.encode(errors="surrogateescape")
        self._keys.write(len(data).to_bytes(4) + data)
        self.rows += 1

    def _column(self, suffix: str) -> Column:
        if suffix not in self.columns:
            if len(self.columns) == _MOST_SUFFIXES:
                raise self._no_dataset(f"its files have more than {_MOST_SUFFIXES} different suffixes")
            self.columns[suffix] = Column(self._contents, self._archives, (suffix,), self._is_wanted(suffix))
        return self.columns[suffix]

    def _is_wanted(self, suffix: str) -> bool:
        if (keys := self._contents.wanted) is None:
            return True
        paths = {"/".join(as_key(key)).strip("/") for key in ([keys] if isinstance(keys, str) else keys)}
        return bool(paths & {suffix, IS_NULL, f"{IS_NULL}/{suffix}"})

    def keys(self, _: Scratch) -> Iterator[bytes]:
        self._keys.seek(0)
        for _row in range(self.rows):
            yield self._keys.read(int.from_bytes(self._keys.read(4)))

    def check(self) -> None:
        """Any files could pass for samples. In a dataset they are of one kind, or come in sets that are alike."""
        counts = [column.count for column in self.columns.values()]
        if self.strays >= sum(counts):
            why = f"its files have no suffix, as {self.first_stray!r} has none"
            raise self._no_dataset(why if self.strays else "it has no files")
        kinds = {kind_of(suffix) for suffix in self.columns}
        are_alike = kinds == {"image"} or (len(counts) == 1 and (self.rows > 1 or kinds != {"bytes"}))
        if not are_alike and (sum(counts) == self.rows or 2 * max(counts) < self.rows):
            suffixes = listing([repr(f".{suffix}") for suffix in self.columns])
            raise self._no_dataset(f"its files ({suffixes}) do not make samples, as 1.jpg and 1.cls would")

    def _no_dataset(self, why: str) -> FormatError:
        return FormatError(f"{self._contents.path} is a tar archive, but no WebDataset: {why}", advice=_ADVICE)
