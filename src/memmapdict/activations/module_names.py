"""Which of a model's modules some names and patterns stand for."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from memmapdict.schema import Key


def choose(model: nn.Module, patterns: str | Iterable[str]) -> dict[str, nn.Module]:
    """The modules that match, by name, in the model's order. Every pattern must match something."""
    known: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str | nn.Module) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f'a module is chosen by its name, such as "blocks.0", not by a {type(pattern).__name__}')
        found = [pattern] if pattern in known else [name for name in known if name and matches(name, pattern)]
        if not found:
            raise ValueError(f"no module matches {pattern!r}. {_advice(pattern, [name for name in known if name])}")
        for name in found:
            if isinstance(known[name], nn.ModuleList | nn.ModuleDict) and "forward" not in vars(type(known[name])):
                advice = f"Choose those: {name + '.*'!r}."
                if others := [repr(other) for other in found if other != name]:
                    advice += f" In place of {pattern!r}, name the rest that you want: {', '.join(others[:8])}."
                raise ValueError(f"{name!r} only holds other modules and never runs. {advice}")
        chosen.update(found)
    return {name: module for name, module in known.items() if name in chosen}


def matches(name: str, pattern: str) -> bool:
    levels, wanted = name.split("."), pattern.split(".")
    return len(levels) == len(wanted) and all(map(fnmatchcase, levels, wanted))


def is_under(key: Key, pattern: Key) -> bool:
    return len(pattern) <= len(key) and all(a == b or matches(a, b) for a, b in zip(key, pattern, strict=False))


def _advice(pattern: str, names: list[str]) -> str:
    depth = pattern.count(".") + 1
    for name in names:  # a wrapper, such as DistributedDataParallel, puts a level in front
        levels = name.split(".")
        if matches(".".join(levels[-depth:]), pattern):
            return f"Did you mean {'.'.join([*levels[:-depth], pattern])!r}? A * stands for one level only."
    if nearest := difflib.get_close_matches(pattern, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    top = [repr(name) for name in names if "." not in name]
    return (
        f"The model's children are {', '.join(top[:8])}." if top else 'The model has no children; its own name is "".'
    )
