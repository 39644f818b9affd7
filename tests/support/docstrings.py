"""Checks the docstrings of public callables, and runs the examples in all docstrings."""

import ast
import contextlib
import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import torch
from support.api import function_of, is_ours, public_members

import memmapdict as md

PACKAGE = Path(md.__file__).parent
#: These need extras that only the heavy tests have.
HEAVY = [PACKAGE / "integrations" / "ray.py", PACKAGE / "integrations" / "sb3.py"]


def callables(values):
    """These values and their members, by name. A method that another library's base class defines is its to explain."""
    found = {}
    for name, value in values.items():
        if callable(value):
            found[name] = value
        for member, item in public_members(value).items() if inspect.isclass(value) else ():
            theirs = any(member in vars(base) for base in value.__mro__ if not is_ours(base))
            if function_of(item) and not theirs and not any(item is seen for seen in found.values()):
                found[f"{name}.{member}"] = item
    return found


def classes_in(module):
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {
        name: value for name, value in public.items() if inspect.isclass(value) and value.__module__ == module.__name__
    }


def faults(value, made_by_users=True):
    """What a docstring lacks. A property or an exception needs only a line."""
    text = inspect.cleandoc(
        (value if callable(value) or isinstance(value, property) else function_of(value)).__doc__ or ""
    )
    if not text:
        return ["a docstring"]
    is_class = inspect.isclass(value)
    if not callable(value) or (is_class and issubclass(value, Exception)):
        return []
    sections = dict(re.findall(r"^(\w+):\n((?:(?: .*)?\n)*)", f"{text}\n", re.M))
    found = [] if ">>> " in sections.get("Example", "") else ["Example:"]
    if is_class and not (made_by_users and is_ours(value.__init__)):
        return found
    signature = inspect.signature(value.__init__ if is_class else value)
    names, named = (
        set(signature.parameters) - {"self"},
        set(re.findall(r"^    \**(\w+):", sections.get("Args", ""), re.M)),
    )
    found += [f"{name} under Args:" for name in sorted(names - named)]
    found += [f"a parameter for {name}, which is under Args:" for name in sorted(named - names)]
    if signature.return_annotation not in ("None", "NoReturn") and not sections.keys() & {"Returns", "Yields"}:
        found.append("Returns: or Yields:")
    return found


def examples(files):
    """A doctest for each docstring that has examples."""
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            text = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node)
            if text and ">>> " in text:
                name = f"{path.relative_to(PACKAGE)}:{getattr(node, 'name', '')}"
                yield doctest.DocTestParser().get_doctest(text, {}, name, str(path), node.body[0].lineno - 1)


def run_example(example, folder):
    example.globs, report = {"md": md, "np": np, "torch": torch, "__name__": "__main__"}, []
    with contextlib.chdir(folder):
        result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    md.set_threads(None)  # in case the example chose a number
    assert not result.failed, "".join(report)
    assert result.attempted, "every example is skipped"
