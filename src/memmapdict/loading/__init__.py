"""Datasets in and batches out: `build` and `Loader`."""

from memmapdict.loading.builder import build
from memmapdict.loading.loader import Loader

__all__ = ["Loader", "build"]
