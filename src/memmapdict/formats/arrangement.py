"""From what a source holds to the schema of a store: which keys, which axis holds the rows, and what goes to attrs."""

from __future__ import annotations

import itertools
import math
import operator
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memmapdict.batch.dense_value import DenseValue
from memmapdict.batch.values import value_for
from memmapdict.errors import FormatError, SchemaError, reworded, warn
from memmapdict.formats.blobs import Scratch, parsing
from memmapdict.formats.derived_entries import listed, permuted
from memmapdict.formats.entries import Contents, Dense, Entry, Plain, Refused, Varying, held
from memmapdict.kernels.types import Shape
from memmapdict.schema import Field, Key, Schema, plain_attrs
from memmapdict.schema.infer import describe
from memmapdict.schema.keys import KeyLike, as_key, show, suggestion
from memmapdict.schema.limits import MAX_ATTRS
from memmapdict.schema.meaning import IS_NULL
from memmapdict.schema.step_keys import EPISODE

Axis = int | Mapping[Any, int] | None
Keys = Sequence[KeyLike] | str | None
#: The most names in a message, and about the most characters that they take.
_SHOWN, _SHOWN_TEXT = 12, 220
#: D4RL's flags of last steps.
FLAGS = ("terminals", "timeouts")


class Arrangement(NamedTuple):
    schema: Schema
    leaves: dict[Key, Dense | Varying]
    #: The entries that went to attrs.
    plain: dict[Key, Plain]

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves.values())


#: One source of a store's rows, while it is open.
Part = tuple[Contents, Arrangement]


class Unstorable(FormatError):
    """Some entries cannot be stored. The others could, and `others` has the fewest keys that stand for them."""

    others: Sequence[Key] = ()


def arrange(contents: Contents, keys: Iterable[KeyLike] | str | None = None, axis: Axis = None) -> Arrangement:
    """The store that these contents make. Raises `Unstorable`, naming each entry that has no place in it."""
    entries, groups = chosen_entries(contents, keys)
    batch, fields = contents.batch_size, contents.fields
    if axis is not None:
        moved = axis_first(contents, entries, axis)
        if not batch or any(moved[key] is not entry for key, entry in entries.items()):
            batch, fields = _rows_of(contents.path, moved), {}
        entries = moved
    if batch is None:
        batch = _usual_batch(entries)

    attrs = _chosen_attrs(contents, [*entries, *groups])
    plain: dict[Key, Plain] = {}
    leaves: dict[Key, Dense | Varying] = {}
    refused: dict[Key, Refused] = {}
    with parsing(contents.path):
        for key, entry in entries.items():
            found = settled(key, entry, batch)
            if isinstance(found, Plain):
                plain[key] = found
                found = _keep(attrs, key, found.value) or found
            if isinstance(found, Refused):
                refused[key] = found
            elif not isinstance(found, Plain):
                leaves[key] = found
    if refused and not (leaves and all(entry.minor for entry in refused.values())):
        raise _unstorable(contents.path, entries, refused)
    if refused:
        reasons = enumerated({key: entry.why for key, entry in refused.items()})
        warn(f"{contents.path}: {reasons}. The rest is read without that.", UserWarning)
    described = {key: _field(leaf, len(batch), fields.get(key)) for key, leaf in leaves.items()}
    try:
        schema = Schema._of(described, groups, batch, attrs)
    except SchemaError as error:
        raise FormatError(f"{contents.path}: {error}") from None
    return Arrangement(schema, {key: leaves[key] for key in schema.fields}, plain)


def chosen_entries(
    contents: Contents, keys: Iterable[KeyLike] | str | None, besides: Key | None = None
) -> tuple[dict[Key, Entry], dict[Key, str | None]]:
    """The entries and the groups that these keys stand for, with their masks. `besides` may be a key, and absent."""
    entries, groups = contents.entries, contents.groups
    if keys is not None:
        given = [keys] if isinstance(keys, str) else list(keys)
        if not given:
            raise ValueError("keys is empty. Leave it out to take everything.")
        chosen = dict.fromkeys(as_key(key) if as_key(key) == besides else find_key(contents, key) for key in given)
        if contents.episodic:
            chosen[EPISODE] = None
        chosen |= dict.fromkeys(key for key in entries if key[0] == IS_NULL and _nearest(key[1:], chosen))
        entries = {key: entry for key, entry in entries.items() if _nearest(key, chosen)}
        parents = {key[:depth] for key in chosen for depth in range(1, len(key))}
        groups = {key: doc for key, doc in groups.items() if key in parents or _nearest(key, chosen)}
    return entries, groups


def _chosen_attrs(contents: Contents, keys: Iterable[Key]) -> dict[str, Any]:
    """The attrs of the whole, and those of these keys and of the groups around them."""
    kept = {key[:depth] for key in keys for depth in range(len(key) + 1)} | {()}
    return {name: value for name, value in contents.attrs.items() if contents.attr_owners.get(name, ()) in kept}


def warn_of_hidden_rows(path: str, schema: Schema) -> None:
    """Warn where most keys have rows, and a few others leave the store without any, as D4RL's `metadata` does."""
    firsts: dict[str, set[tuple[int | None, ...]]] = {}
    for key, field in schema.fields.items():
        firsts.setdefault(key[0], set()).add(field.shape[:1])
    by_length: dict[int, list[Key]] = {}
    for name, (first, *others) in firsts.items():
        if first and first[0] and not others and "." not in name:  # dots mark a model's weights, which have no rows
            by_length.setdefault(first[0], []).append((name,))
    length, names = max(by_length.items(), key=lambda item: len(item[1]), default=(0, []))
    odd = [(name,) for name in firsts if (name,) not in names]
    if not schema.batch_size and odd and len(names) >= max(2, sum(firsts[name] != {()} for (name,) in odd)):
        flags = [name for name in FLAGS if (name,) in names]
        steps = f"{passing(flags)}, or " if flags else ""
        warn(
            f"{path}: the store has no rows, because of {some_of(odd)}. To get {length:,} rows, {steps}choose the "
            f"keys {some_of(names)}.",
            UserWarning,
        )


def options_for(episodes: bool | str | list[str]) -> list[str]:
    """`convert`'s argument as the words of a command line."""
    if isinstance(episodes, bool):
        return ["--episodes"]
    return [word for mark in ([episodes] if isinstance(episodes, str) else episodes) for word in ("--episodes", mark)]


def passing(episodes: bool | str | list[str]) -> str:
    return f"pass episodes={episodes!r} (`{shlex.join(options_for(episodes))}` on the command line)"


def _unstorable(path: str, keys: Iterable[Key], refused: Mapping[Key, Refused]) -> FormatError:
    problem = enumerated({key: entry.why for key, entry in refused.items()})
    tainted = {key[:depth] for key in refused for depth in range(1, len(key) + 1)}
    others: dict[Key, None] = {}
    for key in keys:
        if key not in tainted:
            others[next(key[:depth] for depth in range(1, len(key) + 1) if key[:depth] not in tainted)] = None
    if not others:
        return FormatError(f"{problem}.", place=path, advice=max(entry.advice for entry in refused.values()))
    error = Unstorable(problem, place=path)
    error.others = list(others)
    return error


def enumerated(reasons: Mapping[Key, str]) -> str:
    """Keys, each with what is wrong with it. Those with the same reason are told together."""
    by_reason: dict[str, list[str]] = {}
    for key, why in reasons.items():
        by_reason.setdefault(why, []).append(show(key))
    return "; ".join(
        f"{keys[0]} {why}" if len(keys) == 1 else f"each of {listing(keys)} {why}" for why, keys in by_reason.items()
    )


def some_of(keys: Iterable[Key]) -> str:
    return listing([show(key) for key in keys])


def listing(names: list[str]) -> str:
    shown = max(1, sum(size <= _SHOWN_TEXT for size in itertools.accumulate(map(len, names[:_SHOWN]))))
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def find_key(contents: Contents, given: KeyLike) -> Key:
    """The leaf or group that a key names, or else a path such as "a/b"."""
    wanted = as_key(given)
    if wanted in contents.entries:
        return wanted
    known = {key[:depth]: None for key in (*contents.entries, *contents.groups) for depth in range(1, len(key) + 1)}
    if wanted in known:
        return wanted
    found = [key for key in known if isinstance(given, str) and "/".join(key) == given.strip("/")]
    if len(found) > 1:
        raise KeyError(f"{contents.path}: {given!r} may mean {' or '.join(map(show, found))}. Give it as a tuple.")
    if not found:
        top, *rest = "/".join(wanted).split("/")
        meant = (contents.renamed.get(top, top), *rest)
        raise KeyError(f"{contents.path} has no key {show(wanted)}. {suggestion(meant, known)}")
    return found[0]


def _nearest(key: Key, among: Mapping[Key, Any]) -> Key | None:
    """The key itself, or the innermost of its groups, that is among these."""
    return next((key[:depth] for depth in range(len(key), 0, -1) if key[:depth] in among), None)


def axis_first(contents: Contents, entries: dict[Key, Entry], axis: Axis) -> dict[Key, Entry]:
    """The entries, each array with its axis moved to the front."""
    if axis is None:
        return entries
    given = axis if isinstance(axis, Mapping) else {}
    if not all(hasattr(one, "__index__") for one in (given.values() if isinstance(axis, Mapping) else [axis])):
        raise TypeError(f"axis is an int, or a dict of ints by key, not {axis!r:.80}")
    axes = {find_key(contents, key): operator.index(one) for key, one in given.items()}
    default = 0 if isinstance(axis, Mapping) else operator.index(axis)
    moved = dict(entries)
    for key, entry in entries.items():
        dim = axes.get(_nearest(key, axes) or (), default)
        if isinstance(entry, Dense):
            dims = list(range(len(entry.shape)))
            if not -len(dims) <= dim < len(dims):
                raise SchemaError(
                    f"{contents.path}: {show(key)} has shape {list(entry.shape)}, so no axis {dim}. Give an axis for "
                    "each key, or choose the keys that have rows."
                )
            if dim % len(dims):
                moved[key] = permuted(entry, [dims.pop(dim), *dims])
        elif axes.get(key) and not isinstance(entry, Refused):
            raise SchemaError(f"{contents.path}: {show(key)} is not one array, so its rows can only be along axis 0")
    return moved


def _lengths(entries: Mapping[Key, Entry]) -> dict[Key, Shape]:
    """The first dim of each entry that must be a leaf; failing any, of each that could be."""
    firm: dict[Key, Shape] = {}
    loose: dict[Key, Shape] = {}
    for key, entry in entries.items():
        if isinstance(entry, Dense):
            firm[key] = entry.shape[:1]
        elif isinstance(entry, Varying) and entry.field.dtype != "str":
            firm[key] = entry.lead[:1]
        elif isinstance(entry, Varying) and entry.lead:
            loose[key] = entry.lead[:1]
        elif isinstance(entry, Plain) and isinstance(entry.value, list):
            loose[key] = (len(entry.value),)
    return firm or loose


def _usual_batch(entries: Mapping[Key, Entry]) -> Shape:
    """As in `save`: the first dim if all leaves agree on it."""
    sizes = set(_lengths(entries).values())
    return sizes.pop() if len(sizes) == 1 else ()


def _rows_of(path: str, entries: Mapping[Key, Entry]) -> Shape:
    lengths = _lengths(entries)
    if len(set(lengths.values())) > 1:
        sizes = enumerated({key: f"has {size[0]:,}" if size else "has none" for key, size in lengths.items()})
        raise SchemaError(
            f"{path}: the keys disagree on the number of rows: {sizes}. Give an axis for each key, or choose keys."
        )
    return next(iter(lengths.values()), ())


def settled(key: Key, entry: Entry, batch: Shape) -> Entry:
    """The entry as a leaf of this batch size, as a value for attrs, or refused."""
    if isinstance(entry, Dense) and entry.shape[: len(batch)] != batch:
        raise ValueError(f"{show(key)} has shape {list(entry.shape)}, and the batch size is {list(batch)}")
    if isinstance(entry, Varying) and entry.lead != batch:
        if entry.field.dtype == "str" and math.prod(filter(None, entry.lead)) <= MAX_ATTRS:
            return Plain(listed(entry, Scratch()))
        items = "texts" if entry.field.text else "arrays of different sizes"
        return Refused(f"is {list(entry.lead)} {items}, and so needs that batch size, not {list(batch)}")
    if isinstance(entry, Plain) and entry.is_column and batch[:1] == (len(entry.value),):
        try:
            field, own = describe(entry.value, len(batch))
            if own == batch:
                value = value_for(key, field, entry.value, batch)
                if isinstance(value, DenseValue):
                    return held(value.take(()))
                rows = value.whole()
                return Varying(batch, field, lambda _: iter([rows]), rows.values.nbytes)
        except SchemaError as error:  # None, a dict, or mixed kinds: attrs can hold those
            if _has_large_int(entry.value):
                message = f"{show(key)} is in attrs, since it cannot be represented in a leaf: {error.problem}"
                warn(message, UserWarning)
    return entry


def _has_large_int(value: Any) -> bool:
    return any(map(_has_large_int, value)) if isinstance(value, list) else isinstance(value, int) and abs(value) > 2**53


def put_in_attrs(contents: Contents, entries: Mapping[Key, Entry], most: int = 1024) -> None:
    """Entries that have no rows go to attrs, nested as their keys are. A warning names those that cannot.

    `most` is the most elements that an array may have.
    """
    lost = {}
    for key, entry in entries.items():
        found: Entry | None = entry
        with parsing(contents.path):
            if isinstance(entry, Dense) and math.prod(entry.shape) <= most:
                found = Plain(entry.whole(Scratch()).tolist())
            elif isinstance(entry, Varying) and entry.field.dtype == "str" and math.prod(entry.lead) <= MAX_ATTRS // 4:
                found = Plain(listed(entry, Scratch()))
        if isinstance(found, Plain):
            found = _keep(contents.attrs, key, found.value)
        if found is not None:
            lost[key] = found.why if isinstance(found, Refused) else "has no row for each step, nor fits in attrs"
    if lost:
        warn(f"{contents.path}: {enumerated(lost)}. The rest is read without that.", UserWarning)


def _keep(attrs: dict[str, Any], key: Key, value: Any) -> Refused | None:
    """Put a value in attrs, nested as its key is."""
    try:
        value = plain_attrs({"": value})[""]
    except SchemaError as error:
        return Refused(f"is neither one value for each row nor fit for attrs ({reworded(error, place='')})")
    for name in key[:-1]:
        attrs = attrs.setdefault(name, {})
        if not isinstance(attrs, dict):
            return Refused("belongs in attrs, where its name is taken")
    if key[-1] in attrs:
        return Refused("belongs in attrs, where its name is taken")
    attrs[key[-1]] = value
    return None


def _field(leaf: Dense | Varying, batch_dims: int, known: Field | None) -> Field:
    """What the rows hold, and nothing of how the source stores them."""
    field = leaf.field if isinstance(leaf, Varying) else Field(leaf.dtype, leaf.shape[batch_dims:])
    if known is not None and (known.dtype, known.shape) == (field.dtype, field.shape):
        return replace(known, file=None, offset=0, codec=None)
    return replace(field, codec=None) if field.codec else field
