"""pyarrow, which is an extra. The modules that need it take it from here."""

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ImportError as error:
    raise ImportError("Parquet, Arrow and tables need pyarrow: pip install 'memmapdict[parquet]'") from error

__all__ = ["pa", "pc", "pq"]
