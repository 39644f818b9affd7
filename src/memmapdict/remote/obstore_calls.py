"""The calls that obstore makes for us. They take and give plain data, so that they can run in another process.

As a script it serves them on its standard input and output. So it imports nothing of the library.
"""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_MOST_STORES = 32
#: The keys in a page of a listing.
LISTED_AT_ONCE = 1000
#: A reply that asks for the next piece of an upload. The answer is bytes, True at the end, or False to give up.
MORE = "", "more", ""
#: obstore's stores, which hold connections and credentials. The oldest is first.
stores: dict[tuple[str, float, int], Any] = {}
making_store = threading.Lock()


def call(recipe: dict[str, Any], name: str, *arguments: Any) -> tuple[str, Any]:
    """Gives "" and the result, or the name and the text of the error. That text may have a secret."""
    try:
        return "", _CALLS[name](_store_of(recipe), *arguments)
    except Exception as error:
        return type(error).__name__, str(error)


def forget(bucket_id: str) -> None:
    """Close the connections of a bucket that is gone. The garbage collector calls this, so it takes no lock."""
    for name in list(stores):
        if name[0] == bucket_id:
            stores.pop(name, None)


def _store_of(recipe: dict[str, Any]) -> Any:
    name = recipe["id"], recipe["timeout"], recipe["retries"]
    with making_store:
        store = stores.pop(name, None) or _new_store(recipe)
        stores[name] = store
        for old in list(stores)[:-_MOST_STORES]:
            stores.pop(old, None)
    return store


def _new_store(recipe: dict[str, Any]) -> Any:
    timeout = timedelta(seconds=recipe["timeout"])
    client: dict[str, Any] = {"allow_http": recipe["allow_http"], "timeout": timeout}
    if recipe["ca_bundle"] and not recipe["allow_http"]:
        with open(recipe["ca_bundle"], "rb") as file:
            client["root_certificate"] = file.read()
    provider = recipe["provider"]
    if isinstance(provider, str):
        session = importlib.import_module("boto3").Session(profile_name=provider or None)
        provider = importlib.import_module("obstore.auth.boto3").Boto3CredentialProvider(
            session, ttl=timedelta(minutes=10)
        )
    elif isinstance(provider, dict):
        provider = functools.partial(dict, provider)
    retries = recipe["retries"]
    backoff = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=15), "base": 3}
    return getattr(importlib.import_module("obstore.store"), _CLASSES[recipe["cloud"]])(
        recipe["bucket"],
        config=recipe["config"],
        client_options=client,
        retry_config={"max_retries": retries, "backoff": backoff, "retry_timeout": (timeout + timedelta(0, 15)) * 10},
        credential_provider=provider,
    )


def _sign(store: Any, key: str, seconds: int) -> str:
    return importlib.import_module("obstore").sign(store, "GET", key, timedelta(seconds=seconds))


def _rows(objects: Any) -> list[tuple[str, int, str]]:
    return [(each["path"], each["size"], each["e_tag"] or "") for each in objects]


def _files(store: Any, folder: str) -> list[tuple[str, int, str]]:
    return _rows(store.list(folder or None, chunk_size=LISTED_AT_ONCE).collect())


def _first_files(store: Any, folder: str) -> list[tuple[str, int, str]]:
    return _rows(next(store.list(folder or None, chunk_size=LISTED_AT_ONCE), []))


def _children(store: Any, folder: str) -> tuple[list[str], list[tuple[str, int, str]]]:
    found = store.list_with_delimiter(folder or None)
    return list(found["common_prefixes"]), _rows(found["objects"])


def _put(store: Any, key: str, options: dict[str, Any], source: bytes | Iterator[bytes]) -> str:
    return store.put(key, source, **options)["e_tag"] or ""


def _copy(store: Any, source: str, key: str) -> None:
    store.copy(source, key)


def _delete(store: Any, keys: list[str]) -> None:
    try:
        store.delete(keys)
    except FileNotFoundError:  # Google and Azure stop at one that is missing
        if len(keys) > 1:
            for key in keys:
                _delete(store, [key])


_CALLS: dict[str, Callable[..., Any]] = {
    "sign": _sign,
    "files": _files,
    "first_files": _first_files,
    "children": _children,
    "put": _put,
    "copy": _copy,
    "delete": _delete,
}


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its caller does
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a provider of credentials may print

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    def pieces() -> Iterator[bytes]:
        while True:
            reply(MORE)
            if (piece := pickle.load(sys.stdin.buffer)) is True:
                return
            if piece is False:
                raise EOFError
            yield piece

    while True:  # until its input ends
        message = pickle.load(sys.stdin.buffer)
        try:
            environment, arguments, has_pieces = pickle.loads(message)
        except Exception:
            reply(("PicklingError", ""))
            continue
        if environment != os.environ:
            os.environ.clear()
            os.environ.update(environment)
        reply(call(*arguments, pieces()) if has_pieces else call(*arguments))


if __name__ == "__main__":
    try:
        _serve()
    finally:
        os._exit(0)
