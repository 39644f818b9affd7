"""The `fields:` section, from a YAML file or a Python dict, to a layout."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, TypeVar

from memmapdict.errors import SchemaError
from memmapdict.schema.codec import as_codec
from memmapdict.schema.dtypes import TEXT, dtype_name
from memmapdict.schema.field import Field
from memmapdict.schema.image_layout import IMAGE_FIELDS, image_layout
from memmapdict.schema.keys import Key, as_key, is_key, show
from memmapdict.schema.layout import Layout, check_count, check_name
from memmapdict.schema.limits import MAX_DEPTH
from memmapdict.schema.nodes import Bare, brief, check_options, fault, is_null, valid_text, within
from memmapdict.schema.sizes import fixed_shape, row_shape, size, split

T = TypeVar("T")
_LEAF_OPTIONS = tuple(option.name for option in dataclasses.fields(Field))
#: Slips of `dtype`. Without this, `{dtyp: float32}` would be a group with one leaf.
_DTYPE_SLIP = re.compile(r"d[-_ ]?type|dype|dtpe|dtye|dtyp|tdype|dytpe|dtpye|dtyep|dtype\s*[:=].*", re.IGNORECASE)
_SHORT = re.compile(r"([^\[(]+)([\[(].*)", re.DOTALL)


def parse_fields(spec: object) -> Layout:
    walker = _Walker()
    walker.children(spec, ())
    return Layout(walker.fields, walker.groups)


class _Walker:
    def __init__(self) -> None:
        self.fields: dict[Key, Field] = {}
        self.groups: dict[Key, str | None] = {}

    def children(self, spec: object, path: Key) -> None:
        if not isinstance(spec, Mapping):
            place = f"the fields of {show(path)}" if path else "fields"
            raise fault(spec, f"{place} must map names to fields, as in `label: int64`, found {brief(spec)}")
        for name, node in spec.items():
            names = as_key(name) if is_key(name) else (name,)
            key = (*path, *map(check_name, names))
            if len(key) > MAX_DEPTH:
                raise fault(name, f"{show(key[:1])} is nested too deeply: the limit is {MAX_DEPTH} levels")
            check_count(len(self.fields) + len(self.groups) + 1, name)
            try:
                members = self.add(key, node)
            except SchemaError as error:
                raise within(error, name, f"field {show(key)}") from None
            if members is not None:
                self.children(members, key)

    def add(self, key: Key, node: Any) -> Any:
        """Record a leaf, or record a group and return its members."""
        if not isinstance(node, Mapping) or "dtype" in node:
            if key in self.fields:
                raise SchemaError("it is given twice")
            self.fields[key] = _leaf(node)
            return None
        if "fields" in node:
            check_options(node, ("fields", "doc"), "The members of this group go under `fields:`.")
            if is_null(node["fields"]):
                raise fault(node["fields"], "nothing is under `fields:`", "Indent its members, or write `fields: {}`.")
            self.groups[key] = _option(node, "doc", _text)
            return node["fields"]
        _check_not_a_leaf(node)
        self.groups.setdefault(key, None)
        return node


def _check_not_a_leaf(node: Mapping[Any, Any]) -> None:
    """Catch a leaf whose `dtype` is missing or misspelt, before it is taken for a group."""
    for name, value in node.items():
        if isinstance(name, str) and not isinstance(value, Mapping) and _DTYPE_SLIP.fullmatch(name):
            advice = "Did you mean `dtype: `? If this is a group, put its members under `fields:`."
            raise fault(name, f"unknown option {brief(name)}", advice)
    if "shape" in node and not isinstance(node["shape"], Mapping):
        try:
            row_shape(node["shape"])
        except SchemaError:
            return
        check_options(node, _LEAF_OPTIONS)
        raise fault(node, "it has a shape and no dtype", "Add one, such as `dtype: float32`.")


def _leaf(node: Any) -> Field:
    if isinstance(node, Field):
        node = {name: getattr(node, name) for name in _LEAF_OPTIONS}
    if isinstance(node, Mapping):
        return _long_form(node)
    if is_null(node) or isinstance(node, list | tuple):
        advice = "Write a dtype, as in float32 or uint8[3, 64, 64], or indent the members of a group under it."
        raise fault(node, f"expected a field, found {brief(node)}", advice)
    return _spelt(node)


def _spelt(dtype: object) -> Field:
    return _short_form(str.__str__(dtype) if isinstance(dtype, str) else dtype_name(dtype))


@functools.lru_cache(maxsize=1024)
def _short_form(text: str) -> Field:
    match = _SHORT.fullmatch(text.strip())
    return _checked(Field(dtype_name(match[1]), row_shape(match[2])) if match else Field(dtype_name(text)))


def _long_form(node: Mapping[Any, Any]) -> Field:
    check_options(node, _LEAF_OPTIONS, "For a group with a member named dtype, put the members under `fields:`.")
    short = _option(node, "dtype", _spelt)
    if short is None:
        raise fault(node["dtype"], "the dtype is empty", "Write one such as float32.")
    if "shape" in node and is_null(node["shape"]):
        raise fault(node["shape"], "the shape is empty", "Write [] for a scalar, or [null] for a length that varies.")
    shape = _option(node, "shape", row_shape)
    if short.shape and shape is not None:
        raise fault(node["shape"], "the shape is given twice: after the dtype, and as `shape`")
    field = Field(
        short.dtype,
        shape or short.shape,
        _option(node, "max_shape", fixed_shape),
        _option(node, "dims", _dim_names),
        _option(node, "doc", _text),
        _option(node, "file", _file),
        _option(node, "offset", _offset) or 0,
        _option(node, "codec", as_codec),
    )
    return _checked(field)


def _option(node: Mapping[Any, Any], name: str, parse: Callable[[Any], T]) -> T | None:
    value = node.get(name)
    if value is None:
        return None
    try:
        return None if is_null(value) else parse(value)
    except SchemaError as error:
        raise within(error, value, "" if name == "dtype" else name) from None


def _checked(field: Field) -> Field:
    """Refuse options that contradict one another."""
    if field.dtype in TEXT and field.shape:
        advice = "`max_shape: [n]` bounds its bytes."
        raise SchemaError(f"a {field.dtype} leaf has one value a row and no shape", advice=advice)
    if field.dims is not None and len(field.dims) != len(field.shape):
        raise SchemaError(f"dims has {len(field.dims)} names, and the shape of a row has {len(field.shape)} dims")
    if field.max_shape is not None:
        if not field.varying_dims:
            advice = "Write null in its shape where it does."
            raise SchemaError("max_shape is for a leaf whose size varies", advice=advice)
        if len(field.max_shape) != len(field.stored_shape) or any(
            fixed not in (None, most) for fixed, most in zip(field.stored_shape, field.max_shape, strict=True)
        ):
            wanted = ", ".join("n" if fixed is None else str(fixed) for fixed in field.stored_shape)
            raise SchemaError(f"max_shape {list(field.max_shape)} does not agree with {field}: expected [{wanted}]")
    if field.file is not None and field.varying_dims:
        raise SchemaError("file is only for a leaf whose rows all have one size")
    if field.offset and field.file is None:
        raise SchemaError("offset needs a file")
    check_codec(field)
    return field


def check_codec(field: Field) -> None:
    if field.codec is None:
        return
    if field.file is not None:
        raise SchemaError("a leaf with a file is read as it lies there, and cannot have a codec")
    name = field.codec.name
    if field.codec.for_images and image_layout(name, field.dtype, field.shape) is None:
        raise SchemaError(f"{name} is for {IMAGE_FIELDS[name]}, and this is {field}", advice="zstd takes any leaf.")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise SchemaError(f"expected text, found {brief(value)}")
    return valid_text(value)


def _dim_names(value: object) -> tuple[str, ...]:
    return tuple(_text(name) for name in split(value))


def _offset(value: object) -> int:
    hexadecimal = isinstance(value, Bare) and re.fullmatch("0x[0-9a-fA-F]{1,16}", value)
    return size(int(str(value), 16) if hexadecimal else value)


def _file(value: object) -> str:
    """A path that stays inside the store on every system. Only the disk can say whether it is a link."""
    text = _text(str(value) if isinstance(value, PurePosixPath) else value)
    path = PureWindowsPath(text)  # It splits at both kinds of slash.
    if path.anchor or ".." in path.parts:
        raise SchemaError(f"{brief(text)} leaves the store's directory", advice="Give a relative path without `..`.")
    if not path.parts or "\0" in text:
        raise SchemaError(f"{brief(text)} is not a file name")
    return text
