"""Data in memory, on its way into a store or out of one: casts, values, padding, `out=` and the two backends."""
