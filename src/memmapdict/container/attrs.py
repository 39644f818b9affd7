"""`store.attrs`: a dict whose changes go to the schema on disk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from memmapdict.disk import changes
from memmapdict.disk.store import Store
from memmapdict.engine.source import Source
from memmapdict.remote.store import RemoteStore
from memmapdict.system.paths import is_url, read_only


def refuse_urls(source: Source) -> None:
    """Before a change that only a store on this machine allows."""
    for table in source.tables():
        if is_url(table.path):
            raise read_only(table.path, isinstance(table, RemoteStore))


def _saved(method: Callable[..., Any]) -> Any:
    def change(self: Attrs, *args: Any, **kwargs: Any) -> Any:
        results = []
        self._change(lambda attrs: results.append(method(attrs, *args, **kwargs)))
        return self if method is dict.__ior__ else results[0]

    return change


class Attrs(dict[str, Any]):
    """Only a change at the top level is saved: a list or dict taken from it is a copy, to be assigned back."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.schema.attrs)
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _change(self, change: Callable[[dict[str, Any]], object]) -> None:
        if not isinstance(self._source, Store):
            refuse_urls(self._source)
            raise PermissionError("attrs can be changed only on a single store in memmapdict's own format")
        changes.change_attrs(self._source, change)
        dict.clear(self)
        dict.update(self, self._source.schema.attrs)

    __setitem__ = _saved(dict.__setitem__)
    __delitem__ = _saved(dict.__delitem__)
    __ior__ = _saved(dict.__ior__)
    clear = _saved(dict.clear)
    pop = _saved(dict.pop)
    popitem = _saved(dict.popitem)
    setdefault = _saved(dict.setdefault)
    update = _saved(dict.update)
