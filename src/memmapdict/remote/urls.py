"""From a URL to its service and key."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from memmapdict.remote.bucket import Bucket
from memmapdict.remote.service import Service
from memmapdict.remote.web import Web
from memmapdict.system.paths import BUCKET_SCHEMES, HOST, without_secrets


def locate(url: str, storage_options: Mapping[str, Any] | None = None) -> tuple[Service, str]:
    """It makes no request. The key has no slash at either end, and an option that is None counts as not given."""
    given = {name: value for name, value in (storage_options or {}).items() if value is not None}
    options = {name: value.strip() if isinstance(value, str) else value for name, value in given.items()}
    scheme, _, rest = url.partition("://")
    scheme, place = scheme.lower(), without_secrets(url)
    if re.search(r"[\x00-\x1f\x7f]", url):
        raise ValueError(f"{place!r}: a URL cannot have a line break or any other control character")
    if scheme in ("http", "https"):
        return _on_the_web(scheme, rest, options, place)
    if scheme not in BUCKET_SCHEMES:
        hub = " For the Hub, give https://huggingface.co/datasets/OWNER/NAME/resolve/main/PATH." * (scheme == "hf")
        raise ValueError(f"{place}: a URL must start with s3://, gs://, az://, https:// or http://.{hub}")
    name, _, key = rest.partition("/")
    if place.partition("://")[2] != rest:
        problem = "the URL of a bucket has no login and no query, and so no '?', even in a glob"
        raise ValueError(f"{place}: {problem}. Give keys in storage_options.")
    if not re.fullmatch(r"[\w$.-]+", name, re.ASCII):
        raise ValueError(f"{place}: the name of a bucket must follow {scheme}://")
    key = key.strip("/")
    if key and {"", ".", ".."} & set(key.split("/")):
        raise ValueError(f"{place}: no part of a key can be empty, '.' or '..'")
    return Bucket(BUCKET_SCHEMES[scheme], name, options), key


def _on_the_web(scheme: str, rest: str, options: dict[str, Any], place: str) -> tuple[Service, str]:
    rest, _, query = rest.partition("#")[0].partition("?")
    authority, _, path = rest.partition("/")
    login, _, host = authority.rpartition("@")
    if not (HOST.fullmatch(host) and host.isascii()):
        raise ValueError(
            f"{place}: a host must follow {scheme}://. In a password, escape / ? and # as %2F %3F and %23."
        )
    parts = quote(path.strip("/"), safe=string.punctuation).split("/")
    # A key cannot tell an escaped slash from a plain one. The Hub has them in revisions, such as refs%2Fpr%2F1.
    fixed = max((number + 1 for number, part in enumerate(parts) if "%2f" in part.lower()), default=0)
    web = Web("/".join([f"{scheme}://{host.lower()}", *parts[:fixed]]), login, query, options)
    spelling = "/".join(parts[fixed:])
    key = unquote(spelling, errors="surrogateescape")
    if query and key:
        web.spellings[key] = spelling
    return web, key
