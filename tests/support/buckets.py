"""A store for the tests that go all the way to a bucket, and a search for secrets."""

import contextlib
import functools
import re
import traceback

import numpy as np
import pytest

import memmapdict as md

from .disk import plain, rows
from .seaweed import KEY, SECRET

LENGTH = 1200


@functools.cache
def noise():
    return np.random.default_rng(0).integers(1, 256, (2 * LENGTH, 2000), np.uint8)


def batch_of(numbers):
    """Dense, variable, text and compressed leaves. None is zero, as a hole is."""
    return {**rows(numbers), "noise": noise()[list(numbers)]}


def save(path, numbers=range(LENGTH)):
    """About 4 MB, which is four times the smallest cache."""
    return md.save(path, batch_of(numbers), codec={"noise": "zstd"}, backend="numpy")


def numbers_in(*batches):
    """The numbers of the rows, each of which must be right."""
    found = []
    for batch in batches:
        numbers = (batch["id"] - 1).tolist()
        assert plain(batch) == plain(batch_of(numbers)), "a row is wrong"
        found += numbers
    return found


def open_through(server, url, cache, cache_size=None, **options):
    return md.open(url, backend="numpy", storage_options=server.options | options, cache=cache, cache_size=cache_size)


def secrets_in(text, proxy):
    """Of the keys, and of every signature and token that the proxy has seen."""
    sent = "\n".join(f"{request.query} {request.headers}" for request in proxy.requests)
    secrets = {KEY, SECRET, *re.findall(r"(?:Signature=|Token=|-token': ')(\w+)", sent)}
    assert len(secrets) > 2, "nothing was signed"
    return [secret for secret in secrets if secret in text]


@contextlib.contextmanager
def fails(kind, words, proxy):
    """With no secret in the error, nor in any that is chained to it, shown or not."""
    with pytest.raises(kind, match=words) as caught:
        yield caught
    errors = [caught.value]
    for error in errors:
        assert not secrets_in(f"{''.join(traceback.format_exception(error))} {error!r} {vars(error)}", proxy)
        errors += {error.__cause__, error.__context__} - {None, *errors}
