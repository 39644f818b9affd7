"""Rows that can be checked by their number, and what all the writers check."""

import contextlib
import os
import warnings
from typing import NamedTuple

import numpy as np

import memmapdict as md

NUMPY = {"backend": "numpy"}
PLAIN = {"id": "int64", "group": {"fixed": "int32[150]"}, "tokens": "int32[?]", "text": "str"}
CODED = {"id": "int64", "text": "str", "image": "uint8[8, 8, 3]"}
CODECS = {"text": "zstd", "image": "png"}
VALUES = {
    "id": lambda n: np.int64(n),
    "fixed": lambda n: np.arange(150, dtype=np.int32) + n + 1,
    "tokens": lambda n: np.arange(n * 37 % 300, dtype=np.int32) + n + 1,
    "text": lambda n: f"Größe {n}: " + "the same words come back in every row, naïve as they are. " * (1 + n % 5),
    "image": lambda n: (np.arange(192) * (n + 1) % 251).astype(np.uint8).reshape(8, 8, 3),
}


def row(schema, number):
    return {key: row(of, number) if isinstance(of, dict) else VALUES[key](number) for key, of in schema.items()}


def rows(schema, numbers):
    def column(key, of):
        if isinstance(of, dict):
            return rows(of, numbers)
        values = [VALUES[key](number) for number in numbers]
        return values if key in ("tokens", "text") else np.array(values)

    return {key: column(key, of) for key, of in schema.items()}


def assert_rows(batch, schema, numbers):
    for key, of in schema.items():
        if isinstance(of, dict):
            assert_rows(batch[key], of, numbers)
        else:
            assert_column(batch[key], key, numbers)


def assert_column(column, kind, numbers):
    assert len(column) == len(numbers)
    wrong = [n for n, value in zip(numbers, column, strict=True) if not np.array_equal(value, VALUES[kind](n))]
    assert not wrong, f"wrong values of {kind}"


def read(store, start=0, stop=None):
    return store[np.arange(start, len(store) if stop is None else stop)]


@contextlib.contextmanager
def warnings_of():
    """A list that has the text of each RuntimeWarning once the block ends. Any other warning is still an error."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield texts
    texts += [str(each.message) for each in caught]


def assert_sound(path, schema, numbers):
    """It opens with no warning, has just these rows, and needs no repair."""
    assert_rows(read(md.open(path, **NUMPY)), schema, numbers)
    md.verify(path)
    assert md.repair(path, dry_run=True) == []


def assert_alone(path):
    assert os.listdir(path.parent) == [path.name]


class Flushed(NamedTuple):
    """So many rows are safe, of so many that were added."""

    rows: int
    written: int
