"""Nested Python data as leaves and notes, for `save`; and back, for `load`."""
