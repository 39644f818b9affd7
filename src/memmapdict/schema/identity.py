"""A store's identity: the line that makes a schema file a store's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from memmapdict.schema.nodes import brief, check_options, fault
from memmapdict.schema.sizes import size


@dataclass(frozen=True)
class StoreIdentity:
    """Which store this is, how often its keys have changed, and how its files are laid out.

    `capacity` is set for a ring. `sparse` says that space is not reserved up front.
    """

    id: str
    generation: int = 0
    capacity: int | None = None
    sparse: bool = False

    def with_id(self, other: str) -> StoreIdentity:
        return StoreIdentity(other, self.generation, self.capacity, self.sparse)


def parse_identity(node: object) -> StoreIdentity:
    if not isinstance(node, Mapping):
        raise fault(node, f"expected the id and generation that the library wrote, found {brief(node)}")
    check_options(node, ("id", "generation", "capacity", "sparse"))
    store_id, sparse = node.get("id"), node.get("sparse", "false")
    if not isinstance(store_id, str) or not re.fullmatch("[0-9a-f]{32}", store_id):
        raise fault(node, f"id must be 32 hexadecimal digits, found {brief(store_id)}")
    if sparse not in ("true", "false"):
        raise fault(sparse, f"sparse must be true or false, found {brief(sparse)}")
    capacity = size(node["capacity"]) if "capacity" in node else None
    if capacity == 0:
        raise fault(node["capacity"], "capacity must be 1 or more")
    return StoreIdentity(str(store_id), size(node.get("generation", 0)), capacity, sparse == "true")
