"""The commands that look inside: `info`, `show` and `stats`."""

from __future__ import annotations

import itertools
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from memmapdict.batch.batch_type import BatchType
from memmapdict.batch.leaves import leaves_of
from memmapdict.cli import arguments, terminal, url_options
from memmapdict.cli.arguments import RowList, spelt
from memmapdict.cli.classes import Names, class_names, listed
from memmapdict.cli.episodes import episode_figures, episode_line
from memmapdict.cli.sizes import Size, sizes_of, total_of, total_text
from memmapdict.cli.terminal import counted, say
from memmapdict.container import display
from memmapdict.container.memmapdict import MemmapDict
from memmapdict.container.view import tables_of
from memmapdict.disk import scan
from memmapdict.errors import UnmappableError
from memmapdict.formats import demonstrations, registry
from memmapdict.formats.arrangement import chosen_entries
from memmapdict.formats.entries import Dense, Refused, Varying
from memmapdict.remote.store import AnyStore
from memmapdict.schema import Field, Key, with_codecs
from memmapdict.schema.dtypes import EXTENDED
from memmapdict.schema.meaning import attr_name, classes_of
from memmapdict.summary.stats import summarise


@click.command()
@arguments.source_argument
@arguments.keys_option
@arguments.stack_option
@arguments.json_option
@url_options.all_options
def info(source: str, keys: tuple[str, ...], stack: bool, as_json: bool) -> None:
    """Print the tree of keys, with dtypes, shapes, sizes and codecs, and the lengths of episodes."""
    paths = arguments.members(source)
    try:
        whole = arguments.open_paths(paths, stack, ())
    except UnmappableError as error:
        if len(paths) > 1 or stack or as_json:
            raise
        _list_unmapped(source, paths[0], keys)
        warnings.warn(str(error), terminal.Note, stacklevel=1)
        return
    store, episodes = arguments.select_keys(whole, keys), episode_figures(whole)
    schema, tables, sizes = store.schema, tables_of(store), sizes_of(store)
    sealed = all(isinstance(table, AnyStore) and table.checksummed for table in tables)
    capacity = tables[0].capacity if len(tables) == 1 and isinstance(tables[0], AnyStore) else None
    if as_json:
        described = [
            _named(key, field, store) | {"dims": field.dims, "doc": field.doc} | _stored_as(sizes[key])
            for key, field in schema.fields.items()
        ]
        is_known = all(size.raw is not None for size in sizes.values())
        terminal.say_json(
            {
                "paths": [table.path for table in tables],
                "batch_size": store.batch_size,
                **_figures(total_of(sizes) if is_known else Size(None, None)),
                "sealed": sealed,
                "capacity": capacity,
                "episodes": episodes,
                "attrs": schema.attrs,
                "leaves": described,
            }
        )
        return
    facts = [f"batch_size {list(store.batch_size)}", total_text(sizes)]
    facts += [counted(len(tables), "store")] * (len(tables) > 1) + ["sealed"] * sealed
    facts += [f"a ring of capacity {capacity:,}"] if capacity else []
    say(f"{arguments.shown(source)}: {', '.join(facts)}")
    lines, left = [], iter(sizes.values())
    bare = with_codecs(schema, "none")  # they have a column of their own
    for depth, name, kind, _ in display.outline(BatchType(bare.fields, bare.groups), store.batch_size):
        lines.append(("  " * depth + name, kind, *(_cells(next(left)) if kind else [""] * 4)))
    terminal.say_table(lines, left=2)
    if episodes:
        say(episode_line(episodes))
    attrs = dict(schema.attrs)
    for key in schema.fields if attrs else ():
        if (names := classes_of(attrs, key)) is not None:
            say(f"classes of {spelt(key)} ({len(names):,}): {_cut(listed(range(len(names))[:200], names))}")
            if len(attrs[attr_name(key)]) == 1:
                del attrs[attr_name(key)]
    if attrs:
        say("attrs:")
    for name, value in attrs.items():
        say(f"  {name}: {_cut(repr(value))}")


def _figures(size: Size) -> dict[str, Any]:
    return {"nbytes": size.raw, "stored_nbytes": size.stored, "ratio": size.ratio, "estimated": size.estimated}


def _stored_as(size: Size) -> dict[str, Any]:
    codecs = [codec and codec.as_dict() for codec in size.codecs or [None]]
    return _figures(size) | {"codec": codecs[0] if len(codecs) == 1 else {"name": "mixed", "members": codecs}}


def _cells(size: Size) -> list[str]:
    raw = "varies" if size.raw is None else display.human_bytes(size.raw)
    if size.tied_to:
        return [raw, "", f"tied to {spelt(size.tied_to)}", ""]
    codecs = " and ".join(map(arguments.spelt_codec, size.codecs))
    return [raw, codecs, size.stored_text(), size.ratio_text()] if codecs else [raw, "", "", ""]


def _list_unmapped(source: str, path: str, keys: tuple[str, ...]) -> None:
    """What a file holds that has to be converted, so that its keys and axes can be chosen."""
    kind, lines = registry.detect(path), []
    with registry.reading(path, kind) as contents:
        for key, entry in chosen_entries(contents, keys or None)[0].items():
            if isinstance(entry, Dense):
                what = f"{entry.dtype}{list(entry.shape)}"
            elif isinstance(entry, Varying):
                what = f"{list(entry.lead)} of {entry.field}"
            else:
                what = entry.why if isinstance(entry, Refused) else _cut(repr(entry.value))
            size = display.human_bytes(entry.nbytes) if isinstance(entry, Dense | Varying) else ""
            lines.append((f"  {spelt(key)}", what, size))
        if advice := demonstrations.hint(contents):
            warnings.warn(advice, terminal.Note, stacklevel=1)
    say(f"{arguments.shown(source)}: {kind.title}")
    terminal.say_table(lines, left=2)


def _named(key: Key, field: Field, store: MemmapDict) -> dict[str, Any]:
    return {"key": key, "dtype": field.dtype, "shape": store.batch_size + field.shape}


def _cut(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."


@click.command()
@arguments.source_argument
@click.option("--rows", "-r", type=RowList(), help="Numbers and slices, as in 1,55555,10:20,-1.  [default: :5]")
@arguments.keys_option
@click.option("--full", is_flag=True, help="Print every element and digit of large values.")
@arguments.stack_option
@url_options.all_options
def show(source: str, rows: list[int | slice] | None, keys: tuple[str, ...], full: bool, stack: bool) -> None:
    """Print some rows."""
    whole = arguments.open_source(source, stack)
    store, names = arguments.select_keys(whole, keys), class_names(whole.schema)
    if rows is None and not store.batch_size:
        _show_row(store, full, names)
        return
    arguments.require_rows(store)
    chosen = arguments.ranges(rows or [slice(5)], len(store))
    if not any(chosen):
        size = counted(len(store), "row")
        warnings.warn(f"nothing to show: {arguments.shown(source)} has {size}", terminal.Note, stacklevel=1)
    for number in itertools.chain.from_iterable(chosen):
        say(f"row {number}")
        _show_row(store[number], full, names)


def _show_row(row: MemmapDict, full: bool, names: Names) -> None:
    for key, field in row.schema.fields.items():
        value = row[key]
        if field.varying_dims and row.batch_size:  # several items, each of its own size
            for index in itertools.islice(np.ndindex(row.batch_size), None if full else 6):
                _show_value(f"  {spelt(key)}{list(index)}:", field, value[index], full, names.get(key, ()))
            if not full and math.prod(row.batch_size) > 6:
                say(f"  ... {math.prod(row.batch_size) - 6:,} more")
        else:
            _show_value(f"  {spelt(key)}:", field, value, full, names.get(key, ()))


def _show_value(head: str, field: Field, value: Any, full: bool, names: Sequence[Any]) -> None:
    if field.text:
        start = value[:201] if isinstance(value, str | bytes) else value
        say(f"{head} {value!r}" if full else f"{head} {_cut(repr(start))}")
        return
    shape, edge = tuple(value.shape), 3 if len(value.shape) < 3 else 2
    summarised = not full and math.prod(shape) > 64
    if summarised:  # NumPy prints only the edges, so only those are read, with one element for the gap
        edges = (np.r_[: edge + 1, size - edge : size] if size > 2 * edge else np.arange(size) for size in shape)
        value = value[np.ix_(*edges)]
    array = np.asarray(value)
    with np.errstate(all="ignore"):
        array = array.astype(np.float32) if field.dtype in EXTENDED else array
        text = np.array2string(
            array,
            max_line_width=116,
            precision=17 if full else 6,
            threshold=0 if summarised else sys.maxsize,
            edgeitems=edge,
        )
    lines = [line for line in text.splitlines() if line]
    if len(shape) <= 1 and not summarised and names and any(0 <= number < len(names) for number in array.flat):
        named = listed(array.ravel().tolist(), names)
        lines[-1] += f" ({named if full else _cut(named)})"
    head = f"{head} {Field(field.dtype, shape)}" if shape else head
    for line in [f"{head} {lines[0]}"] if len(lines) == 1 else [head, *(f"    {line}" for line in lines)]:
        say(line)


@click.command()
@arguments.source_argument
@click.option("--rows", "-r", type=RowList(), help="Numbers and slices, as in ::100.  [default: all]")
@arguments.keys_option
@arguments.stack_option
@arguments.json_option
@url_options.all_options
def stats(source: str, rows: list[int | slice] | None, keys: tuple[str, ...], stack: bool, as_json: bool) -> None:
    """Print each leaf's range, mean, spread, NaNs and infinities."""
    store = arguments.open_source(source, stack, keys)
    store = arguments.rows_of(store, rows) if rows else store
    leaves = leaves_of(store)[0]
    figures = ("count", "min", "max", "mean", "std", "nan", "inf")
    found: list[dict[str, Any]] = []
    with scan.progress("reading", store.nbytes) as advance:
        for key, field in store.schema.fields.items():
            summary = summarise(key, field, leaves[key], store.batch_size, advance)
            of = "lengths" if field.text else "magnitudes" if field.numpy.kind == "c" else "values"
            found.append(_named(key, field, store) | {"of": of} | {name: summary[name] for name in figures})
    if as_json:
        terminal.say_json({"leaves": found})
        return
    lines: list[tuple[str, ...]] = [("key", "dtype", *figures)]
    for leaf in found:
        kind = leaf["dtype"] if leaf["of"] == "values" else f"{leaf['dtype']} ({leaf['of']})"
        lines.append((spelt(leaf["key"]), kind, *(_figure(leaf[name]) for name in figures)))
    terminal.say_table(lines, left=2)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


COMMANDS = (info, show, stats)
