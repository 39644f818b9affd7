"""Rows to compressed bytes and back, in memory. rows.py has the contract."""
