"""Reads a pickle as data. Nothing that it names is imported or called: a call comes back as a record of one."""

from __future__ import annotations

import pickletools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Name(NamedTuple):
    """A class or a function, as `module.name`."""

    text: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that the pickle would make, with all that it would then do to it."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    #: Its items as (key, value), in order. Keys are never hashed, since a hostile one can take for ever.
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)

    def get(self, name: str) -> Any:
        return next((value for key, value in self.pairs if type(key) is str and key == name), None)


#: The names of the records for a dict and for a persistent id.
DICT, PERSISTENT = "builtins.dict", "persistent id"
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_FROM_MARK = {"TUPLE", "LIST", "DICT", "APPENDS", "SETITEMS", "ADDITEMS", "FROZENSET", "POP_MARK"}


def load(stream: Any) -> Any:
    """The next pickle in a stream, whose `read` must not allocate more than is left. Damage is a built-in error."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    with warnings.catch_warnings(action="ignore"):  # of escapes in strings, which damage can make
        for opcode, argument, _ in pickletools.genops(stream):
            op = opcode.name
            if op in _VALUES:
                stack.append(argument)
            elif op in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if op == "MEMOIZE" else argument] = stack[-1]
            elif op in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif op == "MARK":
                outer.append(stack)
                stack = []
            elif op in _FROM_MARK:
                marked, stack = stack, outer.pop()
                _with_marked(op, stack, marked)
            elif op not in ("PROTO", "FRAME", "STOP"):
                _step(op, stack, argument)
    (result,) = stack
    return result


def parts_of(root: Any) -> Iterator[Any]:
    """A node and all that is in it, at any depth. A list or a call comes once, however often it is named."""
    seen, waiting = set(), [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Call | list | tuple):
            if id(node) in seen:
                continue
            seen.add(id(node))
            waiting += [node.args, node.state, node.pairs, node.items] if isinstance(node, Call) else node
        yield node


def _with_marked(op: str, stack: list[Any], marked: list[Any]) -> None:
    if op in ("TUPLE", "LIST", "FROZENSET"):
        stack.append(tuple(marked) if op == "TUPLE" else marked)
    elif op in ("DICT", "SETITEMS"):
        if op == "DICT":
            stack.append(Call(DICT))
        stack[-1].pairs.extend(zip(marked[::2], marked[1::2], strict=True))
    elif op != "POP_MARK":
        (stack[-1].items if isinstance(stack[-1], Call) else stack[-1]).extend(marked)


def _step(op: str, stack: list[Any], argument: Any) -> None:
    if op in _CONSTANTS:
        stack.append(_CONSTANTS[op])
    elif op in _TUPLES:
        stack.append(tuple(_popped(stack, _TUPLES[op])))
    elif op in ("EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET"):
        stack.append(Call(DICT) if op == "EMPTY_DICT" else [])
    elif op in ("APPEND", "SETITEM"):
        _with_marked(f"{op}S", stack, _popped(stack, 1 if op == "APPEND" else 2))
    elif op in ("GLOBAL", "STACK_GLOBAL"):
        text = ".".join(argument.split(" ") if op == "GLOBAL" else _popped(stack, 2))
        stack.append(Name(text.replace("__builtin__.", "builtins.").replace("numpy.core.", "numpy._core.")))
    elif op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        function, args = _popped(stack, 3 if op == "NEWOBJ_EX" else 2)[:2]
        if type(args) is not tuple:
            raise ValueError("the arguments of a call in its pickle are not a tuple")
        stack.append(Call(function.text if isinstance(function, Name) else "object", args))
    elif op == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif op == "BINPERSID":
        saved = tuple(stack.pop())  # the old format saves the class of a module this way too
        stack.append(saved[1] if saved[0] == "module" else Call(PERSISTENT, saved))
    elif op == "BYTEARRAY8":
        stack.append(bytes(argument))
    elif op == "DUP":
        stack.append(stack[-1])
    elif op == "POP":
        stack.pop()
    else:
        raise ValueError(f"its pickle has the instruction {op}, which torch.save does not write")


def _popped(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]
