"""What the rest of the library knows of a bucket or a web server, and of the files on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple


class RemoteFile(NamedTuple):
    """One version of an object. Its bytes never change: asking for those of an older version is an error."""

    service: Service
    #: Its path on the service, with no slash in front, and not escaped.
    key: str
    size: int
    #: The ETag, as a rule.
    version: str
    #: What it holds, for a message, such as `leaf 'obs'`.
    about: str = ""
    #: The URL of the store that it is a part of, if any. The cache's usage is told by that.
    store: str = ""

    @property
    def url(self) -> str:
        return self.service.url_of(self.key)


class Range(NamedTuple):
    """Bytes `start` to `stop` of a file. There is at least one."""

    file: RemoteFile
    start: int
    stop: int


class Service(ABC):
    """A bucket or a web server, and the right to use it. It can be pickled, and used in any thread and after a fork.

    Its methods retry what may pass. They raise `FileNotFoundError`, `PermissionError` and `ConnectionError`, and no
    message has a secret.
    """

    #: Tells it from any other service: the endpoint and the bucket. It has no secret.
    origin: str
    #: Whether it has `files`, `few_files` and `children`.
    can_list: bool

    @abstractmethod
    def url_of(self, key: str) -> str:
        """As a user would type it, but with no secret."""

    @abstractmethod
    def read(self, key: str, most: int) -> tuple[RemoteFile, bytes]:
        """A file as it is now, and its first `most` bytes."""

    @abstractmethod
    def find(self, keys: Sequence[str]) -> list[RemoteFile | None]:
        """These files as they are now, all asked for at once. None for one that is not there."""

    @abstractmethod
    def files(self, folder: str) -> list[RemoteFile]:
        """All the files under a folder, at any depth."""

    @abstractmethod
    def few_files(self, folder: str) -> list[RemoteFile] | None:
        """The same, or None if one request may not list them all."""

    @abstractmethod
    def children(self, folder: str) -> tuple[list[str], list[RemoteFile]]:
        """The keys of the folders that are directly in a folder, and the files that are."""
