"""Saying how to install an extra that is missing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Goes around the imports of an extra's packages."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"memmapdict.integrations.{extra} needs the {extra} extra ({error}). "
            f'In a clone of memmapdict, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
