"""What is public: the names in `memmapdict`, their members, and the types that those return."""

import ast
import inspect
import sys

import memmapdict as md

PUBLIC = sorted([*md.__all__, "zip"])


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "memmapdict"


def public_members(kind):
    """Those that our own classes define, the fields of a dataclass among them."""
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    names |= set(getattr(kind, "__dataclass_fields__", ()))
    return {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}


def function_of(member):
    """The function behind a method, a property or a lazy attribute, or None."""
    if inspect.isroutine(member) and callable(member):
        return inspect.unwrap(member)
    return next(
        filter(inspect.isfunction, [getattr(member, "fget", None), *getattr(member, "__dict__", {}).values()]), None
    )


def returned_types():
    """Our classes that the public calls are annotated to return, and those that theirs return, by name."""
    exported = [getattr(md, name) for name in PUBLIC]
    waiting, found = list(exported), {}
    for value in waiting:
        if inspect.isclass(value):
            waiting += public_members(value).values()
            waiting += [getattr(value, name, None) for name in ("__getitem__", "__iter__", "__enter__")]
        elif (function := function_of(value)) and is_ours(function):
            for node in ast.walk(ast.parse(function.__annotations__.get("return", "None"))):
                kind = getattr(sys.modules[function.__module__], getattr(node, "id", ""), None)
                if inspect.isclass(kind) and is_ours(kind) and not any(kind is seen for seen in waiting):
                    waiting.append(kind)
                    found[kind.__name__] = kind
    return {name: kind for name, kind in sorted(found.items()) if not name.startswith("_")}
