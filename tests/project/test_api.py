"""The public API is a promise: api.txt may gain lines and arguments, and never lose or change one."""

import ast
import importlib.metadata
import inspect
from pathlib import Path

import click
from support.api import PUBLIC, public_members, returned_types

import memmapdict as md
from memmapdict import cli

PACKAGE = Path(md.__file__).parent


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(name, kind):
    for member, found in public_members(kind).items():
        yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def library():
    for name in PUBLIC:
        value = getattr(md, name)
        if not inspect.isclass(value):
            yield f"md.{name}{signature(value) if callable(value) else ''}"
        elif issubclass(value, Exception):
            yield f"md.{name}: {value.__base__.__name__}"
        else:
            yield f"md.{name}{'' if value in (md.MemmapDict, md.Leaf) else signature(value)}"
            yield from members(f"md.{name}", value)
    for name, kind in returned_types().items():
        yield f"returned: {name}"
        yield from members(name, kind)


def integrations():
    """Read from the source, so that none of the extras is needed."""
    for path in sorted((PACKAGE / "integrations").glob("[!_]*.py")):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                starts = [item.args for item in node.body if getattr(item, "name", "") == "__init__"]
                for argument in (found for start in starts for found in ast.walk(start) if isinstance(found, ast.arg)):
                    argument.annotation = None
                yield f"memmapdict.integrations.{path.stem}.{node.name}({''.join(map(ast.unparse, starts))})"


def commands():
    for name, command in sorted(cli.main.commands.items()):
        words = ("/".join(p.opts) if isinstance(p, click.Option) else p.name.upper() for p in command.params)
        yield f"memmapdict {name} {' '.join(words)}"


def test_the_public_api_is_the_one_that_was_promised():
    promised = Path(__file__).with_name("api.txt").read_text(encoding="utf-8").splitlines()
    assert [*library(), *integrations(), *commands()] == promised


def test_the_version_is_the_packages():
    assert md.__version__ == importlib.metadata.version("memmapdict")
