"""Fuzz targets. Each module has `TARGETS`, functions of some bytes by name, and `seeds(name)`, inputs to start from.

A target may raise `FormatError` or `SchemaError`. Any other exception, a crash or a hang is a fault.
"""
