"""Keys, dtypes, fields and the YAML that describes them. No I/O but the YAML file."""

from memmapdict.schema.attrs import plain_attrs
from memmapdict.schema.codec_choice import CodecLike, codec_for, codecs_by_key, with_codecs
from memmapdict.schema.dtypes import dtype_name
from memmapdict.schema.field import Field
from memmapdict.schema.identity import StoreIdentity
from memmapdict.schema.keys import Key
from memmapdict.schema.schema import Schema, as_schema, dump_schema, parse_schema, read_schema
from memmapdict.schema.sizes import as_batch_size
from memmapdict.schema.tree import flatten, is_tree

__all__ = [
    "CodecLike",
    "Field",
    "Key",
    "Schema",
    "StoreIdentity",
    "as_batch_size",
    "as_schema",
    "codec_for",
    "codecs_by_key",
    "dtype_name",
    "dump_schema",
    "flatten",
    "is_tree",
    "parse_schema",
    "plain_attrs",
    "read_schema",
    "with_codecs",
]
