"""Indices, selections and the copying of rows. Knows buffers, not paths."""
