"""`build`: a store from a dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from memmapdict.batch.arguments import check_int
from memmapdict.batch.backends import BackendName, check_backend
from memmapdict.batch.exact_ints import check_ints
from memmapdict.batch.leaves import json_keys
from memmapdict.container.draft import Draft
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_fields import ImageKeys, field_of_files, require_extras
from memmapdict.container.new_store import handle
from memmapdict.disk.store import Store
from memmapdict.disk.store_stage import is_store, taken
from memmapdict.errors import SchemaError, warn
from memmapdict.loading import samples
from memmapdict.loading.datasets import class_names, makes_tensors
from memmapdict.loading.feeds import Iterated, feed_of
from memmapdict.loading.image_columns import decodes_by_row, with_image_files
from memmapdict.loading.sample_writer import blaming, wider_fields
from memmapdict.loading.samples import Fields, Sample
from memmapdict.schema import CodecLike, Field, Key, Schema, as_schema, codec_for, with_codecs
from memmapdict.schema.codec import RAW
from memmapdict.schema.field import with_its_codec
from memmapdict.schema.keys import show
from memmapdict.schema.meaning import attr_name
from memmapdict.system.paths import PathLike, absolute
from memmapdict.tables.in_memory import as_table, is_table

if TYPE_CHECKING:
    from memmapdict.tables.table import MemoryTable

#: A schema is inferred from this many samples; from up to the most, while some leaf has been empty in them all.
_PROBED, _MOST_PROBED, _MOST_PROBED_BYTES = 16, 4096, 1 << 28


def build(
    path: PathLike,
    dataset: Any,
    workers: int = 0,
    *,
    schema: Any = None,
    keys: Sequence[str] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    backend: BackendName = "torch",
    codec: CodecLike = None,
) -> MemmapDict:
    """Write each sample of a dataset as a row of a store.

    The store does not open until it is complete, and the same call resumes a build that was stopped.

    Args:
        path: The store's directory.
        dataset: Anything with `len` and integer indexing, or any iterable. A sample is a dict, a TensorDict, a
            dataclass, a tuple or a bare value. A pyarrow table, a pandas DataFrame or a Hugging Face dataset is
            read by column, and keeps its dtypes, nulls and class names.
        workers: Processes that fetch and write samples. An iterable, and a table that is read by column, are
            always read in the calling process.
        schema: A `Schema`, a YAML file's path or a dict of fields. Without it the fields are inferred, and the dims in
            which samples differ become variable.
        keys: Names for the items of samples that are tuples, or for a bare value. Of a table, the columns to take.
        overwrite: Discard the store at the path, finished or not.
        progress: Whether to show a bar. By default, only on a terminal.
        backend: `"torch"` or `"numpy"`, for the store that is returned.
        codec: Compress rows: `"zstd"`, `"jpeg"` or `"png"` for the leaves that it suits, or a dict of them by key or
            group. With `"jpeg"` or `"png"`, a `Path` or the `bytes` of an image file is stored as it is.

    Returns:
        The store, flushed and open for writing.

    Raises:
        SchemaError: A sample does not fit, or the unfinished store at the path is of another dataset or codec.
        ImportError: A codec's extra is not installed.
        FileExistsError: A finished store, or something else, is at the path.
        TypeError: `dataset` does not give samples, as with a dict or a loader of batches.

    Example:
        >>> store = md.build("pairs", [(np.zeros(5, np.float32), n % 2) for n in range(4)], keys=["x", "y"])
        >>> store["y"].tolist()
        [0, 1, 0, 1]
    """
    check_backend(backend)
    where, workers = absolute(path), check_int("workers", workers, 0)
    require_extras(codec)
    given = None if schema is None else with_codecs(as_schema(schema), codec)
    names = _names(keys, given)
    images = ImageKeys(codec, given)
    feed: Iterated
    if table := _table_of(dataset, images):
        from memmapdict.loading.table_feed import Tabular

        feed = Tabular(table, None if keys is None else names, given, codec, makes_tensors(dataset))
        given = feed.schema
    else:
        whole = () if given is None else json_keys(given.fields)
        take = functools.partial(samples.leaves_of, names=names, images=images, whole=whole)
        feed = feed_of(where, with_image_files(dataset, images, names), take, workers)
    stated = (0,) if given is None or given.batch_size is None else given.batch_size
    if len(stated) != 1 or (stated[0] and feed.length not in (None, stated[0])):
        raise SchemaError(f"the schema has batch_size {list(stated)}, but a build makes one row of each sample")
    with contextlib.closing(Draft(where)) as draft, contextlib.closing(feed):
        _begin(draft, feed, given, names, codec, overwrite, class_names(dataset))
        total = operator.length_hint(dataset) or None if feed.length is None else feed.length
        with draft.bar(total, progress) as bar:
            while not _fill(draft, feed, codec, bar):
                pass
        if draft.done < draft.store.stop and feed.length is None:
            raise draft.mismatch(f"that had {draft.store.stop:,} samples or more")
        draft.finish()
    return handle(Store(where, True), backend)


def _table_of(dataset: Any, images: ImageKeys) -> MemoryTable | None:
    """None for a dataset that is to be read by row."""
    table = as_table(dataset) if is_table(dataset) else None
    return None if table is None or decodes_by_row(dataset, table, images) else table


def _names(keys: Sequence[str] | None, schema: Schema | None) -> list[str] | None:
    if keys is None:
        return None if schema is None else list(dict.fromkeys(key[0] for key in schema.fields))
    names = [keys] if isinstance(keys, str) else list(keys)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise ValueError(f"keys must be distinct strings, one for each item of a sample, not {keys!r:.80}")
    return names


def _begin(
    draft: Draft,
    feed: Iterated,
    given: Schema | None,
    names: list[str] | None,
    codec: CodecLike,
    overwrite: bool,
    meanings: Mapping[Key, Any],
) -> None:
    """Take over the unfinished store at the path, or make one."""
    while True:
        if draft.claim() and not overwrite:
            draft.resume()
            if draft.done:
                return _check_same(draft, feed, given, codec)
            overwrite = True  # there is nothing to lose
        if not overwrite and is_store(draft.path):
            if draft.claim():  # made this moment
                draft.close()
                continue
            raise taken(draft.path)
        try:
            schema = _infer(feed.head(), names, codec) if given is None else given
            attrs = {attr_name(key): meanings[key] for key in schema.fields if key in meanings}
            schema = schema._with(schema.batch_size, {**attrs, **schema.attrs}) if attrs else schema
            return draft.create(schema, feed.length, given is None, overwrite)
        except FileExistsError:
            draft.close()
            if overwrite or not is_store(draft.path):
                raise


def _fill(draft: Draft, feed: Iterated, codec: CodecLike, bar: Any) -> bool:
    """Write until the dataset ends, which returns True, or until the fields have had to be widened."""
    if (misfit := draft.follow(feed.fill(draft), bar)) is None:
        return True
    old = draft.store.schema.fields
    with blaming(draft.done):
        new = with_codecs(Schema._of(wider_fields(old, misfit)), codec).fields
        draft.check_ints(new)
    changes = ", ".join(f"{show(key)} from {old[key]} to {new[key]}" for key in old if old[key] != new[key])
    warn(
        f"sample {draft.done} is unlike those before it, so the build changes {changes} and copies the rows that are "
        "done. Pass a schema to avoid the copy, or to refuse such samples."
    )
    draft.widen(new)
    return False


def _infer(head: Iterator[Sample], names: list[str] | None, codec: CodecLike) -> Schema:
    images = ImageKeys(codec)
    seen: list[Sample] = []
    fields: dict[Key, Field] = {}
    size = 0
    for index, sample in enumerate(itertools.islice(head, _MOST_PROBED)):
        seen.append(sample)
        size += samples.size_of(sample)
        with blaming(index):
            for key in sample.keys() & seen[0].keys() - fields.keys():
                if images.are_files(key, sample[key]):
                    fields[key] = field_of_files(key, sample[key], 0)[0]
                elif not samples.is_empty(sample[key]) and (field := samples.field_of(key, sample[key])):
                    fields[key] = field
        if size > _MOST_PROBED_BYTES or (len(seen) >= _PROBED and len(fields) == len(seen[0])):
            break
    if not seen or not seen[0]:
        raise SchemaError(f"{'sample 0 has no leaves' if seen else 'the dataset is empty'}, so it needs a schema")
    if names is not None and (others := [key for key in seen[0] if key[0] not in names]):
        raise SchemaError(
            f"keys names the items of a tuple, and sample 0 has keys of its own, such as {show(others[0])}. To choose "
            "or rename them, do so in the dataset."
        )
    for key in seen[0].keys() - fields.keys():
        field = samples.field_of(key, seen[0][key])
        if field is None:
            raise SchemaError(f"{show(key)} is an empty list in the first {len(seen):,} samples. Pass a schema.")
        fields[key] = field
    for key in seen[0]:  # what suits them all, as when some are grey or have a palette
        if any(images.are_files(key, sample.get(key)) for sample in seen) and not fields[key].text:
            fields[key] = field_of_files(key, [sample[key] for sample in seen if key in sample], 1)[0]
    found: Fields = {key: fields[key] for key in seen[0]}
    for index, sample in enumerate(seen):
        with blaming(index):
            found = wider_fields(found, sample)
    for index, sample in enumerate(seen):  # a later one may have turned ints into floats
        with blaming(index):
            for key, field in found.items():
                check_ints(key, field, sample[key])
    return with_codecs(Schema._of(found, {}, None, {}), codec)


def _check_same(draft: Draft, feed: Iterated, given: Schema | None, codec: CodecLike) -> None:
    """Raise unless the dataset can be the one that the rows came from."""
    if feed.length != draft.length:
        was, now = ("no length" if n is None else f"{n:,} samples" for n in (draft.length, feed.length))
        raise draft.mismatch(f"that had {was}, and this has {now}")
    fields = draft.store.schema.fields
    _check_codecs(draft, given, codec)
    if given is not None:
        for key in (*fields, *given.fields):
            old, new = fields.get(key), given.fields.get(key)
            if not (old and new) or old != dataclasses.replace(new, codec=old.codec):
                raise draft.mismatch(f"{show(key)} was {old or 'absent'}, and is {new or 'absent'} in this schema")
        draft.inferred = False
    first = next(feed.head(), None)
    if first is None:
        raise draft.mismatch("this one is empty")
    changed = _change_in(draft, 0, first)
    for key, value in first.items():
        own = samples.field_of(key, value) if draft.inferred and isinstance(value, np.ndarray) and value.size else None
        if own and own.dtype != fields[key].dtype:
            raise draft.mismatch(f"{show(key)} was {fields[key].dtype}, and is {own.dtype} now")
    if not changed and draft.done > 1 and (last := feed.last_written(draft)) is not None:
        changed = _change_in(draft, draft.done - 1, last)  # a file that was added or removed has shifted it
    if changed:
        warn(
            f"{draft.path}: resuming after {draft.done:,} rows, though {changed} has changed since they were written. "
            "If the dataset or its order is another one, pass overwrite=True."
        )


def _change_in(draft: Draft, index: int, sample: Sample) -> str | None:
    """What of a sample is not as in its finished row."""
    try:
        row = samples.encode(draft.store.schema.fields, sample)
    except SchemaError as error:
        raise draft.mismatch(f"sample {index:,} does not fit them ({error})") from None
    key = draft.changed_key(row, index, index + 1)
    return f"{show(key)} of sample {index:,}" if key else None


def _check_codecs(draft: Draft, given: Schema | None, codec: CodecLike) -> None:
    schema = draft.store.schema
    if given is None:
        unasked = {key: "none" for key in schema.fields if codec_for(codec, key) is None}
        given = with_codecs(with_codecs(schema, unasked), codec)
    for key, old in schema.fields.items():
        if (new := given.fields.get(key, old)).codec != old.codec and new.codec != RAW:
            raise SchemaError(
                f"{draft.path} has {draft.done:,} rows from an unfinished build in which {show(key)} is "
                f"{with_its_codec(old)}, and not {with_its_codec(new)}",
                advice="Resume with that codec, or pass overwrite=True to discard them.",
            )
