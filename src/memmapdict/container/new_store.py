"""A new store from data in memory, or from a view."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from memmapdict.batch.encoded import Encoded
from memmapdict.batch.image_files import stands_for_file
from memmapdict.batch.leaves import holds_keys, leaves_of, with_dtype
from memmapdict.batch.ragged import Column, Ragged
from memmapdict.batch.values import value_for
from memmapdict.compression.rows import SIZES
from memmapdict.container.checkpoint.notes import as_array, group_notes, is_faulty_table, leaf_notes, split
from memmapdict.container.checkpoint.restore import warn_of_lost_values
from memmapdict.container.checkpoint.ties import owners_of
from memmapdict.container.episodes import warn_of_fused_episodes
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.new_fields import ImageKeys, field_of_files, require_extras, with_own_codecs
from memmapdict.disk.creation import create_store
from memmapdict.disk.store import Store
from memmapdict.engine.plan import Plan
from memmapdict.errors import BatchDimsError, SchemaError, reworded, warn
from memmapdict.schema import CodecLike, Key, Schema, as_batch_size, with_codecs
from memmapdict.schema.keys import show
from memmapdict.schema.meaning import IS_NULL
from memmapdict.schema.structure import Notes, dump_notes


def save_store(
    path: str,
    data: Any,
    batch_size: Any,
    overwrite: bool,
    sync: bool,
    attrs: Mapping[str, Any] | None,
    progress: Callable[[int], object] | None = None,
    codec: CodecLike = None,
    tied: bool = False,
) -> Store:
    """`progress` is told the size of each piece as it is written."""
    if isinstance(data, MemmapDict):
        warn_of_lost_attrs(data, attrs or ())
        warn_of_lost_next_obs(data)
        warn_of_fused_episodes(data._plan, data._selection)
    require_extras(codec)
    sizes = None if batch_size is None else as_batch_size(batch_size)
    try:
        return _save_leaves(path, data, None, sizes, overwrite, sync, attrs, progress, codec, tied)
    except SchemaError as error:
        if sizes or hasattr(data, "batch_size") or ImageKeys(codec).asked:
            raise
        if sizes is None and is_faulty_table(data, error):
            raise reworded(error, advice=f"{error.advice} For a checkpoint, pass batch_size=().".lstrip()) from None
    return _save_leaves(path, *split(data), (), overwrite, sync, attrs, progress, codec, tied)


def _save_leaves(
    path: str,
    data: Any,
    notes: Notes | None,
    sizes: tuple[int, ...] | None,
    overwrite: bool,
    sync: bool,
    attrs: Mapping[str, Any] | None,
    progress: Callable[[int], object] | None,
    codec: CodecLike,
    tied: bool,
) -> Store:
    """Every item of `data` is a leaf or a group. `notes` are those of its groups, if it stands for other data."""
    leaves, groups = leaves_of(data if holds_keys(data) else {"data": data})
    images = ImageKeys(codec)
    leaves = {key: with_dtype(key, value) for key, value in images.whole(leaves).items()}
    try:
        files = [key for key, value in leaves.items() if images.are_files(key, value)]
        schema = (
            _schema_with_files(data, leaves, groups, sizes, files) if files else _schema_of(data, leaves, groups, sizes)
        )
    except BatchDimsError as error:  # `save` has no `batch_dims` to advise on
        raise reworded(error, advice="Every leaf must start with the batch size.") from None
    schema = with_codecs(with_own_codecs(schema, leaves), codec)
    schema = schema._with(schema.batch_size or (), {**schema.attrs, **(attrs or {})})
    owners = owners_of(leaves, schema.fields) if tied else {}
    fields = {key: field for key, field in schema.fields.items() if key not in owners}
    notes = group_notes(data, schema, bool(groups)) if notes is None else notes
    notes = notes | leaf_notes({key: value for key, value in leaves.items() if key not in files}, schema)
    leaves = {key: as_array(leaves[key], field, notes.get(key)) for key, field in fields.items()}
    values = {key: value_for(key, field, leaves[key], schema.batch_size or ()) for key, field in fields.items()}
    for key, value in values.items():
        if isinstance(leaves[key], int):  # which may be too large: better found before the rest is written
            value.check()

    def pieces(key: Key) -> Iterator[Column]:
        for piece in values[key].stream():
            yield piece
            if progress:
                progress(_raw_bytes(piece))

    contents = {key: pieces(key) for key in values}
    return create_store(
        path, schema, contents, overwrite=overwrite, sync=sync, tied=owners, structure=dump_notes(notes)
    )


def warn_of_lost_attrs(store: MemmapDict, given: Container[str] = ()) -> None:
    """A foreign file's attrs may be data: a list with an item for each row that no leaf can hold."""
    warn_of_lost_values(store)
    _warn_of_lost_nulls(store._plan)
    if lost := [repr(name) for name in store._plan.source.odd_attrs() if name not in given]:
        warn(f"the members differ in the attrs {', '.join(lost[:8])}. The copy has only those of the first.")


def _warn_of_lost_nulls(plan: Plan) -> None:
    masked = (name for name, key in zip(plan.fields, plan.keys, strict=True) if (IS_NULL, *key) in plan.seen.fields)
    if lost := [show(name) for name in masked if (IS_NULL, *name) not in plan.fields]:
        warn(f"this view leaves {IS_NULL!r} out, so the copy has plain values for the nulls of {', '.join(lost[:8])}")


def warn_of_lost_next_obs(store: MemmapDict, chosen: Container[Key] | None = None) -> None:
    """Before a handle's leaves, or the `chosen` ones, are copied."""
    plan = store._plan
    if any(table.observations for table in plan.source.tables()):
        for name, key in zip(plan.fields, plan.keys, strict=True):
            for segment in plan.source.segments(key) if chosen is None or name in chosen else ():
                if segment.key(key) in segment.table.observations:
                    return warn(
                        f"{segment.table.path} is an EpisodeBuffer, and this copy has no next_obs, so it lacks each "
                        "episode's last observation. Use the buffer's snapshot(), or for plain rows with next_obs, "
                        "md.build(path, md.EpisodeBuffer(source))."
                    )


def handle(store: Store, backend: str) -> MemmapDict:
    store.map_all()
    return MemmapDict(Plan(store, backend))


def _raw_bytes(piece: Column) -> int:
    if isinstance(piece, Encoded):
        return int(piece.entries[:, SIZES:].prod(axis=1).sum()) * piece.field.fixed_items * piece.field._itemsize
    return (piece.values if isinstance(piece, Ragged) else piece).nbytes


def _needs_batch_dim(value: Any) -> bool:
    try:
        field = Schema.infer({"data": value}, 1)["data"]
    except SchemaError:
        return False
    return bool(field.varying_dims)


def _schema_with_files(
    data: Any, leaves: dict[Key, Any], groups: list[Key], batch_size: tuple[int, ...] | None, files: list[Key]
) -> Schema:
    """The leaves named in `files` are image files, one a row."""
    own = getattr(data, "batch_size", None)
    batch_size = tuple(own) if batch_size is None and own is not None else batch_size
    fields, stand_ins = {}, {}
    for key in files:
        dims = int(not stands_for_file(leaves[key])) if batch_size is None else len(batch_size)
        fields[key], batch = field_of_files(key, leaves[key], dims)
        stand_ins[key] = np.broadcast_to(False, batch)
        batch_size = batch if batch_size is None else batch_size
    whole = isinstance(data, MemmapDict) and data.schema.fields.keys() == leaves.keys()
    schema = _schema_of(data if whole else leaves, leaves | stand_ins, groups, batch_size)
    attrs = data.attrs if isinstance(data, MemmapDict) else None
    return Schema._of({**schema.fields, **fields}, schema.groups, schema.batch_size, attrs)


def _schema_of(data: Any, leaves: dict[Key, Any], groups: list[Key], batch_size: tuple[int, ...] | None) -> Schema:
    own = getattr(data, "batch_size", None)
    if isinstance(data, MemmapDict) and batch_size in (None, own):
        return data.schema
    if batch_size is None and own is not None:
        batch_size = tuple(own)
    # A TensorDict knows more than its leaves do: that a NonTensorStack varies in size, whatever it holds now.
    tree = data if own is not None and not isinstance(data, MemmapDict) else {**leaves, **{key: {} for key in groups}}
    if batch_size is None:
        try:
            return Schema.infer(tree, 1)
        except SchemaError:
            # With no batch dim a leaf is one array or one text, so a list of texts or of uneven rows cannot be one.
            if any(_needs_batch_dim(value) for value in leaves.values()):
                raise
            batch_size = ()
    schema = Schema.infer(tree, len(batch_size))
    if schema.fields and (schema.batch_size or ()) != batch_size:
        raise SchemaError(
            f"batch_size is {list(batch_size)}, but the leaves start with {list(schema.batch_size or ())}"
        )
    return schema._with(batch_size, data.attrs if isinstance(data, MemmapDict) else None)
