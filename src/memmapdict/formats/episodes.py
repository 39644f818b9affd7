"""Episodes that lie apart, laid end to end as steps."""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from memmapdict.errors import FormatError, warn
from memmapdict.formats.arrangement import listing, settled, some_of
from memmapdict.formats.blobs import Scratch
from memmapdict.formats.derived_entries import (
    computed,
    concatenated,
    listed,
    repeated,
    row_field,
    rows_between,
    tiled,
    widened,
)
from memmapdict.formats.entries import (
    Contents,
    Dense,
    Entry,
    Plain,
    Refused,
    Varying,
    held,
    is_number,
    leading,
)
from memmapdict.kernels.types import Array
from memmapdict.schema import Field, Key
from memmapdict.schema.dtypes import PLAIN
from memmapdict.schema.keys import show
from memmapdict.schema.step_keys import EPISODE

#: The name in attrs of what each episode has one of, as lists by episode number.
ATTRS = "episodes"
ACTIONS = ("action", "actions")
_OBSERVATIONS = ("obs", "observation", "observations")
#: The most elements, or characters, of one value that is repeated at each step.
_MOST_REPEATED = 1024
#: About the most characters in the attrs of all episodes, which are parsed whenever the store is opened.
_MOST_LISTED = 1 << 20


class Episode(NamedTuple):
    """`name` is for messages and attrs. `length` counts steps; by default those of the actions, or of most keys."""

    name: str
    entries: Mapping[Key, Entry]
    attrs: Mapping[str, Any] = {}
    length: int | None = None


class _Take(enum.Enum):
    """Which rows of an episode's entry make its steps."""

    ALL = enum.auto()
    ALL_BUT_LAST = enum.auto()
    ALL_BUT_FIRST = enum.auto()
    WHOLE_AT_EACH = enum.auto()


class _Column(NamedTuple):
    source: Key
    take: _Take
    field: Field


def add_episodes(contents: Contents, episodes: Iterable[Episode], only_chosen: bool = False) -> Steps:
    """Add the episodes' entries end to end, the entry `episode`, and their attrs. Only lone texts are read now.

    A key with a row more than its episode has steps becomes two, as `obs` and `next_obs`. One with no row for each
    step is repeated if it is small. One that does not fit the others is `Refused`, so that it can be left out.
    `only_chosen` says that the entries were chosen by key, so that no attr is to become a leaf beside them.
    """
    steps = Steps(contents.path, episodes, only_chosen)
    leaves = end_to_end([steps.leaves(number) for number in range(len(steps.episodes))])
    for key, entry in (leaves | steps.refused).items():
        contents.add(key, entry)
    for name, value in steps.attrs.items():
        if contents.attrs.setdefault(name, value) is not value:
            warn(f"{contents.path}: its own attr {name!r} is kept as {f'source_{name}'!r}", UserWarning)
            contents.attrs[f"source_{name}"], contents.attrs[name] = contents.attrs[name], value
    contents.batch_size, contents.episodic = (sum(steps.lengths),), True
    return steps


def hollow(episode: Episode) -> Episode:
    """What `add_episodes` needs of an episode whose file is to be closed. It holds on to no data, and reads none."""
    entries: dict[Key, Any] = dict(_measured(episode.name, episode).entries)
    for key, entry in entries.items():
        if isinstance(entry, Dense):
            entries[key] = Dense(entry.shape, entry.dtype, _closed, codec=entry.codec)
        elif isinstance(entry, Varying):
            entries[key] = Varying(entry.lead, entry.field, _closed, entry.nbytes, codec=entry.codec)
    return episode._replace(entries=entries)


def _closed(*_: object) -> NoReturn:
    raise RuntimeError("an episode is read after its file was closed")


def end_to_end(parts: Sequence[Mapping[Key, Dense | Varying]]) -> dict[Key, Dense | Varying]:
    return {key: concatenated([part[key] for part in parts]) for key in parts[0]}


def number_from(first: int, leaves: dict[Key, Dense | Varying]) -> int:
    """Number these steps' episodes from `first` on, to follow other steps. Returns the next number that is free."""
    own = leaves[EPISODE]
    if not isinstance(own, Dense) or not own.nbytes:
        return first
    leaves[EPISODE] = computed(own, lambda numbers: numbers + first, own.dtype, "is numbered again")
    return first + int(own.read((slice(own.shape[0] - 1, own.shape[0]),), Scratch())[0]) + 1


def renamed_own_key(path: str, keys: Iterable[Key]) -> str:
    """The name for a source's own key `episode`, with a warning."""
    name, taken = "source_episode", {key[0] for key in keys}
    while name in taken:
        name = f"source_{name}"
    warn(f"{path} has a key 'episode' already, which is kept as {name!r}", UserWarning)
    return name


class Steps:
    """What becomes of each key of some episodes."""

    def __init__(self, path: str, episodes: Iterable[Episode], only_chosen: bool) -> None:
        self.path, self._only_chosen = path, only_chosen
        every = [_measured(path, episode) for episode in episodes]
        self.episodes = [episode for episode in every if episode.length]
        self.lengths = [episode.length or 0 for episode in self.episodes]
        if not self.episodes:
            raise FormatError(f"{path} has no episode with a step in it")
        if empty := [episode.name for episode in every if not episode.length]:
            warn(f"{path}: episodes with no steps are left out: {listing(empty)}", UserWarning)
        self.columns: dict[Key, _Column] = {}
        self.refused: dict[Key, Refused] = {}
        self.attrs: dict[str, Any] = {ATTRS: {}}
        #: Attrs that became leaves for their size, with a text or an array for each episode.
        self._large: dict[Key, Any] = {}

        names = dict.fromkeys(name for episode in self.episodes for name in episode.attrs)
        self._plain = {name: [episode.attrs.get(name) for episode in self.episodes] for name in names}
        keys = dict.fromkeys(key for episode in self.episodes for key in episode.entries)
        self._name({key: self._column(key) for key in keys})
        if "source" in self._plain:
            self._plain["source_source"] = self._plain["source"]
        self._plain["source"] = [episode.name for episode in self.episodes]
        room = _MOST_LISTED
        for size, name in sorted((len(str(values)), name) for name, values in self._plain.items()):
            if (room := room - size) >= 0:
                self.attrs[ATTRS][name] = self._plain[name]
            else:
                self._keep_large(name, self._plain[name])

    def leaves(self, number: int, reopened: Episode | None = None) -> dict[Key, Dense | Varying]:
        """The steps of one episode. `reopened` stands for it if its file has been closed since."""
        episode, length = self.episodes[number], self.lengths[number]
        if reopened is not None:
            before, episode = episode, _measured(self.path, reopened)
            if _outline(episode) != _outline(before):
                raise FormatError(f"{self.path}: {episode.name} was changed while the episodes were being copied")
        leaves = {}
        for key, (source, take, field) in self.columns.items():
            entry: Any = episode.entries[source]
            if take is _Take.WHOLE_AT_EACH:
                entry = repeated(entry.value, (length,)) if isinstance(entry, Plain) else tiled(entry, length)
            elif take is not _Take.ALL:
                first = int(take is _Take.ALL_BUT_FIRST)
                entry = rows_between(entry, first, first + length)
            leaves[key] = widened(entry, field)
        for key, values in self._large.items():
            if isinstance(value := values[number], str):
                parts: Any = [repeated(value, (1,)), repeated("", (length - 1,))]
                leaves[key] = concatenated(parts)
            else:
                leaves[key] = tiled(held(np.asarray(value)), length)
        return {**leaves, EPISODE: tiled(held(np.array(number, np.int64)), length)}

    def _column(self, key: Key) -> _Column | Refused | None:
        """How a key makes steps. None if it goes to attrs."""
        found: list[Any] = [episode.entries.get(key) for episode in self.episodes]
        if refused := next((entry for entry in found if isinstance(entry, Refused)), None):
            return refused
        if all(entry is None or isinstance(entry, Plain) for entry in found):
            values = [entry and entry.value for entry in found]
            if all(isinstance(value, str) and len(value) <= _MOST_REPEATED for value in values):
                return _Column(key, _Take.WHOLE_AT_EACH, Field("str"))
            self._plain["/".join(key)] = values
            return None
        for episode, entry in zip(self.episodes, found, strict=True):
            if not isinstance(entry, Dense | Varying):
                return Refused(f"is {'missing from' if entry is None else 'no array in'} {episode.name}")
        shapes = [leading(entry) for entry in found]
        extras = [shape[0] - length if shape else None for shape, length in zip(shapes, self.lengths, strict=True)]
        if all(isinstance(entry, Dense) and entry.shape[:1] == (0,) for entry in found):
            self._plain["/".join(key)] = [[] for _ in found]
            return None
        if set(extras) in ({0}, {1}) and all(isinstance(entry, Dense) or len(entry.lead) == 1 for entry in found):
            take, fields = _Take.ALL_BUT_LAST if extras[0] else _Take.ALL, list(map(row_field, found))
        elif self._is_one_value(key, found):
            take, fields = _Take.WHOLE_AT_EACH, [Field(entry.dtype, entry.shape) for entry in found]
        else:
            usual = extras[0] if extras[0] in (0, 1) else object()
            odd = next((at for at, extra in enumerate(extras) if extra != usual), 0)
            where = f"{self.episodes[odd].name}, which has {self.lengths[odd]:,} steps"
            return Refused(f"has shape {list(shapes[odd])} in {where}")
        field = self._common_field(key, fields)
        return field if isinstance(field, Refused) else _Column(key, take, field)

    def _is_one_value(self, key: Key, found: Sequence[Dense | Varying]) -> bool:
        shapes = {entry.shape if isinstance(entry, Dense) else None for entry in found}
        if len(shapes) > 1 or (shape := shapes.pop()) is None or math.prod(shape) > _MOST_REPEATED:
            return False
        if shape and all(4 * abs(shape[0] - length) <= length for length in self.lengths):
            return False  # steps, with a few too many or too few
        if shape and len(set(self.lengths)) == 1:  # it may as well be steps that were cut short
            warn(
                f"{self.path}: {show(key)} has shape {list(shape)} in episodes of {self.lengths[0]:,} steps, so the "
                "whole of it is repeated at each step",
                UserWarning,
            )
        return True

    def _common_field(self, key: Key, fields: Sequence[Field]) -> Field | Refused:
        first = fields[0]
        others = {field: at for at, field in reversed(list(enumerate(fields))) if field != first}
        dtype = first.dtype
        for field, at in others.items():
            numbers = field.dtype in PLAIN and dtype in PLAIN
            if len(field.shape) != len(first.shape) or not (numbers or field.dtype == dtype):
                return Refused(f"has rows of {self._told(first, 0)}, and of {self._told(field, at)}")
            dtype = np.promote_types(dtype, field.dtype).name if numbers else dtype
        sizes = zip(first.shape, *(field.shape for field in others), strict=True)
        common = Field(dtype, tuple(size[0] if len(set(size)) == 1 else None for size in sizes))
        if common.varying_dims and not any(field.varying_dims for field in (first, *others)):
            at = min(at for field, at in others.items() if field.shape != first.shape)
            rows = f"has rows of {self._told(first, 0)}, and of {self._told(fields[at], at)}"
            warn(f"{self.path}: {show(key)} {rows}, so its leaf varies in size", UserWarning)
        return common

    def _told(self, field: Field, number: int) -> str:
        return f"{field.dtype} {list(field.shape)} in {self.episodes[number].name}"

    def _name(self, columns: Mapping[Key, _Column | Refused | None]) -> None:
        """Give each column its key among the steps."""
        longer = {key for key, one in columns.items() if isinstance(one, _Column) and one.take is _Take.ALL_BUT_LAST}
        names = {key[0]: "obs" for key in longer if key[0] in _OBSERVATIONS}
        if any(key[:1] == EPISODE for key in columns):
            names[EPISODE[0]] = renamed_own_key(self.path, columns)
        named: list[tuple[Key, _Column | Refused]] = []
        for key, column in columns.items():
            name = names.get(key[0], key[0])
            if column is not None:
                named.append(((name, *key[1:]), column))
            if key in longer and isinstance(column, _Column):
                named.append(((f"next_{name}", *key[1:]), column._replace(take=_Take.ALL_BUT_FIRST)))
        for key, column in named:
            if key in self.columns or key in self.refused:
                self.columns.pop(key, None)
                self.refused[key] = Refused(f"would come from two keys, since {some_of(sorted(longer))} has a last row")
            elif isinstance(column, Refused):
                self.refused[key] = column
            else:
                self.columns[key] = column

    def _keep_large(self, name: str, values: list[Any]) -> None:
        """Find a place for what each episode has one of, and attrs have no room for."""
        if name != ATTRS and all(value == values[0] for value in values):
            self.attrs[name] = values[0]
            return
        fate = "is left out"
        if not self._only_chosen and name not in {key[0] for key in (*self.columns, *self.refused, EPISODE)}:
            if all(isinstance(value, str | None) for value in values):
                self._large[name,] = [value or "" for value in values]
                fate = "is a text leaf that has it at each episode's first step"
            elif (numbers := _numbers(values)) is not None:
                self._large[name,], fate = numbers, "is a leaf that repeats it at each step"
        warn(f"{self.path}: the episodes' {name!r} is too large for attrs, and {fate}", UserWarning)


def _numbers(values: list[Any]) -> Array | None:
    try:
        array = np.array(values)
    except ValueError:  # they differ in size
        return None
    return array if is_number(array.dtype) and array[0].size <= _MOST_REPEATED else None


def _outline(episode: Episode) -> dict[Key, object]:
    return {key: (leading(entry), getattr(entry, "dtype", None)) for key, entry in episode.entries.items()}


def _measured(path: str, episode: Episode) -> Episode:
    """The episode with its length, its Python numbers and lists of steps as arrays, and its lone texts read."""
    length = steps_in(f"{path}: {episode.name}", episode.entries) if episode.length is None else episode.length
    entries = dict(episode.entries)
    for key, entry in entries.items():
        if isinstance(entry, Varying) and entry.field.dtype == "str" and not entry.lead:
            entries[key] = Plain(listed(entry, Scratch()))
        elif isinstance(entry, Plain) and isinstance(entry.value, int | float):
            entries[key] = repeated(entry.value, ())
        elif isinstance(entry, Plain) and leading(entry) in ((length,), (length + 1,)):
            entries[key] = settled(key, entry, leading(entry))
    return episode._replace(entries=entries, length=length)


def steps_in(place: str, entries: Mapping[Key, Entry]) -> int:
    """The steps of an episode: the rows of its actions, or else of most of its keys."""
    rows = {key: shape[0] for key, entry in entries.items() if (shape := leading(entry))}
    if not rows:
        if entries:
            raise FormatError(f"{place} has no array of steps, only {some_of(entries)}")
        return 0
    actions = [count for key, count in rows.items() if key[0] in ACTIONS]
    if actions:
        return min(actions, key=lambda count: (-actions.count(count), count))
    # A group has one vote. Observations may be a row longer, and an empty array says nothing of the others.
    votes = collections.Counter(count for _, count in {(key[0], count) for key, count in rows.items()})
    seen = {count for key, count in rows.items() if key[0] in _OBSERVATIONS}
    length = max(votes, key=lambda count: (count > 0, count in seen, votes[count], count))
    return length - 1 if length > 1 and length - 1 in votes else length
