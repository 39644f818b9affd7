"""Running the command: in this process, which is quick, or in one of its own."""

import contextlib
import io
import json
import sys
from typing import NamedTuple

import memmapdict as md
from memmapdict.cli import main

COMMAND = [sys.executable, "-m", "memmapdict"]


class Done(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main([str(argument) for argument in arguments], prog_name="memmapdict")
        except SystemExit as stop:
            return Done(stop.code, out.getvalue(), err.getvalue())


def output(*arguments):
    done = run(*arguments)
    assert done.status == 0, done.err
    return done.out


def parsed(*arguments):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(output(*arguments, "--json"), parse_constant=refuse)


def error(*arguments, status=1):
    """The one line that a failing command prints."""
    done = run(*arguments)
    assert (done.status, done.out, done.err.count("\n"), done.err[:7]) == (status, "", 1, "error: "), done
    return done.err


def save(path, data, **options):
    md.save(path, data, sync=False, backend="numpy", **options)
    return path


def load(path):
    return md.open(path, backend="numpy")
