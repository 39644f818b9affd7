"""Parquet files, and folders of them."""

from __future__ import annotations

from memmapdict.formats.table_entries import read_files as read

__all__ = ["read"]
