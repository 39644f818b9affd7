"""Datasets in and batches out: `build` and `Loader`."""
