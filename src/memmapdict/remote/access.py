"""What one call was given for reaching URLs: the options of the service, and the cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memmapdict.remote.cache import cache_at
from memmapdict.remote.service import Service
from memmapdict.remote.urls import locate
from memmapdict.system.paths import PathLike


class Access:
    """It makes no request and touches no disk. Its pickle has the options, and so any secret that is among them."""

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
        self.storage_options = None if storage_options is None else dict(storage_options)
        self.cache = cache_at(cache, cache_size)
        self._services: dict[tuple[str, str, str], Service] = {}

    def __repr__(self) -> str:
        return f"Access(cache={str(self.cache.directory)!r})"

    def locate(self, url: str) -> tuple[Service, str]:
        """The service and the key. The URLs of one bucket share a service, and so its credentials."""
        service, key = locate(url, self.storage_options)
        # A web address may have a password before its path, and a token after it.
        name = service.origin, url.split("/")[2], "" if service.can_list else url.partition("?")[2]
        return self._services.setdefault(name, service), key
