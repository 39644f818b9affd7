"""The library's own two errors. Everything else it raises is a built-in."""


class SchemaError(ValueError):
    """A schema is wrong, or a value does not fit its field."""

    __module__ = "memmapdict"


class FormatError(Exception):
    """What is on disk is damaged, or is not what it claims to be."""

    __module__ = "memmapdict"
