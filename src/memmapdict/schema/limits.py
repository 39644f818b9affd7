"""The largest schema that the library takes. Each limit is far above real use."""

#: Bytes in a schema file. Also the text that its aliases may stand for.
MAX_FILE_BYTES = 64 << 20
#: Values in a schema file, with its aliases expanded.
MAX_NODES = 10_000_000
#: Leaves and groups together.
MAX_FIELDS = 1_000_000
#: Names in one key, and levels of nesting in attrs.
MAX_DEPTH = 32
#: Batch dims and row dims together. NumPy 1 has 32, and stacking needs one.
MAX_DIMS = 31
#: Characters in one name of a key.
MAX_NAME = 1000
#: Bytes in all the leaves, and the size of any one dim.
MAX_BYTES = 1 << 60
#: Values in attrs, at all levels.
MAX_ATTRS = 1_000_000
