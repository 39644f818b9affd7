"""Compressing the rows of one leaf, with its dictionary. The first writer to train one puts it in the files."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memmapdict import system
from memmapdict.batch.encoded import Encoded, elements_of
from memmapdict.compression.coders import coder_of
from memmapdict.compression.zstd import Dictionary, Trainer
from memmapdict.disk import npy
from memmapdict.disk.folder import Readable
from memmapdict.errors import FormatError
from memmapdict.schema import Field
from memmapdict.schema.keys import show

if TYPE_CHECKING:
    from memmapdict.disk.leaves import LeafFile

#: The most that is read as a dictionary. Those that are trained are far smaller.
MOST_DICTIONARY_BYTES = 1 << 24


class Compressor:
    """`file` is that of the dictionary, if the codec has one. `capacity` is that of a ring."""

    def __init__(self, directory: str, file: LeafFile | None, field: Field, capacity: int | None = None) -> None:
        self._directory, self._file, self._field, self._capacity = directory, file, field, capacity
        self._encode = coder_of(field.codec.name).encode  # type: ignore[union-attr]
        self.dictionary: Dictionary | None = None
        #: Whether the leaf may yet get a dictionary that this does not know of.
        self._looking = file is not None
        self._trainer: Trainer | None = None
        self._training, self._writes = threading.Lock(), 0
        with contextlib.suppress(FormatError):  # rows that do not need it can be read
            self.look_for_dictionary()

    def look_for_dictionary(self) -> None:
        if self._file and self.dictionary is None:
            with self._file.open(self._directory) as opened:
                self.dictionary = read_dictionary(self._file, opened)

    def encode(self, column: Any, count: int, locked: Callable[..., Any] = operator.call) -> Encoded:
        """A column of `count` rows, or of the one that they all get. `locked` is as `Table.locked`."""
        if type(column) is Encoded:
            return column
        values, sizes = elements_of(self._field, column, count)
        if self._looking and self._training.acquire(blocking=False):
            try:
                self._train(values, sizes, locked)
            finally:
                self._training.release()
        return Encoded.of(self._field, *self._encode(self._field, values, sizes, self.dictionary))

    def _train(self, values: Any, sizes: Any, locked: Callable[..., Any]) -> None:
        if self._writes % 256 == 0:  # another process may have trained one
            try:
                self.look_for_dictionary()
            except FormatError:  # as in a copy that was made in mid-write, which the first writer mends
                locked(self.look_for_dictionary)
        self._writes += 1
        if self.dictionary is None:
            self._trainer = self._trainer or Trainer(self._field, self._capacity)
            if trained := self._trainer.offer(values, sizes):
                locked(self._publish, trained)
        if self.dictionary:
            self._looking, self._trainer = False, None

    def _publish(self, trained: Dictionary) -> None:
        """It is on the disk before any row can need it. If there is no room for it, rows do without."""
        self.look_for_dictionary()
        if self._file and self.dictionary is None:
            with self._file.open(self._directory, os.O_RDWR) as file:
                try:
                    for data, offset in ((trained.data, npy.DATA_OFFSET), (self._file.header(len(trained.data)), 0)):
                        system.write(file, data, offset)
                        system.sync(file.path)
                except OSError as error:
                    if error.errno not in system.NO_SPACE:
                        raise
            self.look_for_dictionary()


def read_dictionary(file: LeafFile, opened: Readable) -> Dictionary | None:
    """None if the leaf has none yet."""
    if not (size := file.rows_in_header(opened)):
        return None
    data = opened.read(min(size, MOST_DICTIONARY_BYTES), npy.DATA_OFFSET)
    try:
        return Dictionary(data)
    except ValueError:
        problem = f"the dictionary of {show(file.key)} is damaged or cut short"
        raise FormatError(problem, place=opened.path, advice="md.repair keeps the rows that do not need it.") from None
