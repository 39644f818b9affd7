"""Leaf files, mappings, the state file, the lock and checksums. Knows paths, not torch."""
