"""Ready schemas, and the JSON Schema of a schema file. Installed as `memmapdict.schemas`."""
