"""Where a file's bytes are asked for, which may be a signed URL or the end of a redirect."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any
from urllib.parse import urlsplit

from memmapdict.remote.options import Patience
from memmapdict.remote.service import Service


class Link:
    """A URL and the headers that go with it. Both may be secret."""

    __slots__ = ("headers", "may_expire", "url")

    def __init__(self, url: str, headers: list[str], *, may_expire: bool = False) -> None:
        self.url, self.headers, self.may_expire = url, headers, may_expire

    def only_for(self, version: str) -> Link:
        """A server matches only a strong ETag. Every answer is checked against the version in any case."""
        if not version.startswith('"'):
            return self
        return Link(self.url, [*self.headers, f"If-Match: {version}"], may_expire=self.may_expire)


class LinkedService(Service):
    """A service whose files are read by HTTP ranges."""

    #: What to do when access is denied.
    advice: str
    #: Whether its links may lead elsewhere.
    redirects: bool

    def __init__(self, patience: Patience, ca_bundle: str | None) -> None:
        self.patience, self.ca_bundle = patience, ca_bundle
        #: By key and version, the links that are thought to work.
        self.links: dict[tuple[str, str], Link] = {}
        self.has_answered = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url_of('')!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "links": {}}

    @property
    def first_retries(self) -> int:
        """Until it has answered, an address that cannot be reached is likelier mistyped than down."""
        return self.patience.retries if self.has_answered else min(self.patience.retries, 3)

    @abstractmethod
    def new_link(self, key: str) -> Link:
        """To a file as it is now."""


def site_of(url: str) -> tuple[str, str]:
    """Headers that were given for one site go to no other."""
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()
