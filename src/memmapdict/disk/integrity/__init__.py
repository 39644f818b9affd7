"""Sealing, verifying and repairing a store."""
