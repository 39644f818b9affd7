"""The library's own two errors, and the kinds of error that its code tells apart. The rest are built-ins."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from typing import TypeVar


class _Parts:
    """A message that reads `place: problem. advice`, and keeps its parts, so that no caller has to cut it up."""

    def __init__(self, *args: object, place: str = "", advice: str = "", findings: Iterable[str] = ()) -> None:
        super().__init__(*args)
        self.problem = str(Exception(*args))
        self.place, self.advice, self.findings = place, advice, tuple(findings)
        # Pickle and copy call the class with `args`, and then put the attributes back.
        if place or advice:
            self.args = (_message(self),)


class SchemaError(_Parts, ValueError):
    """A schema is wrong, or a value does not fit its field.

    Args:
        *args: The problem.
        place: Where it is: a file and line, a key, or a sample.
        advice: What to do about it.
        findings: Each thing that is wrong, where there are several.

    The four parts are attributes too. Those that an error does not set apart are empty, and `str(error)` has it all.

    Example:
        >>> try:
        ...     md.Schema({"label": "flaot32"})
        ... except md.SchemaError as error:
        ...     error.place, error.problem, error.advice
        ("field 'label'", "unknown dtype 'flaot32'", 'Did you mean float32?')
    """

    __module__ = "memmapdict"


class FormatError(_Parts, Exception):
    """What is on disk is damaged, or is not what it claims to be.

    Args:
        *args: The problem.
        place: Where it is, as a rule a file.
        advice: What to do about it.
        findings: Each thing that is wrong, as `md.verify` lists them.

    The four parts are attributes too. Those that an error does not set apart are empty, and `str(error)` has it all.

    Example:
        >>> str(md.FormatError("the header is cut off", place="x.npy", advice="Copy it again."))
        'x.npy: the header is cut off. Copy it again.'
    """

    __module__ = "memmapdict"


class BatchDimsError(SchemaError):
    """The leaves do not share as many batch dims as they were said to have. They may be one row."""


class RoundingError(SchemaError):
    """A list has floats, and an int that they would round."""


class UnmappableError(FormatError):
    """A file cannot be mapped as it is, and can be converted."""


class NoSpaceError(OSError):
    """A write did not fit, and the message says how much room it needed."""


Error = TypeVar("Error", bound=_Parts)


def reworded(error: Error, *, place: str | None = None, advice: str | None = None) -> Error:
    """An error of the same kind and problem, with another place or other advice. An empty one is left out."""
    return type(error)(
        error.problem,
        place=error.place if place is None else place,
        advice=error.advice if advice is None else advice,
        findings=error.findings,
    )


def inside(place: str, error: Error) -> Error:
    """The same error, saying what its place is a part of."""
    return reworded(error, place=f"{place}: {error.place}" if error.place else place)


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Give a warning at the line of the user's code that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("memmapdict", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _message(error: _Parts) -> str:
    text = f"{error.place}: {error.problem}" if error.place else error.problem
    return f"{text}{'' if text.endswith(('.', '?')) else '.'} {error.advice}" if error.advice else text
