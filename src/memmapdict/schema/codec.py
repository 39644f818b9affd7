"""A codec: how each row of a leaf is compressed."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from memmapdict.schema.nodes import brief, check_options, fault, is_null

#: The options of each codec, and what they may be. zstd's levels below 1 trade size for speed.
OPTIONS: dict[str, dict[str, range | None]] = {
    "zstd": {"level": range(-7, 23), "shuffle": None},
    "jpeg": {"quality": range(1, 101)},
    "png": {"level": range(10)},
    "raw": {},
}
_SPELLINGS = {"jpg": "jpeg", "zst": "zstd", "zstandard": "zstd"}
_NAMES = "The codecs are zstd, jpeg and png, and none is for no codec."


@dataclass(frozen=True)
class Codec:
    """An option that is None has its default."""

    name: str
    level: int | None = None
    quality: int | None = None
    #: Whether zstd is given the bytes of equal rank together.
    shuffle: bool | None = None

    @property
    def for_images(self) -> bool:
        return self.name in ("jpeg", "png")

    @property
    def options(self) -> dict[str, int]:
        """Those that were given."""
        return {name: value for name, value in vars(self).items() if name != "name" and value is not None}

    def as_dict(self) -> dict[str, Any]:
        """As `as_codec` takes it."""
        return {"name": self.name, **self.options}

    def __str__(self) -> str:
        """As it is written in YAML."""
        options = "".join(f", {name}: {str(value).lower()}" for name, value in self.options.items())
        return f"{{name: {self.name}{options}}}" if options else self.name


#: Rows as they are, in the files of a compressed leaf. That is how a ring keeps those that have no `max_shape`.
RAW = Codec("raw")


def as_codec(node: object) -> Codec | None:
    """A codec from its name, or from a mapping of `name` and options. None and `"none"` stand for no codec."""
    if isinstance(node, Codec):
        node = node.as_dict()
    if not isinstance(node, Mapping):
        name = _name(node)
        return None if name is None else Codec(name)
    if "name" not in node:
        check_options(node, ("name", "level", "quality", "shuffle"), "Write it as in {name: jpeg, quality: 90}.")
        raise fault(node, "a codec with options needs a name", "Write it as in {name: jpeg, quality: 90}.")
    name = _name(node["name"])
    known = OPTIONS.get(name or "", {})
    given = {option: value for option, value in node.items() if option != "name"}
    for option in given:
        if option not in known and (owners := [other for other in OPTIONS if option in OPTIONS[other]]):
            advice = f"That is for {' and '.join(owners)}. It has {' and '.join(known) or 'no options'}."
            raise fault(option, f"{name or 'none'} has no {option}", advice)
    check_options(node, ("name", *known))
    values: dict[str, Any] = {option: _value(option, value, known[option]) for option, value in given.items()}
    return None if name is None else Codec(name, **values)


def _name(node: object) -> str | None:
    if is_null(node):
        return None
    if not isinstance(node, str):
        raise fault(node, f"expected the name of a codec, found {brief(node)}", _NAMES)
    typed = node[:60].strip().lower()
    name = _SPELLINGS.get(typed, typed)
    if name == "none":
        return None
    if name in OPTIONS:
        return name
    if options := re.fullmatch(r"(zstd|jpeg|png)\W.*?([0-9]+)\W*", typed):
        advice = f"Give an option as in {{name: {options[1]}, {next(iter(OPTIONS[options[1]]))}: {options[2]}}}."
    elif nearest := difflib.get_close_matches(typed, ("zstd", "jpeg", "png", "none"), n=1, cutoff=0.65):
        advice = f"Did you mean {nearest[0]}?"
    else:
        advice = _NAMES
    raise fault(node, f"unknown codec {brief(node)}", advice)


def _value(option: str, node: object, allowed: range | None) -> int | None:
    """An option that has no range is true or false."""
    if is_null(node):
        return None
    text = str(node).lower() if isinstance(node, str | np.generic) or type(node) is bool else ""
    if allowed is None:
        if text not in ("true", "false"):
            raise fault(node, f"{option} must be true or false, found {brief(node)}")
        return text == "true"
    number = int(text) if re.fullmatch("-?[0-9]{1,3}", text) else node
    if type(number) is not int or number not in allowed:
        raise fault(node, f"{option} must be a whole number from {allowed[0]} to {allowed[-1]}, found {brief(node)}")
    return number
