"""Handles and sibling keys as members of a join."""

from __future__ import annotations

from memmapdict.container.columns import Columns
from memmapdict.engine.join import Joined, Member
from memmapdict.engine.selection import Selection
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import natural, show


def member_of(name: str, columns: Columns, rows: Selection | None) -> Member:
    """`rows` is None for all the rows, however many they come to be."""
    rename = None if columns.whole else dict(zip(columns.fields, columns.keys, strict=True))
    return Member(name, columns.source, columns.schema, rename, rows or columns.source.rows, rows is None)


def stack_siblings(columns: Columns, rows: Selection | None, prefix: Key, dim: int) -> Joined:
    """The groups, or the leaves, whose last name starts with that of `prefix`, along a new dim."""
    names = [
        name
        for name in (*columns.fields, *columns.groups)
        if len(name) == len(prefix) and name[:-1] == prefix[:-1] and name[-1].startswith(prefix[-1])
    ]
    if not names:
        raise KeyError(f"no key starts with {show(prefix)}. {columns.missing(prefix).args[0].partition('. ')[2]}")
    members = []
    for name in sorted(names, key=lambda name: natural(name[-1])):
        field = columns.field(name)
        if field is None:
            members.append(member_of(show(name), columns.group(name), rows))
        else:
            schema = Schema._of({("data",): field}, {}, None, columns.seen.attrs)
            member = member_of(show(name), columns.select([name], keep=True), rows)
            members.append(member._replace(schema=schema, rename={("data",): columns.prefix + name}))
    return Joined(members, dim)
