"""Doing jobs ahead and side by side, in threads and in processes."""
