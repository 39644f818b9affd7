"""YAML bytes to nodes. Scalars stay text, so `on` and `1.10` can be keys and `[1,000]` is not `[1, 0]`.

Only PyYAML's event parser is used, which is libyaml's where it has that. It does not recurse, and it is
stopped at our own limit on nesting.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from memmapdict.schema.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_NODES
from memmapdict.schema.nodes import Bare, Items, LineError, Pairs, Text, brief, fault, is_null, on_line

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")}
_INVISIBLE = "\xa0\u2000-\u200b\u202f\u2060\u3000\ufeff"
_FALSE_SPACE = re.compile(f"^[{_INVISIBLE}]|[{_INVISIBLE}]$|:[{_INVISIBLE}]")
_CURLY = re.compile("[\u201c\u201e\u2018].*[\u201c\u201d\u2019]")
#: A file pasted from Markdown with its code fence. What is kept has the same line numbers.
_FENCED = re.compile(r"\A(\s*+)```[A-Za-z ]*+(\n.*\n)```\s*+\Z", re.DOTALL)
#: Two things that libyaml refuses: a tab on a line with no data, and an emoji as JSON escapes it.
_IDLE_TAB = re.compile(r"\n\t[ \t]*+(?![^#\n])")
_SURROGATES = r"{0}(u[dD][89abAB][0-9a-fA-F]{{2}}){0}(u[dD][c-fC-F][0-9a-fA-F]{{2}})"
#: Only the parser knows whether such an escape is in double quotes, so it gets this noncharacter for the backslashes.
_HIDDEN = "\ufdd0"
_ESCAPED_PAIR, _HIDDEN_PAIR = re.compile(_SURROGATES.format(r"\\")), re.compile(_SURROGATES.format(_HIDDEN))
#: A group written with `fields:` takes two levels.
_MAX_NESTING = 2 * MAX_DEPTH + 4


def load(data: bytes) -> Any:
    """The one document in `data`, or None if there is none."""
    text = _text_of(data)
    try:
        return _Composer(yaml.parse(text, _LOADER)).document()
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise on_line(line, f"the character {chr(error.character)!r} is not allowed in YAML") from None


def _text_of(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise on_line(line, "this is not UTF-8 or UTF-16 text", "Save the file as UTF-8.") from None
    text = _IDLE_TAB.sub("\n", _FENCED.sub(r"\1\2", text))
    return _ESCAPED_PAIR.sub(rf"{_HIDDEN}\1{_HIDDEN}\2", text)


def _explain(error: yaml.MarkedYAMLError, text: str) -> LineError:
    """A syntax error with its likely fix."""
    mark = error.problem_mark or error.context_mark
    if error.context_mark and re.search("simple key|quoted scalar", error.context or ""):
        mark = error.context_mark
    at = mark.index if mark else 0
    before, after = text[text.rfind("\n", 0, at) + 1 : at], text[at : at + 200].partition("\n")[0]
    context, problem = error.context or "", error.problem or ""
    if after.startswith("\t"):
        advice = "YAML does not allow a tab here. Indent with spaces."
    elif re.search(f"[{_INVISIBLE}]", before + after):
        advice = "The line has a no-break or invisible space. Type a plain one."
    elif "flow" in context and after.startswith("[") and before[-1:].isalnum():
        advice = 'Inside {...} the short form needs quotes: "float32[3, 64]".'
    elif "nesting" in problem:  # libyaml looks ahead, and so may meet its own limit first
        advice = f"Here the limit is {MAX_DEPTH} levels."
    elif re.search(r"[\[,] *\? *[,\]]", before + after):
        advice = "For a size that varies by row, write null."
    elif "alias" in context:
        advice = "Write null for a size that varies, and put text that starts with * in quotes."
    elif problem == "found unexpected ':'":
        advice = "Put a space and a value after each colon."
    elif "Unicode" in problem:
        advice = "The escape is a lone surrogate, or is past the last character."
    elif "block scalar" in context:
        advice = "Put text that starts with > or | in quotes."
    elif "flow" in context and error.context_mark:
        advice = f"Check the commas, and that the bracket opened on line {error.context_mark.line + 1} is closed."
    elif "quoted" in context:
        advice = "Check that the quote is closed. Inside double quotes a backslash is written twice."
    else:
        advice = "Check the indentation, that each key ends in a colon and a space, and that text with ': ' is quoted."
    return on_line(mark.line + 1 if mark else 1, f"this is not valid YAML ({problem})", advice)


class _Composer:
    """Builds nodes from events, counting what the aliases stand for without expanding them."""

    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.nodes = 0
        self.characters = 0

    def document(self) -> Any:
        found = None
        while not isinstance(event := self.event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and not is_null(node := self.node(event, 0)):
                if found is not None:
                    raise fault(node, "a second YAML document starts here, and a schema file holds one")
                found = node
        return found

    def event(self) -> Any:
        try:
            return next(self.events)
        except (ValueError, OverflowError) as error:  # PyYAML lets these out for an escape such as \UFFFFFFFF.
            raise yaml.MarkedYAMLError(problem=str(error)) from None

    def node(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line + 1
        nodes, characters = self.nodes, self.characters
        node: Any
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), line)
        if event.tag is not None and event.tag not in _TAGS:
            raise on_line(line, f"the tag {brief(event.tag)} is not allowed: a schema is plain data")
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise on_line(line, f"the file has more than {MAX_NODES:,} values, which is the limit")
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, line)
            self.characters += len(node)
        else:
            if depth > _MAX_NESTING:
                raise on_line(line, f"this is nested too deeply: the limit is {MAX_DEPTH} levels")
            self.anchors.pop(event.anchor, None)
            children = Items()
            while not isinstance(child := self.event(), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            node = _mapping(children, event.flow_style) if isinstance(event, yaml.MappingStartEvent) else children
        node.line = line
        if event.anchor is not None:
            self.anchors[event.anchor] = (node, self.nodes - nodes, self.characters - characters)
        return node

    def alias(self, name: str, line: int) -> Any:
        if name not in self.anchors:
            raise on_line(line, f"the alias {brief(name)} needs an anchor that ends before it")
        node, nodes, characters = self.anchors[name]
        self.nodes += nodes
        self.characters += characters
        if self.nodes > MAX_NODES or self.characters > MAX_FILE_BYTES:
            limit = f"{MAX_NODES:,} values or {MAX_FILE_BYTES >> 20} MiB"
            raise on_line(line, f"the aliases expand past the limit of {limit}")
        return node


def _revealed(hidden: str, quote: str | None) -> str:
    escapes = hidden.replace(_HIDDEN, "\\")
    return json.loads(f'"{escapes}"') if quote == '"' else escapes


def _scalar(event: Any, line: int) -> Text:
    value = event.value
    if _HIDDEN in value:
        value = _HIDDEN_PAIR.sub(lambda pair: _revealed(pair[0], event.style), value)
    bare = not (event.style or event.tag == "tag:yaml.org,2002:str")
    if bare and not value.isascii():
        if _FALSE_SPACE.search(value):
            raise on_line(line, f"{brief(value)} has a no-break or invisible space", "Type a plain one, or use quotes.")
        if _CURLY.fullmatch(value):
            raise on_line(line, f"{brief(value)} is in curly quotes, which YAML takes as text", "Use straight ones.")
    return Bare(value) if bare else Text(value)


def _mapping(children: list[Any], flow: bool | None) -> Pairs:
    pairs = list(zip(children[::2], children[1::2], strict=True))
    found = Pairs()
    for name, value in _rejoin_tuples(pairs) if flow else pairs:
        if not isinstance(name, Text):
            raise fault(name, f"a key must be text, not {brief(name)}")
        if name in found:
            first = next(other for other in found if other == name)
            advice = "Put sizes in [...]." if flow and value == "" else "Rename or remove one."
            raise fault(name, f"duplicate key {brief(name)}, first on line {first.line}", advice)
        if name == "<<" and isinstance(name, Bare):
            sources = value if isinstance(value, Items) else [value]
            if not all(isinstance(source, Pairs) for source in sources):
                raise fault(name, "<< merges mappings", "Put it in quotes to use it as a name.")
            return _merged(pairs, flow)
        found[name] = value
    return found


def _merged(pairs: list[tuple[Any, Any]], flow: bool | None) -> Pairs:
    """A mapping with `<<:` in it. Its own keys win, then those of the earlier sources."""
    found, own = Pairs(), []
    for name, value in pairs:
        sources = value if isinstance(value, Items) else [value]
        if isinstance(name, Bare) and name == "<<" and all(isinstance(source, Pairs) for source in sources):
            for source in sources:
                found.update({key: item for key, item in source.items() if key not in found})
        else:
            own += [name, value]
    found.update(_mapping(own, flow))
    return found


def _rejoin_tuples(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Inside braces YAML cuts `shape: (3, 64, 64)` at the commas, making keys of `64` and `64)`. Undo that."""
    joined = []
    at = 0
    while at < len(pairs):
        name, value = pairs[at]
        at += 1
        if isinstance(value, Bare) and "(" in value and ")" not in value:
            parts = [value]
            while at < len(pairs) and isinstance(pairs[at][0], Bare) and pairs[at][1] == "" and ")" not in parts[-1]:
                parts.append(pairs[at][0])
                at += 1
            value = Bare(", ".join(parts))
            value.line = parts[0].line
        joined.append((name, value))
    return joined
