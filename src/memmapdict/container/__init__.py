"""`MemmapDict`, the ways to make and join one, and the torch and NumPy backends."""
