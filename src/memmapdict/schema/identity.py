"""A store's identity: the line that makes a schema file a store's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from memmapdict.schema.field import Field
from memmapdict.schema.keys import Key, show
from memmapdict.schema.nodes import brief, check_options, fault
from memmapdict.schema.sizes import size


@dataclass(frozen=True)
class StoreIdentity:
    """Which store this is, how often its keys have changed, and how its files are laid out.

    `capacity` is set for a ring. `sparse` says that space is not reserved up front. `tied` pairs each leaf that has
    no files with the leaf whose files it reads. `structure` is what `load` needs, and is parsed only for that.
    """

    id: str
    generation: int = 0
    capacity: int | None = None
    sparse: bool = False
    tied: tuple[tuple[Key, Key], ...] = ()
    structure: str | None = None

    def with_id(self, other: str) -> StoreIdentity:
        return StoreIdentity(other, self.generation, self.capacity, self.sparse, self.tied, self.structure)


def parse_identity(node: object, fields: Mapping[Key, Field], structure: object) -> StoreIdentity:
    if not isinstance(node, Mapping):
        raise fault(node, f"expected the id and generation that the library wrote, found {brief(node)}")
    check_options(node, ("id", "generation", "capacity", "sparse", "tied"))
    store_id, sparse = node.get("id"), node.get("sparse", "false")
    if not isinstance(store_id, str) or not re.fullmatch("[0-9a-f]{32}", store_id):
        raise fault(node, f"id must be 32 hexadecimal digits, found {brief(store_id)}")
    if sparse not in ("true", "false"):
        raise fault(sparse, f"sparse must be true or false, found {brief(sparse)}")
    capacity = size(node["capacity"]) if "capacity" in node else None
    if capacity == 0:
        raise fault(node["capacity"], "capacity must be 1 or more")
    tied = _parse_ties(node["tied"], fields) if "tied" in node else ()
    if tied and capacity:
        raise fault(node["tied"], "a ring cannot have tied leaves")
    text = None if structure is None else str(structure)
    return StoreIdentity(str(store_id), size(node.get("generation", 0)), capacity, sparse == "true", tied, text)


def _parse_ties(node: object, fields: Mapping[Key, Field]) -> tuple[tuple[Key, Key], ...]:
    def key_of(names: object) -> Key:
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise fault(names, f"a key in tied is a list of names, found {brief(names)}")
        if (key := tuple(map(str, names))) not in fields:
            raise fault(names, f"tied names {show(key)}, which is no leaf")
        return key

    if not isinstance(node, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in node):
        raise fault(node, f"tied must be a list of pairs of keys, found {brief(node)}")
    owners = {key_of(key): key_of(owner) for key, owner in node}
    for key, owner in owners.items():
        if owner in owners or fields[key] != fields[owner]:
            why = "has no files of its own" if owner in owners else "has another field"
            raise fault(node, f"{show(key)} is tied to {show(owner)}, which {why}")
    return tuple(owners.items())
