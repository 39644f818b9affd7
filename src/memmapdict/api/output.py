"""The store that `convert` makes, from sources that have been looked at."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from memmapdict.api.sources import check_unchanged, progress_bar
from memmapdict.batch.ragged import Column
from memmapdict.disk import npy
from memmapdict.disk.compressor import Compressor
from memmapdict.disk.creation import create_store
from memmapdict.disk.leaves import files_of
from memmapdict.disk.store import Store
from memmapdict.formats.arrangement import Arrangement, Part
from memmapdict.formats.encoded_images import files_for, packed_files
from memmapdict.formats.entries import Dense
from memmapdict.formats.entry_copier import EntryCopier
from memmapdict.formats.new_codecs import chosen_schema
from memmapdict.schema import CodecLike, Field, Key, Schema


class Output(NamedTuple):
    """What `convert`, or `save` of a table, was told of the new store."""

    path: str
    overwrite: bool
    codec: CodecLike = None
    sync: bool = True
    #: Whether to show no bar, even on a terminal.
    quiet: bool = False

    def make(self, own: Schema, parts: Callable[[], Iterable[Part]], nbytes: int, episodic: bool) -> Store:
        """Make a store of the rows of each part, one after another. `own` describes them together."""
        schema = chosen_schema(own, self.codec, parts(), episodic)

        def fill(directory: str) -> None:
            done, inner, files = 0, math.prod((schema.batch_size or ())[1:]), files_of(schema)
            # One for all the parts, since none may have enough rows to train a dictionary.
            encoders = {
                key: Compressor(directory, files[key].dictionary, field).encode
                for key, field in schema.fields.items()
                if field.codec
            }
            with contextlib.nullcontext(int) if self.quiet else progress_bar(self.path, nbytes) as progress:
                for contents, arranged in parts():
                    copier, first = EntryCopier(contents.path, directory, progress), done // (inner or 1)
                    for key, field in schema.fields.items():
                        if isinstance(leaf := arranged.leaves[key], Dense) and not field.codec:
                            with files[key].rows.open(directory, os.O_RDWR) as file:
                                copier.write(leaf, file, npy.DATA_OFFSET + first * files[key].rows.row_bytes)
                        else:
                            files[key].write(directory, first, _pieces(copier, arranged, key, field), encoders.get(key))
                    check_unchanged(contents)
                    done += math.prod(arranged.schema.batch_size or ())

        return create_store(self.path, schema, overwrite=self.overwrite, sync=self.sync, finish=fill)


def _pieces(copier: EntryCopier, arranged: Arrangement, key: Key, field: Field) -> Iterator[Column]:
    leaf = arranged.leaves[key]
    if files := files_for(copier.source, leaf, arranged.schema.fields[key], field):
        for rows in packed_files(copier, key, field, files):
            yield rows
            copier.progress(leaf.nbytes * len(rows) // math.prod(files.lead))
    elif isinstance(leaf, Dense):
        yield from copier.stream(leaf)
    else:
        for block in copier.blocks(leaf):
            block.check_fits(field, key)
            yield block
