"""All that reaches the terminal: escaped text, tables, JSON, and errors as one line."""

from __future__ import annotations

import io
import json
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from memmapdict.errors import FormatError
from memmapdict.system.children import BROKEN_PIPE_STATUS, is_broken_pipe
from memmapdict.system.paths import without_secrets

#: The library's advice, as it is given on a command line.
_ADVICE: dict[str, Any] = {
    r"Open it with md\.open, or pass overwrite=True.*": "Pass --overwrite to replace it, which deletes it.",
    r'md\.open\(path, "r\+"\)\.unseal\(\)': "`memmapdict unseal`",
    r'Pass by="episode_index" for a key.*': "Add that key, with a number for each episode.",
    r"\bpass episodes=.*? \((`--episodes.*`) on the command line\)": r"pass \1",
    r'\bcodec=\{"(\w+)": "(\w+)"\}': r"--codec \1=\2",
    r"\boverwrite=True": "--overwrite",
    r"\bdrop_unflushed=True": "--drop-unflushed",
    r"\bCall unseal\(\)": "Run `memmapdict unseal`",
    r"\bmd\.copy\((\w+), (\w+)\)": lambda found: f"`memmapdict copy {found[1].upper()} {found[2].upper()}`",
    r" md\.open reads a URL\.": "",
    r"\bstorage_options\b": "--storage-option",
    r"(?<= )md\.(repair|convert|export|copy)(?![\w(])": r"`memmapdict \1`",
    r"(?<= )md\.save(?![\w(])": "`memmapdict convert`",
}
_EXPECTED = (OSError, ValueError, LookupError, TypeError, ImportError, FormatError)


class Note(UserWarning):
    """Something to tell the user if the command succeeds."""


def escaped(text: str) -> str:
    """One line with no control characters."""
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(line: str = "") -> None:
    click.echo(escaped(line))


def say_table(rows: Sequence[Sequence[str]], left: int) -> None:
    """Columns, the first `left` of them aligned left and the others right."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join((cell.ljust if at < left else cell.rjust)(widths[at]) for at, cell in enumerate(row)).rstrip()
        for row in cells
    )
    if cells:
        click.echo("\n".join(lines))


def say_json(value: Any) -> None:
    click.echo(json.dumps(_strict(value), indent=2, allow_nan=False, default=str))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def complain(error: Exception) -> None:
    if isinstance(error, click.ClickException):
        # click repeats what was typed.
        text = re.sub(r"\w+://\S*[^\s').,]", lambda url: without_secrets(url[0]), error.format_message())
        if isinstance(error, click.UsageError) and error.ctx:
            if text.startswith("Got unexpected extra arg"):
                text += ". If a glob gave them, put it in quotes."
            text = f"{text if text.endswith(('.', '?', ')')) else text + '.'} See `{error.ctx.command_path} --help`."
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif isinstance(error, FormatError) and error.findings:
        text = "; ".join(error.findings)
    elif isinstance(error, KeyError) and error.args:
        text = str(error.args[0])
    elif isinstance(error, MemoryError):
        text = f"out of memory. {error}"
    else:
        text = str(error) if isinstance(error, _EXPECTED) else f"{type(error).__name__}: {error}"
    _tell("error", text)


def _tell(kind: str, text: str) -> None:
    for pattern, advice in _ADVICE.items():
        text = re.sub(pattern, advice, text)
    click.echo(escaped(f"{kind}: {text.strip()}"), err=True)


class Commands(click.Group):
    """Exits with 1 for a failure, 2 for a wrong command line, and as a shell reports a signal for Ctrl-C or a pipe."""

    def main(self, *arguments: Any, **options: Any) -> NoReturn:
        options["standalone_mode"] = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings(record=True) as caught:
                for category in (UserWarning, RuntimeWarning):
                    warnings.simplefilter("always", category)
                status: Any = super().main(*arguments, **options)
        except (click.Abort, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)
        except Exception as error:
            complain(error)
            _drop_unwritten()
            sys.exit(2 if isinstance(error, click.UsageError) else 1)
        if not status:
            for kind, text in dict.fromkeys((each.category, str(each.message)) for each in caught):
                _tell("note" if kind is Note else "warning", text)
        sys.exit(status or 0)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args or ctx.resilient_parsing else ["--help"])

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if "extra argument" in error.message:  # which may be a secret that lacks its --storage-option
                raise click.UsageError(
                    re.sub(r"(?<==)[^\s)]+|(?<=://)[^\s)]+", "...", error.message), error.ctx
                ) from None
            raise
        except OSError as error:
            if not is_broken_pipe(error):
                raise
            _drop_unwritten()
            ctx.exit(BROKEN_PIPE_STATUS)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except EOFError as error:  # click would take it for Ctrl-D
            raise FormatError(f"a file ends too soon: {error}") from None


def _drop_unwritten() -> None:
    """Output that cannot be written would be tried again at exit, and reported."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
