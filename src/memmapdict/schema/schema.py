"""The schema: what a store holds."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from memmapdict.errors import BatchDimsError, SchemaError, inside, reworded
from memmapdict.schema import reader, writer
from memmapdict.schema.attrs import plain_attrs, same_attrs
from memmapdict.schema.field import LISTS_ADVICE, LISTS_PROBLEM, Field, ListField
from memmapdict.schema.identity import StoreIdentity
from memmapdict.schema.infer import ONE_ROW, describe_or_json
from memmapdict.schema.keys import Key, KeyLike, as_key, is_key, show, suggestion
from memmapdict.schema.layout import Layout
from memmapdict.schema.limits import MAX_DIMS
from memmapdict.schema.nodes import brief
from memmapdict.schema.sizes import as_batch_size
from memmapdict.schema.spec import parse_fields
from memmapdict.schema.tree import is_tree, walk

_SHOWN = 20


class Schema:
    """The fields of a store, with its batch size and the user's own attrs. It cannot be changed.

    `schema[key]` is the `Field` of a leaf, and `key in schema` tells whether there is one.

    Args:
        fields: Spelt like `fields:` in the YAML file. It may also hold the fields of another schema, torch and NumPy
            dtypes, and tuples as nested keys.
        batch_size: An int or a sequence of ints. None leaves it open.
        attrs: Metadata made of strings, numbers, bools, None, lists and dicts.

    Raises:
        SchemaError: A field, a size or an attr is wrong, or is past a limit.

    Example:
        >>> schema = md.Schema({"image": "uint8[3, 64, 64]", ("next", "reward"): torch.float32}, batch_size=1000)
        >>> schema["image"].shape, schema["next", "reward"].dtype
        ((3, 64, 64), 'float32')
    """

    __slots__ = ("_attrs", "_batch_size", "_layout")
    __iter__ = None  # Or Python would iterate by calling schema[0].

    def __init__(
        self, fields: Mapping[Any, Any], batch_size: object = None, attrs: Mapping[str, Any] | None = None
    ) -> None:
        self._layout = parse_fields(fields)
        self._batch_size = None if batch_size is None else as_batch_size(batch_size)
        self._layout.check_batch(self._batch_size)
        self._attrs = plain_attrs(attrs)

    @staticmethod
    def _of(
        fields: Mapping[Key, Field],
        groups: Mapping[Key, str | None] = MappingProxyType({}),
        batch_size: object = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Schema:
        """A schema from flat keys and fields that are known to be valid. Keys, limits and attrs are checked."""
        return _checked(Layout(fields, groups), batch_size, attrs)

    def _with(self, batch_size: object, attrs: Mapping[str, Any] | None) -> Schema:
        """The same fields with another batch size and attrs, at a cost that does not grow with the fields."""
        return _checked(self._layout, batch_size, attrs)

    @staticmethod
    def from_yaml(path: str | os.PathLike[str]) -> Schema:
        r"""Read a YAML or JSON file, such as a store's own `schema.yaml`.

        Args:
            path: The file, in UTF-8 or UTF-16.

        Returns:
            The schema that it describes.

        Raises:
            SchemaError: The file has a mistake. The message gives the line and the likely fix.
            OSError: The file cannot be read.

        Example:
            >>> with open("steps.yaml", "w") as file:
            ...     print("fields:", "  obs: float32[17]", sep="\n", file=file)
            >>> md.Schema.from_yaml("steps.yaml")
            Schema({'obs': 'float32[17]'})
        """
        return read_schema(path)[0]

    def to_yaml(self) -> str:
        """Write the schema as YAML that `from_yaml` reads back as an equal one.

        Returns:
            The text of the file. Save it as UTF-8.

        Raises:
            SchemaError: The text would be past the limits of a schema file.

        Example:
            >>> print(md.Schema({"label": "int64"}, batch_size=10).to_yaml(), end="")
            format: memmapdict/1
            batch_size: [10]
            fields:
              label: int64
        """
        return dump_schema(self)

    @staticmethod
    def infer(data: Any, batch_dims: int = 1) -> Schema:
        """Describe data from its shapes and dtypes.

        Args:
            data: A nested dict, a TensorDict, or one array, which gets the key `data`. A store gives its own schema.
            batch_dims: How many leading dims the leaves share, which become the batch size. With 0, `data` is one
                row and the batch size is None.

        Returns:
            The schema. A dim in which the items of a list differ is one that varies.

        Raises:
            SchemaError: A value cannot be stored, or the leaves disagree on the batch size.

        Example:
            >>> md.Schema.infer({"x": np.zeros((2, 3), np.float32), "tokens": [[1], [2, 3]]})
            Schema({'x': 'float32[3]', 'tokens': 'int64[null]'}, batch_size=[2])
        """
        if (known := _schema_of(data)) is not None:
            return known
        if isinstance(batch_dims, bool) or not isinstance(batch_dims, int) or not 0 <= batch_dims <= MAX_DIMS:
            raise SchemaError(f"batch_dims must be a whole number from 0 to {MAX_DIMS}, found {brief(batch_dims)}")
        leaves, empty = walk(data if is_tree(data) else {"data": data}, unwrap=False)
        fields: dict[Key, Field] = {}
        groups: dict[Key, str | None] = dict.fromkeys(empty)
        batches: dict[tuple[int, ...], Key] = {}
        for key, value in leaves.items():
            try:
                if (inner := _schema_of(value)) is None:
                    fields[key], batch = describe_or_json(value, batch_dims)
                else:
                    batch = inner._batch_size or ()
                    if len(batch) != batch_dims:
                        raise SchemaError(f"it is a store with {len(batch)} batch dims, not {batch_dims}")
                    fields.update({key + name: field for name, field in inner.fields.items()})
                    groups.update({key: None} | {key + name: doc for name, doc in inner.groups.items()})
            except SchemaError as error:
                raise inside(f"key {show(key)}", error) from None
            batches.setdefault(batch, key)
            if len(batches) > 1:
                sizes = " and ".join(f"{show(name)} has {list(size)}" for size, name in batches.items())
                raise BatchDimsError(f"the leaves disagree on the batch size: {sizes}", advice=ONE_ROW)
        own = tuple(getattr(data, "batch_size", ()))[:batch_dims]
        batch_size = next(iter(batches), own if len(own) == batch_dims else None)
        return Schema._of(fields, groups, batch_size or None)

    @property
    def fields(self) -> Mapping[Key, Field]:
        """The field of every leaf, by its key as a tuple, depth-first."""
        return self._layout.fields

    @property
    def groups(self) -> Mapping[Key, str | None]:
        """The doc of every group, empty groups too, by its key as a tuple."""
        return self._layout.groups

    @property
    def batch_size(self) -> tuple[int, ...] | None:
        """The sizes of the batch dims, or None if the schema leaves them open."""
        return self._batch_size

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the user's own metadata."""
        return copy.deepcopy(self._attrs) if self._attrs else {}

    def __getitem__(self, key: KeyLike) -> Field:
        """The field of a leaf. Any other key is a `KeyError` that gives the nearest one."""
        flat = as_key(key)
        if flat in self.fields:
            return self.fields[flat]
        if flat in self.groups:
            members = (name for name in self.fields if name[: len(flat)] == flat)
            raise KeyError(f"{show(flat)} is a group, not a leaf. {suggestion(flat, members)}")
        raise KeyError(f"no key {show(flat)}. {suggestion(flat, self.fields)}")

    def __contains__(self, key: object) -> bool:
        """Whether `key` names a leaf."""
        return is_key(key) and as_key(key) in self.fields

    def __eq__(self, other: object) -> bool:
        """Equal fields, groups, batch size and attrs. The order of the keys does not count."""
        if not isinstance(other, Schema):
            return NotImplemented
        return (
            self._batch_size == other._batch_size
            and (self._layout is other._layout or (self.fields == other.fields and self.groups == other.groups))
            and same_attrs(self._attrs, other._attrs)
        )

    def __hash__(self) -> int:
        return hash((frozenset(self.fields), self._batch_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, (self._layout, self._batch_size, self._attrs)

    def __repr__(self) -> str:
        parents = {key[:-1] for key in (*self.fields, *self.groups)}
        empty = [key for key in self.groups if key not in parents]
        entries = itertools.chain(
            (f"{show(key)}: {_spelt(field)!r}" for key, field in self.fields.items()),
            (f"{show(key)}: {{}}" for key in empty),
        )
        shown = list(itertools.islice(entries, _SHOWN))
        if hidden := len(self.fields) + len(empty) - len(shown):
            shown.append(f"... {hidden:,} more")
        batch = "" if self._batch_size is None else f", batch_size={list(self._batch_size)}"
        attrs = f", attrs={self._attrs!r}" if self._attrs else ""
        return f"Schema({{{', '.join(shown)}}}{batch}{attrs if len(attrs) < 400 else attrs[:400] + '...'})"


def _spelt(field: Field) -> object:
    """A field's dtype, shape and codec, as they would be typed in Python."""
    if (codec := field.codec) is None:
        return str(field)
    return {"dtype": str(field), "codec": codec.as_dict() if codec.options else codec.name}


def _assemble(layout: Layout, batch_size: tuple[int, ...] | None, attrs: dict[str, Any]) -> Schema:
    schema = object.__new__(Schema)
    schema._layout, schema._batch_size, schema._attrs = layout, batch_size, attrs
    return schema


def _checked(layout: Layout, batch_size: object, attrs: object) -> Schema:
    sizes = None if batch_size is None else as_batch_size(batch_size)
    layout.check_batch(sizes)
    return _assemble(layout, sizes, plain_attrs(attrs))


def _schema_of(value: object) -> Schema | None:
    found = value if isinstance(value, Schema) else getattr(value, "schema", None)
    return found if isinstance(found, Schema) else None


def as_schema(spec: object) -> Schema:
    """A schema from whatever may stand for one: a Schema, a YAML file's path, or a dict of fields."""
    if isinstance(spec, Schema):
        if lists := [key for key, field in spec.fields.items() if isinstance(field, ListField)]:
            raise SchemaError(f"{show(lists[0])} {LISTS_PROBLEM}", advice=LISTS_ADVICE)
        return spec
    if isinstance(spec, str) and "\n" in spec:
        advice = "Save it to a file."
        raise SchemaError("a string is the path of a YAML file, and this one looks like its text", advice=advice)
    if isinstance(spec, str | os.PathLike):
        return Schema.from_yaml(spec)
    if not isinstance(spec, Mapping):
        raise SchemaError(f"a schema is a Schema, the path of a YAML file or a dict of fields, found {brief(spec)}")
    try:
        return Schema(spec)
    except SchemaError as error:
        if "fields" in spec and spec.keys() & {"format", "batch_size", "attrs"}:
            advice = "A dict holds only what is under `fields:`. Use Schema(fields, batch_size, attrs) for the rest."
            raise reworded(error, advice=f"{error.advice} {advice}".lstrip()) from None
        raise


def parse_schema(data: bytes, origin: str) -> tuple[Schema, StoreIdentity | None]:
    """The schema in a file's bytes, and its identity if a store wrote it. `origin` names the file in errors."""
    layout, batch_size, attrs, identity = reader.parse(data, origin)
    return _assemble(layout, batch_size, attrs), identity


def read_schema(path: str | os.PathLike[str]) -> tuple[Schema, StoreIdentity | None]:
    return parse_schema(reader.read_bytes(path), os.fspath(path))


def dump_schema(schema: Schema, identity: StoreIdentity | None = None) -> str:
    return writer.write(schema._layout, schema._batch_size, schema._attrs, identity)
