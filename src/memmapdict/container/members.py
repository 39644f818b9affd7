"""Handles and sibling keys as members of a join."""

from __future__ import annotations

from memmapdict.engine.join import Member, join
from memmapdict.engine.plan import Plan
from memmapdict.engine.selection import Selection
from memmapdict.engine.source import Source
from memmapdict.schema import Key, Schema
from memmapdict.schema.keys import natural, show


def member_of(name: str, plan: Plan, rows: Selection | None) -> Member:
    """`rows` is None for all the rows, however many they come to be."""
    rename = None if plan.whole else dict(zip(plan.fields, plan.keys, strict=True))
    return Member(name, plan.source, plan.schema, rename, rows or plan.source.rows, rows is None)


def whole_member(name: str, source: Source) -> Member:
    return Member(name, source, source.schema, None, source.rows, True)


def stack_siblings(plan: Plan, rows: Selection | None, prefix: Key, dim: int) -> Source:
    """The groups, or the leaves, whose last name starts with that of `prefix`, along a new dim."""
    names = [
        name
        for name in (*plan.fields, *plan.groups)
        if len(name) == len(prefix) and name[:-1] == prefix[:-1] and name[-1].startswith(prefix[-1])
    ]
    if not names:
        raise KeyError(f"no key starts with {show(prefix)}. {plan.suggestion(prefix)}")
    members = []
    for name in sorted(names, key=lambda name: natural(name[-1])):
        field = plan.fields.get(name)
        if field is None:
            members.append(member_of(show(name), plan.child(name), rows))
        else:
            schema = Schema._of({("data",): field}, {}, None, plan.seen.attrs)
            member = member_of(show(name), plan.select((name,)), rows)
            members.append(member._replace(schema=schema, rename={("data",): plan.prefix + name}))
    return join(members, dim)
