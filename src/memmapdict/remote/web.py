"""A web server that serves ranges, such as the Hugging Face Hub. It cannot be listed or written to."""

from __future__ import annotations

import base64
import hashlib
import os
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn
from urllib.parse import quote, unquote_to_bytes

from memmapdict.remote.links import Link, LinkedService, site_of
from memmapdict.remote.options import take_ca_bundle, take_patience
from memmapdict.remote.service import RemoteFile
from memmapdict.remote.transfers import look_at, read_start

_HUB = "https://huggingface.co"


class Web(LinkedService):
    """The files under `base`, which has no secret. The `login` and the `query` of the URL go with every request."""

    can_list = False
    redirects = True
    advice = "Check the address, and 'token' or 'headers' in storage_options."

    def __init__(self, base: str, login: str, query: str, options: dict[str, Any]) -> None:
        super().__init__(take_patience(options), take_ca_bundle(options))
        self._base = base
        self._query = f"?{quote(query, safe=string.punctuation)}" if query else ""
        # A query may choose the file, so what is cached under one is not taken for another's.
        self.origin = f"{base}#{hashlib.sha256(self._query.encode()).hexdigest()[:16]}" if query else base
        self._headers = _take_headers(options, login)
        #: A signature may hold for one spelling of a path alone.
        self.spellings: dict[str, str] = {}
        if options:
            raise ValueError(
                f"storage_options: {next(iter(options))!r} is no option for a web server. "
                "It takes token, headers, retries, timeout and ca_bundle."
            )

    def url_of(self, key: str) -> str:
        return f"{self._base}/{quote(key, errors='surrogateescape')}" if key else self._base

    def new_link(self, key: str) -> Link:
        url = f"{self._base}/{self.spellings[key]}" if key in self.spellings else self.url_of(key)
        headers = self._headers
        is_hub = site_of(url) == site_of(os.environ.get("HF_ENDPOINT") or _HUB)
        if is_hub and (token := os.environ.get("HF_TOKEN", "").strip()):
            headers = {"authorization": _header("Authorization", f"Bearer {token}"), **headers}
        return Link(url + self._query, list(headers.values()))

    def read(self, key: str, most: int) -> tuple[RemoteFile, bytes]:
        return read_start(self, key, most)

    def find(self, keys: Sequence[str]) -> list[RemoteFile | None]:
        return [look.file if look else None for look in look_at(self, keys)]

    def files(self, folder: str) -> NoReturn:
        raise OSError(f"{self.url_of(folder)}: a web server cannot be listed")

    def few_files(self, folder: str) -> NoReturn:
        self.files(folder)

    def children(self, folder: str) -> NoReturn:
        self.files(folder)


def _take_headers(options: dict[str, Any], login: str) -> dict[str, str]:
    """Whole lines, by names in lower case."""
    headers = {}
    if login:
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    if token := options.pop("token", ""):
        if not isinstance(token, str):
            raise TypeError(f"storage_options: 'token' must be a str, not {type(token).__name__}")
        headers["Authorization"] = f"Bearer {token.strip()}"
    given = options.pop("headers", {})
    if not isinstance(given, Mapping):
        raise TypeError(f"storage_options: 'headers' must be a dict, not {type(given).__name__}")
    return {str(name).lower(): _header(name, value) for name, value in [*headers.items(), *given.items()]}


def _header(name: object, value: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
        raise ValueError("storage_options: the name of a header must be one word")
    if not (isinstance(value, str) and value.isascii() and value.isprintable()):
        raise ValueError(f"storage_options: the header {name} must be one line of ASCII")
    if name.lower() in ("range", "if-match", "accept-encoding"):
        raise ValueError(f"storage_options: the header {name} is set for each request, and cannot be given")
    return f"{name}: {value}"
